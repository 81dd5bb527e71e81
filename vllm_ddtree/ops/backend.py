"""The names of the kernel back ends."""

from typing import Literal

Backend = Literal["cuda", "triton", "cpp", "torch"]
