"""Lays matrices out in poisoned memory, so that a stray read or write shows."""

import ctypes
import mmap

import torch

POISON = 0xFF
GUARD_BYTES = 4096

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def untouched_bytes(count):
    """Host memory that costs nothing until it is used, and is followed within 16 bytes by a page that faults."""
    padded = -count // 16 * -16
    usable = -padded // mmap.PAGESIZE * -mmap.PAGESIZE
    mapping = torch.frombuffer(mmap.mmap(-1, usable + mmap.PAGESIZE), dtype=torch.uint8)
    assert _mprotect(mapping.data_ptr() + usable, mmap.PAGESIZE, 0) == 0
    return mapping[usable - padded :][:count]


class Placed:
    """A poisoned matrix in poisoned memory.

    `order` is R or C, for row-major or column-major. `storage` is one of
        tight: contiguous;
        padded: rows that start on 16 bytes, with a gap after each;
        odd: a storage offset of 1 and an odd leading dimension;
        spread: no stride of 1.
    """

    def __init__(self, shape, dtype, order, storage, device, *, guard_bytes=0):
        step = 1 if order == "R" else -1
        lines, length = shape[::step]
        per_16_bytes = 16 // dtype.itemsize
        offset, pitch, stride = {
            "tight": (0, length, 1),
            "padded": (per_16_bytes, (length // per_16_bytes + 2) * per_16_bytes, 1),
            "odd": (1, (length + 2) | 1, 1),
            "spread": (3, 2 * length + 5, 2),
        }[storage]
        span = (lines - 1) * pitch + (length - 1) * stride + 1 if lines and length else 1
        count = (offset + span) * dtype.itemsize + 2 * guard_bytes
        on_host = device.type == "cpu"
        self._bytes = untouched_bytes(count) if on_host else torch.empty(count, dtype=torch.uint8, device=device)
        elements = self._bytes.fill_(POISON)[guard_bytes + offset * dtype.itemsize :].view(dtype)
        self.matrix = elements.as_strided(shape, (pitch, stride)[::step])

    def take(self):
        """The matrix, once it is clear that nothing around it was written. It is poisoned again."""
        result = self.matrix.clone()
        as_integers(self.matrix).fill_(-1)
        assert (self._bytes == POISON).all(), "bytes outside the matrix were written"
        return result


def place(values, order, storage, device):
    matrix = Placed(tuple(values.shape), values.dtype, order, storage, device).matrix
    as_integers(matrix).copy_(as_integers(values))
    return matrix


def as_integers(tensor):
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])
