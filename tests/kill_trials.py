"""Kills a run at random moments, and checks that it loses nothing. For 100 kills: python tests/kill_trials.py 100"""

import random
import sys
import tempfile
import time
from pathlib import Path

import small_run
import torch
from ranks import CONTEXT

# Enough that the run outlasts the kills, each of which comes within a few saves of the start.
EPOCHS_FOR_A_KILL = 4


def train(folder, epochs):
    torch.set_num_threads(1)
    small_run.main(folder, epochs)


def start(folder, epochs):
    process = CONTEXT.Process(target=train, args=(folder, epochs))
    process.start()
    return process


def committed_step(folder):
    return max((int(path.parent.name.rpartition("-")[2]) for path in folder.glob("saves/*/manifest.json")), default=0)


def kill_and_resume(folder, kills):
    """Returns how many of the kills fell into a save."""
    epochs, moments, in_a_save = EPOCHS_FOR_A_KILL * kills + 20, random.Random(0), 0
    broken, unbroken = folder / "broken", folder / "unbroken"
    for _ in range(kills):
        before, process = committed_step(broken), start(broken, epochs)
        while (seen := committed_step(broken)) <= before and process.is_alive():
            time.sleep(0.001)
        time.sleep(moments.uniform(0, 0.02))
        process.kill()
        process.join()
        assert process.exitcode == -9, "the run ended before it was killed"
        assert committed_step(broken) >= seen
        in_a_save += len(list(broken.glob("saves/*"))) > 1
    for each in (broken, unbroken):
        process = start(each, epochs)
        process.join()
        assert process.exitcode == 0
    assert (broken / "outcome").read_text() == (unbroken / "outcome").read_text()
    return in_a_save


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        in_a_save = kill_and_resume(Path(scratch), int(sys.argv[1]))
    print(f"{sys.argv[1]} kills, {in_a_save} of them during a save: the same weights and history as an unbroken run")
