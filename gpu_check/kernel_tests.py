"""The stage `kernels`: runs the tests that hold the kernels against the host. A skipped test leaves it incomplete."""

import sys

import pytest

from . import ROOT, is_rehearsal, leave_incomplete

TESTS = [
    str(ROOT / "tests" / "batch" / "test_gpu.py"),
    *("-q", "--tb=short", "-p", "no:cacheprovider"),
    *("-W", "ignore::pytest.PytestConfigWarning"),  # no plugin is loaded, so none knows the setting `timeout`
]
"""These are the arguments for pytest."""


class SkipCounter:
    def __init__(self) -> None:
        self.count = 0

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.count += report.skipped


def main() -> None:
    skips = SkipCounter()
    if status := pytest.main(TESTS, plugins=[skips]):
        sys.exit(status)
    if skips.count and not is_rehearsal():
        leave_incomplete(f"{skips.count} tests were skipped, for the reasons above.")


if __name__ == "__main__":
    main()
