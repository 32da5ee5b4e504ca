"""Runs stages within a budget of time, and writes the report anew after each, so that no failure loses a result."""

import contextlib
import enum
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from . import INCOMPLETE, REHEARSAL

MAX_FINDINGS_BYTES = 20_000
MAX_LOG_BYTES = 1_000_000
FAILURE_BYTES = 3_000
"""The report shows so much of the end of a failed stage's log."""


class Stage(NamedTuple):
    name: str
    command: list[str]
    share: float
    """Its time-out is this part of the budget."""
    is_needed: bool = False
    """Whether the later stages can run only if this one has passed."""


class Outcome(enum.Enum):
    PASSED = "passed"
    INCOMPLETE = "incomplete"
    FAILED = "FAILED"
    TIMED_OUT = "TIMED OUT"
    NOT_RUN = "NOT RUN"


class Result(NamedTuple):
    outcome: Outcome = Outcome.NOT_RUN
    seconds: float = 0.0
    findings: str = ""
    log: str = ""


class Runner:
    """Runs each group of stages after the one before, and the stages of a group side by side."""

    def __init__(
        self, groups: list[list[Stage]], scratch: Path, out: Path, budget: float, environment: dict[str, str]
    ) -> None:
        self._groups, self._scratch, self._out = groups, scratch, out
        self._budget, self._environment = budget, environment
        self._deadline = time.monotonic() + budget
        self._results = {stage.name: Result() for group in groups for stage in group}
        self._lock = threading.Lock()

    def run(self) -> int:
        """Returns the exit status: 0 if all stages passed, 3 if some were incomplete and none failed, else 1."""
        self._out.mkdir(parents=True, exist_ok=True)
        self._write()  # at once, so that an earlier run's report cannot be taken for this one's
        for group in self._groups:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                list(pool.map(self._run_stage, group))
            if any(stage.is_needed and self._results[stage.name].outcome != Outcome.PASSED for stage in group):
                break
        print(f"\n{self._details()}\n{self._summary()}\nThe report is {self._out / 'report.md'}.", flush=True)
        return self._verdict()[0]

    def stop(self) -> None:
        """Ends the running stages as if their time were up, and starts no more."""
        self._deadline = 0.0

    def _run_stage(self, stage: Stage) -> None:
        began = time.monotonic()
        if began >= self._deadline:
            return
        folder = self._scratch / stage.name
        folder.mkdir()
        # These are files, because a stage's orphan could keep a pipe open.
        findings, log = folder / "stdout", folder / "stderr"
        with findings.open("wb") as stdout, log.open("wb") as stderr:
            process = subprocess.Popen(
                stage.command,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                cwd=folder,
                env=self._environment,
                start_new_session=True,
            )
            outcome = self._wait(process, began + stage.share * self._budget)
        seconds = time.monotonic() - began
        with self._lock:
            self._results[stage.name] = Result(
                outcome, seconds, _end_of(findings, MAX_FINDINGS_BYTES), _end_of(log, MAX_LOG_BYTES)
            )
            self._write()
            print(f"{stage.name}: {outcome.value} after {seconds:.0f} s", flush=True)

    def _wait(self, process: "subprocess.Popen[bytes]", time_out: float) -> Outcome:
        """Waits for a stage, and then ends whatever is left of it."""
        while process.poll() is None and time.monotonic() < min(time_out, self._deadline):
            time.sleep(0.05)
        status = process.returncode
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process that hangs in the driver cannot be killed
            process.wait(5)
        if status is None:
            return Outcome.TIMED_OUT
        return {0: Outcome.PASSED, INCOMPLETE: Outcome.INCOMPLETE}.get(status, Outcome.FAILED)

    def _verdict(self) -> tuple[int, str]:
        outcomes = {result.outcome for result in self._results.values()}
        if outcomes == {Outcome.PASSED}:
            return 0, "Every stage below passed."
        if outcomes <= {Outcome.PASSED, Outcome.INCOMPLETE}:
            return 3, "No stage failed, but this machine could not do all of them."
        return 1, "The check has not passed."

    def _summary(self) -> str:
        title = "# GPU check"
        if REHEARSAL in self._environment:
            title = "# REHEARSAL of the GPU check\n\nIt ran on the CPU. No CUDA kernel ran, and its times mean nothing."
        lines = [title, "", self._verdict()[1], "", "| stage | outcome | seconds |", "|---|---|---|"]
        for name, result in self._results.items():
            lines.append(f"| {name} | {result.outcome.value} | {result.seconds:.0f} |")
        return "\n".join(lines) + "\n"

    def _details(self) -> str:
        sections = []
        for name, result in self._results.items():
            text = result.findings
            if result.outcome in (Outcome.FAILED, Outcome.TIMED_OUT):
                text += f"\nThe end of its log:\n{result.log[-FAILURE_BYTES:]}"
            indented = "".join(f"    {line}".rstrip() + "\n" for line in text.strip().splitlines())
            sections.append(f"## {name}: {result.outcome.value}\n\n{indented}")
        return "\n".join(sections)

    def _write(self) -> None:
        (self._out / "report.md").write_text(f"{self._summary()}\n{self._details()}", encoding="utf-8")
        logs = [f"======== {name}\n{result.log}" for name, result in self._results.items()]
        (self._out / "log.txt").write_text("\n".join(logs), encoding="utf-8")


def _end_of(path: Path, max_bytes: int) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - max_bytes))
        return file.read(max_bytes).decode(errors="replace")
