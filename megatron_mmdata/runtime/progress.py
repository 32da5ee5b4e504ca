"""This module shows progress on stderr, as a bar on a terminal and as an occasional plain line in a log."""

import sys
import time

from tqdm import tqdm

from . import process

BAR_DELAY_SECONDS = 1.0
LOG_INTERVAL_SECONDS = 10.0
LOG_FORMAT = "{desc}: {percentage:.0f}% ({n_fmt}/{total_fmt}{unit}), {elapsed} so far, {remaining} to go"


class _Bar(tqdm):
    """A _Bar is a tqdm bar that leaves no monitor thread behind."""

    monitor_interval = 0


class Progress:
    """A Progress counts work in `n`, and shows it. Only the first rank shows it, and short work is not shown at all."""

    def __init__(self, doing: str, total: int, unit: str) -> None:
        self.n = 0
        self._label = f"mmdata: {doing}"
        self._total = total
        self._unit = unit
        self._abbreviates = total >= 10_000 or unit == "B"
        self._began = time.monotonic()
        self._last_logged = self._began
        self._is_silent = process.rank() != 0 or sys.stderr is None
        self._bar = None
        if not self._is_silent and sys.stderr.isatty():
            self._bar = _Bar(
                desc=self._label,
                total=total,
                unit=unit,
                unit_scale=self._abbreviates,
                miniters=1,
                delay=BAR_DELAY_SECONDS,
                leave=False,
            )

    def update(self, count: int = 1) -> None:
        self.n += count
        if self._bar is not None:
            self._bar.update(count)
        elif not self._is_silent and time.monotonic() - self._last_logged >= LOG_INTERVAL_SECONDS:
            self._log()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        elif self._last_logged > self._began:  # A log that mentions the work should also say how it ended.
            self._log()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _log(self) -> None:
        self._last_logged = time.monotonic()
        line = tqdm.format_meter(
            self.n,
            total=self._total,
            elapsed=self._last_logged - self._began,
            prefix=self._label,
            unit=self._unit,
            unit_scale=self._abbreviates,
            bar_format=LOG_FORMAT,
        )
        print(line, file=sys.stderr, flush=True)
