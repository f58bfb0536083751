"""A file in shared memory, mapped once and written many times."""

import ctypes
import logging
import mmap
import os
from pathlib import Path

import torch
from torch.cuda import cudart

from outlast_core.attempt import Vitals

log = logging.getLogger("outlast")

_WINDOW_BYTES = 2**26
_MADV_POPULATE_WRITE = 23


class SharedFile:
    def __init__(self, path: Path, size: int, pinned: bool, vitals: Vitals | None = None) -> None:
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            file.truncate(size)
            self._path, self._status = path, os.fstat(file.fileno())
            self.bytes = torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)
            for start in range(0, size, _WINDOW_BYTES):
                self._claim(file.fileno(), start, min(_WINDOW_BYTES, size - start))
                if vitals:
                    vitals.ticks += 1
        self._pinned = pinned and self._pin()

    def _pin(self) -> bool:
        """CUDA copies to a file that it cannot pin as well, through a buffer of its own."""
        if code := int(cudart().cudaHostRegister(self.bytes.data_ptr(), len(self.bytes), 0)):
            log.warning(
                "CUDA cannot pin %s (%s), so snapshots will be slower; "
                "it needs a folder in memory, such as a tmpfs",
                self._path,
                torch.cuda.CudaError(code),
            )
        return not code

    def _claim(self, descriptor: int, start: int, size: int) -> None:
        try:
            # Without this, a full file system is a SIGBUS in the middle of a copy.
            os.posix_fallocate(descriptor, start, size)
        except OSError as error:
            raise OSError(
                error.errno,
                f"no room for a snapshot of {len(self.bytes):,} bytes ({error.strerror}); "
                "give the node more shared memory, or use more nodes",
                str(self._path),
            ) from error
        # Through ctypes, which lets other threads run. If the kernel declines, the copy faults.
        address = ctypes.c_void_p(self.bytes.data_ptr() + start)
        ctypes.CDLL(None).madvise(address, ctypes.c_size_t(size), _MADV_POPULATE_WRITE)

    def is_current(self) -> bool:
        """False once the host has removed, replaced or resized the file."""
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return False
        return os.path.samestat(status, self._status) and status.st_size == len(self.bytes)

    def release(self) -> None:
        """The mapping itself ends with the last tensor that views it."""
        if self._pinned:
            torch.cuda.check_error(cudart().cudaHostUnregister(self.bytes.data_ptr()))
