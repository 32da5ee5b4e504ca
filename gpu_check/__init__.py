"""The acceptance check for a GPU, which `make gpu-check` runs. docs/tasks/gpu-check.md describes it.

__main__.py lists the stages, and runner.py runs each as a process of its own. What a stage prints goes into the report,
and what it writes to stderr goes into the log.
"""

import os
import sys
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parents[1]
REHEARSAL = "MMDATA_REHEARSAL"
"""The stages of a rehearsal have this variable set."""
INCOMPLETE = 77
"""A stage exits with this status if nothing failed, but the machine could not do all of it."""


def is_rehearsal() -> bool:
    return REHEARSAL in os.environ


def leave_incomplete(reason: str) -> NoReturn:
    print(reason)
    sys.exit(INCOMPLETE)
