"""What a job sees of the emulated GPU."""

import ctypes
from typing import NamedTuple

from vllm_ddtree.ops.attention import cuda

# By architecture, from the CUDA programming guide's table of compute capabilities.
SHARED_KIB_PER_SM = {80: 164, 86: 100, 89: 100, 90: 228, 100: 228, 103: 228, 120: 100}


class Counters(NamedTuple):
    """`simt::Counters`."""

    mmas: int
    copied_bytes: int
    fragment_loads: int
    bank_conflicts: int
    launches: int
    blocks: int
    busy_blocks: int
    grid_x: int
    grid_y: int
    threads: int
    shared_bytes: int


class Gpu:
    def __init__(self, library):
        cuda.register(library)
        self.library = ctypes.CDLL(str(library))
        self._device = (ctypes.c_int64 * 3).in_dll(self.library, "simt_device")
        self._counters = (ctypes.c_int64 * len(Counters._fields)).in_dll(
            self.library, "simt_counters"
        )
        self.configure()

    def configure(self, arch=90, num_sms=4, last_warp_first=False):
        self._device[:] = num_sms, SHARED_KIB_PER_SM[arch] * 1024, last_warp_first

    def attend(self, case, out, lse=None, suffix_only=False):
        self._counters[:] = [0] * len(self._counters)
        tensors = case.query, case.key_cache, case.value_cache, out
        cuda.paged_attention(*tensors, case.batch, case.params, lse, suffix_only)
        return Counters(*self._counters)

    def check(self, case, suffix_only=False, with_lse=True):
        """Compare with the reference, and see that rows of no live request stay untouched."""
        out, lse = case.outputs()
        lse = lse if with_lse else None
        counters = self.attend(case, out, lse, suffix_only)
        case.assert_matches(out, lse, suffix_only)
        assert out[~case.live_rows].isnan().all()
        return counters
