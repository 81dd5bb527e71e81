"""A cache whose blocks lie 8 GiB apart in address space, with nothing readable between them."""

import ctypes
import math
import mmap

import torch

_BLOCK_STRIDE = (8 << 30) + mmap.PAGESIZE
_PROT_NONE = 0
_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p


class SparseCache:
    def allocate(self, shape, dtype):
        self._num_blocks, self._block_bytes = shape[0], math.prod(shape[1:]) * dtype.itemsize
        size = self._num_blocks * _BLOCK_STRIDE
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        self._base = _libc.mmap(None, ctypes.c_size_t(size), _PROT_NONE, flags, -1, ctypes.c_long())
        self.keep_only(range(self._num_blocks))
        flat = torch.frombuffer((ctypes.c_char * size).from_address(self._base), dtype=dtype)
        return flat.as_strided(
            shape, (_BLOCK_STRIDE // dtype.itemsize, shape[2] * shape[3], shape[3], 1)
        )

    def keep_only(self, blocks):
        for block in range(self._num_blocks):
            access = mmap.PROT_READ | mmap.PROT_WRITE if block in blocks else _PROT_NONE
            address = ctypes.c_void_p(self._base + block * _BLOCK_STRIDE)
            assert _libc.mprotect(address, ctypes.c_size_t(self._block_bytes), access) == 0
