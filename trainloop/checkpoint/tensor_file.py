"""The safetensors format, streamed between a file object and tensors that exist already.

The safetensors library writes to local paths only and reads into new tensors, which would double a table's memory.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

import torch

DTYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}

# The most that is ever copied on the way, and small enough to stay in the processor's cache.
CHUNK_BYTES = 8 << 20


def write(file: BinaryIO, tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> dict[str, int]:
    """Write one file, and return its ``size`` and ``crc32``."""
    # The widest elements go first, so that every tensor starts at a multiple of its element size.
    keys = sorted(tensors, key=lambda key: -tensors[key].element_size())
    header: dict[str, Any] = {"__metadata__": metadata}
    size = 0
    for key in keys:
        tensor = tensors[key]
        offsets = [size, size := size + tensor.nbytes]
        header[key] = {"dtype": DTYPE_CODES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    start = len(text).to_bytes(8, "little") + text
    file.write(start)
    crc = zlib.crc32(start)
    with ThreadPoolExecutor(1) as helper:
        for chunk in (chunk for key in keys for chunk in _chunks(tensors[key])):
            # Both release the GIL, so the checksum costs no time where a second core is free.
            next_crc = helper.submit(zlib.crc32, chunk, crc)
            file.write(chunk)
            crc = next_crc.result()
    return {"size": len(start) + size, "crc32": crc}


def checksum_of_tensor(tensor: torch.Tensor) -> int:
    """The CRC-32 of a tensor's bytes."""
    crc = 0
    for chunk in _chunks(tensor):
        crc = zlib.crc32(chunk, crc)
    return crc


def checksum_of_file(file: Any) -> dict[str, int]:
    """The ``size`` and ``crc32`` of a file, to compare with what ``write`` returned."""
    buffer, size, crc = memoryview(bytearray(CHUNK_BYTES)), 0, 0
    while count := file.readinto(buffer):
        size, crc = size + count, zlib.crc32(buffer[:count], crc)
    return {"size": size, "crc32": crc}


class TensorFile:
    """An open file, of which only the header has been read."""

    def __init__(self, file: Any) -> None:
        self._file = file
        size = int.from_bytes(file.read(8), "little")
        self._data_start = 8 + size
        self.entries: dict[str, Any] = json.loads(file.read(size))
        self.metadata: dict[str, str] = self.entries.pop("__metadata__")

    def read_into(self, target: torch.Tensor, key: str, skip_bytes: int = 0) -> None:
        """Fill ``target`` with a tensor's bytes, from ``skip_bytes`` on."""
        if not target.is_contiguous():
            plain = torch.empty_like(target, memory_format=torch.contiguous_format)
            self.read_into(plain, key, skip_bytes)
            target.copy_(plain)
            return
        self._file.seek(self._data_start + self.entries[key]["data_offsets"][0] + skip_bytes)
        for part in _as_bytes(target).split(CHUNK_BYTES):
            host = part if part.is_cpu else torch.empty_like(part, device="cpu")
            if len(host) and self._file.readinto(host.numpy().data) != len(host):
                raise EOFError(f"The checkpoint file ends inside {key!r}: it was changed while it was being read.")
            if host is not part:
                part.copy_(host)


def _chunks(tensor: torch.Tensor) -> Iterator[memoryview]:
    for part in _as_bytes(tensor.resolve_conj().contiguous()).split(CHUNK_BYTES):
        yield part.cpu().numpy().data


def _as_bytes(contiguous: torch.Tensor) -> torch.Tensor:
    # Not view(-1), which keeps the odd strides that a tensor of one element or none may have.
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)
