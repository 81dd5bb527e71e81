"""A stage's share of the time, with its progress bar."""

import time

from tqdm import tqdm


class Allowance(tqdm):
    """Counts wall-clock seconds, on top of those that an interrupted run had `spent`."""

    def __init__(self, stage: str, seconds: float, spent: float = 0.0) -> None:
        layout = "{desc}: {percentage:3.0f}%|{bar}| {n:.0f}/{total:.0f} s{postfix}"
        super().__init__(
            desc=stage, total=seconds, initial=min(spent, seconds), bar_format=layout, mininterval=1
        )
        self.seconds, self._began = seconds, time.monotonic() - spent

    @property
    def spent(self) -> float:
        return time.monotonic() - self._began

    def has_time(self) -> bool:
        """Also moves the bar."""
        spent = self.spent
        self.update(min(spent, self.seconds) - self.n)
        return spent < self.seconds
