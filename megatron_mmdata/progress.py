"""Progress bars, on stderr."""

import sys

from tqdm import tqdm

from . import launch


class Progress(tqdm):
    """Only the first rank draws one. A terminal is left clean, and a log hears only of work that takes long."""

    monitor_interval = 0  # or it leaves a thread behind

    def __init__(self, doing: str, total: int, unit: str, *, always_logged: bool = False) -> None:
        live = bool(sys.stderr and sys.stderr.isatty())
        super().__init__(
            desc=f"mmdata: {doing}",
            total=total,
            unit=unit,
            unit_scale=total >= 10_000 or unit == "B",
            miniters=1,
            disable=launch.rank() != 0,
            mininterval=0.1 if live else 10,  # a log file keeps every redraw
            delay=0 if live or always_logged else 10,
            leave=not live,
        )
