import os
import signal
import subprocess
import sys
import threading

import pytest
import small_run
from kill_trials import kill_and_resume
from ranks import CONTEXT, LOOPBACK, free_port
from toys import Recorder, Slope, at_step

from trainloop import fit
from trainloop.callbacks import Checkpointer


def test_real_kills_lose_nothing(tmp_path):
    kill_and_resume(tmp_path, 4)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_during_step_3_saves_exits_and_resumes_with_step_4(tmp_path, number):
    handler = signal.getsignal(number)
    unit = Recorder(lambda state, data: data == 3 and os.kill(os.getpid(), number))
    with pytest.raises(SystemExit) as caught:
        fit(unit, range(1, 7), max_epochs=1, callbacks=[Checkpointer(tmp_path)])
    assert (caught.value.code, unit.trained, signal.getsignal(number)) == (128 + number, [1, 2, 3], handler)
    unit = Recorder()
    fit(unit, range(1, 7), max_epochs=1, callbacks=[Checkpointer(tmp_path)])
    assert unit.trained == [4, 5, 6]


def test_a_signal_waits_for_the_end_of_the_window(tmp_path):
    unit, send = Slope(gradient_accumulation_steps=4), at_step(1, lambda state: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        fit(unit, [small_run.COLUMNS["x"]] * 9, max_epochs=1, callbacks=[Checkpointer(tmp_path), send])
    assert unit.train_progress.num_steps_completed == 4


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    unit = Recorder(lambda state, data: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt):
        fit(unit, range(3), max_epochs=1, callbacks=[Checkpointer(tmp_path)])
    assert not list(tmp_path.iterdir())
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_checkpointer_works_outside_the_main_thread(tmp_path):
    thread = threading.Thread(target=lambda: fit(Recorder(), [0], max_epochs=1, callbacks=[Checkpointer(tmp_path)]))
    thread.start()
    thread.join()
    assert len(list(tmp_path.glob("*/manifest.json"))) == 1


def test_a_terminated_process_is_resumed_by_a_new_one(tmp_path):
    def exit_code(*arguments):
        process = CONTEXT.Process(target=small_run.main, args=arguments)
        process.start()
        process.join()
        return process.exitcode

    assert [exit_code(tmp_path / "a", 2, "SIGTERM:3"), exit_code(tmp_path / "a", 2), exit_code(tmp_path / "b", 2)] == [
        143,
        0,
        0,
    ]
    assert (tmp_path / "a" / "outcome").read_text() == (tmp_path / "b" / "outcome").read_text()


def test_torchrun_restarts_a_killed_worker_without_changing_a_bit(tmp_path):
    for name, signals in [("broken", ["SIGKILL:8"]), ("unbroken", [])]:
        launcher = ["--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        command = [sys.executable, "-m", "torch.distributed.run", *launcher, small_run.__file__, tmp_path / name, "3"]
        done = subprocess.run(
            [*command, *signals], env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=200
        )
        assert done.returncode == 0, done.stderr
        assert done.stderr.count("Resuming after step 7") == len(signals)
    assert (tmp_path / "broken" / "outcome").read_text() == (tmp_path / "unbroken" / "outcome").read_text()
