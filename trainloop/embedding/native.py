"""Compiles kernels, caches them on disk, and runs them on torch's own threads.

A kernel is a C function of one argument, the address of a block of 8-byte fields. It runs without the GIL, and every
thread of a team calls it. The team is the one that torch's operators use. A pool of our own, or numba's, would have to
fight for the cores with torch's threads, which keep spinning after each operator.
"""

from __future__ import annotations

import ctypes
import hashlib
import os
import struct
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np
import torch
from numba.extending import register_jitable

from trainloop.embedding.memory import CACHE_LINE

Function = TypeVar("Function", bound=Callable[..., Any])

# No kernel allocates or raises, so reference counts and zero-division checks would only cost time.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
_KERNEL_SOURCES = ("*kernel*.py", "native.py", "pointers.py", "tasks.py", "vectors.py")
_BYTES_WORTH_A_TEAM = 1 << 19
_forked = False


def inlined(function: Function) -> Function:
    """Let kernels call this function, at no cost."""
    register_jitable(forceinline=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
    return function


class Fields:
    """A block of named 8-byte fields: Python fills it with ``pack``, and a kernel reads it by ``dtype``."""

    def __init__(self, **fields: type[int] | type[float]) -> None:
        codes = {name: "q" if kind is int else "d" for name, kind in fields.items()}
        self.dtype = np.dtype(list(codes.items()), align=True)
        self.pack = struct.Struct("".join(codes.values())).pack


TEAM = Fields(arrived=int, size=int, thread_number=int)


class Kernel:
    """A compiled kernel. ``variant`` must name all that ``function`` was specialised on."""

    def __init__(self, function: Callable[[int], None], *variant: object) -> None:
        # Numba names its cache files after the function. A file for each variant keeps processes that compile at once
        # from mixing theirs up, and the digest covers the helpers in other files, which numba does not watch.
        function.__qualname__ = "_".join(map(str, (function.__name__, *variant, _source_digest())))
        try:
            self._compiled = numba.cfunc("void(int64)", cache=True, **_OPTIONS)(function)
        except (RuntimeError, OSError):  # No folder can be written to.
            self._compiled = numba.cfunc("void(int64)", **_OPTIONS)(function)
        self._address = self._compiled.address or 0
        self._call = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._address)

    def alone(self, arguments: bytes) -> array[int]:
        """Run a kernel that has no team, and return the block of arguments as it left it."""
        block = array("q", arguments)
        self._call(block.buffer_info()[0])
        return block

    def in_team(self, arguments: bytes, threads: int) -> None:
        """Run on ``threads`` threads. The block starts with ``TEAM`` and a cache line for each thread's counter."""
        parallel, thread_number = _openmp() if threads > 1 else (None, 0)
        block = array("q", TEAM.pack(0, threads, thread_number) + bytes(threads * CACHE_LINE) + arguments)
        address = block.buffer_info()[0]
        if threads == 1:
            self._call(address)
        elif parallel is not None:
            parallel(self._address, address, threads, 0)
        else:
            with ThreadPoolExecutor(threads) as pool:
                pool.map(self._call, [address] * threads)


def team_size(traffic: int) -> int:
    """How many threads to use on ``traffic`` bytes: one or all, since OpenMP ends those that a team leaves out."""
    return 1 if traffic < _BYTES_WORTH_A_TEAM or _forked else torch.get_num_threads()


@cache
def _openmp() -> tuple[Any, int]:
    """From the OpenMP runtime that torch links to, if any: what starts a team, and where a thread asks its number."""
    runtime = ctypes.CDLL(torch._C.__file__)
    if not hasattr(runtime, "GOMP_parallel"):
        return None, 0
    parallel = runtime.GOMP_parallel
    parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel, ctypes.cast(runtime.omp_get_thread_num, ctypes.c_void_p).value or 0


@cache
def _source_digest() -> str:
    folder = Path(__file__).parent
    sources = sorted(path for pattern in _KERNEL_SOURCES for path in folder.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


def _note_fork() -> None:
    # A child inherits OpenMP's list of threads but not the threads, and would wait for them for ever.
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
