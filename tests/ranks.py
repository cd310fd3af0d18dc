"""Runs a function on several real processes that talk over 127.0.0.1."""

import multiprocessing
import os
import pickle
import socket
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

# Ranks are forked from a server that has imported torch and run nothing, which saves seconds for each of them.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed.fsdp", "torchmetrics", "pytest"])

LOOPBACK = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "MASTER_ADDR": "127.0.0.1"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_ranks(function, world_size, *args, timeout=120):
    """Each rank's result of `function(*args)`, a module-level function. Fails if a rank fails or hangs."""
    outcomes = try_ranks(function, world_size, *args, timeout=timeout)
    failures = [f"rank {rank} exited with {code}:\n{result}" for rank, (code, result) in enumerate(outcomes) if code]
    assert not failures, "\n".join(failures)
    return [result for _, result in outcomes]


def try_ranks(function, world_size, *args, timeout=120):
    """Each rank's exit code, with its result or its traceback. Fails if a rank hangs."""
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(rank)) for rank in range(world_size)]
        shared = {**LOOPBACK, "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(world_size)}
        processes = [
            CONTEXT.Process(target=_rank_main, args=(function, args, {**shared, "RANK": str(rank)}, file))
            for rank, file in enumerate(files)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + timeout
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        hung = [rank for rank, process in enumerate(processes) if process.is_alive()]
        for rank in hung:
            processes[rank].kill()
        results = [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]
        assert not hung, f"ranks {hung} hung; the results were {results}"
        return [(process.exitcode, result) for process, result in zip(processes, results, strict=True)]


def _rank_main(function, args, environment, file):
    import torch

    from trainloop.utils.distributed import init_from_env

    os.environ.update(environment)
    torch.set_num_threads(1)
    try:
        init_from_env(device_type="cpu", timeout=timedelta(seconds=100))
        file.write_bytes(pickle.dumps(function(*args)))
        torch.distributed.barrier()
    except Exception:
        if not file.exists():
            file.write_bytes(pickle.dumps(traceback.format_exc()))
            raise SystemExit(1) from None
