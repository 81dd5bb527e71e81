"""Device events for the host, where work is done by the time that its call returns."""

import time
from typing import Any

import torch


class HostEvent:
    """vLLM's own stand-in keeps no time."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._seconds = 0.0

    def record(self, stream: Any = None) -> None:
        self._seconds = time.perf_counter()

    def wait(self, stream: Any = None) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: "HostEvent") -> float:
        """In milliseconds."""
        return 1000 * (end_event._seconds - self._seconds)


def install() -> None:
    torch.Event = torch.cuda.Event = HostEvent
