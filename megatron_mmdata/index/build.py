"""This module runs the workers that make index files.

There is one way to share the work. Every worker has the same list of tasks, and walks all of their units from a
starting point of its own, doing each that no one has claimed. It makes no difference whether another worker is a thread
of this process, a helper process, a rank, or another job, and none of them talks to another.

    build_missing       runs workers in this process, and returns when all is done
    build_ahead         runs them in the background, beside training
"""

import contextlib
import functools
import math
import os
import random
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from ..encode.encoder import Encoder, EncoderDigests
from ..encode.modalities import load_modalities
from ..errors import MMDataError
from ..recipe.sections import Source
from ..recipe.specs import IndexSpec
from ..runtime import process
from ..runtime.process import Background, BackgroundProcess, BackgroundThread, ReportStatus, WorkStatus
from ..runtime.progress import Progress
from ..runtime.threads import ThreadPool, sleep_or_cancel
from ..storage.urls import Access, access, grant
from ..tokenize.load import load_tokenizer
from .locate import Entry, sweep
from .task import Task

MAX_WORKERS = 64
MAX_THREADS = 16
POLL_SECONDS = 0.2
REPORT_SECONDS = 0.25

WORK_SECONDS_PER_HELPER = 10.0
"""A helper process is started for so many seconds of work. It takes about one to start."""
CPU_SAMPLE_SECONDS = 2.0
BUSY_FRACTION = 0.8
"""Threads that use so much of their cores are not held up by the GIL, and would gain nothing from being processes."""

BUDGET_SWITCH = "MMDATA_INDEX_ANYWAY"
MAX_IDLE_SECONDS = 1800.0
BUDGET_SAMPLE_SECONDS = 10.0
"""The estimate of the time rests on so much work. With less, warming up would be mistaken for the speed."""


class Slots(NamedTuple):
    """Slots say which of a job's workers one process runs. Each slot starts elsewhere, so workers rarely collide."""

    first: int
    own: int
    total: int
    cores: int
    """This process's workers have so many cores between them."""


def build_missing(tasks: Iterable[Task], *, budgeted: bool) -> None:
    """Works on the tasks, and returns when every one is done, by whomever.

    If it is `budgeted`, it stops early when the work would take too long or fill the disk.
    """
    tasks = _distinct(tasks)
    if not tasks:
        return
    slots = _slots_of_rank(tasks, process.cores())
    total_bytes = sum(task.shard_bytes for task in tasks)
    budget = Budget(total_bytes, slots.total, tasks[0].folder) if budgeted else None
    with Progress("indexing", total_bytes, "B") as bar:
        workers = Workers(tasks, slots, lambda bytes_done: bar.update(bytes_done - bar.n), budget)
        workers.run(waits=True, may_start_helpers=True)


def build_ahead(tasks: Iterable[Task]) -> Background:
    """Starts work on one source's tasks in the background, which goes on until every one is done, by whomever."""
    tasks = _distinct(tasks)
    if tasks[0].encoder.is_portable:
        spare_cores = max(1, process.cores() - 1)
        return _start_process(tasks, _slots_of_rank(tasks, spare_cores), ahead=True)
    # Only this process has the source's `map` as the program has set it up.
    work = functools.partial(_work_and_report, tasks, _slots_of_rank(tasks, cores=1), True)
    return BackgroundThread(work, "mmdata-ahead")


def _distinct(tasks: Iterable[Task]) -> list[Task]:
    """Returns the tasks without repeats, since two sources may have a shard in common."""
    return list({task.key: task for task in tasks}.values())


def _slots_of_rank(tasks: list[Task], cores: int) -> Slots:
    ranks = process.world_size()
    useful_workers = math.ceil(sum(task.max_workers() for task in tasks) / ranks)
    own = min(cores, MAX_WORKERS, useful_workers)
    return Slots(first=process.rank() * own, own=own, total=ranks * own, cores=cores)


class Budget:
    """A Budget stops a training job early if indexing would keep its GPUs idle for long, or fill the disk.

    It projects both from the first seconds of the real work, so that no work is wasted on a trial.
    """

    def __init__(self, total_bytes: int, workers: int, folder: Path) -> None:
        self._total_bytes = total_bytes
        self._slowest_worker_bytes = total_bytes / workers
        self._folder = folder
        self._free_bytes = shutil.disk_usage(folder).free
        self._bytes_read = 0.0
        self._bytes_written = 0
        self._seconds = 0.0
        self._is_settled = os.environ.get(BUDGET_SWITCH, "0").lower() not in ("", "0", "false", "no")
        self._lock = threading.Lock()

    def spend(self, task: Task, bytes_read: float, bytes_written: int, seconds: float) -> None:
        """Counts a batch's work, and raises if the whole would cost too much."""
        with self._lock:
            if not task.parts:  # One worker has to read the whole shard.
                self._slowest_worker_bytes = max(self._slowest_worker_bytes, task.shard_bytes)
            self._bytes_read += bytes_read
            self._bytes_written += bytes_written
            self._seconds += seconds
            excess = None if self._is_settled else self._judge()
        if excess:
            raise MMDataError(
                f"Indexing would take {excess}. Build the index ahead of time with `mmdata index RECIPE`, put it on "
                f"another disk with `index_dir`, or set {BUDGET_SWITCH}=1 to go on anyway."
            )

    def _judge(self) -> str | None:
        """Returns what is too much, if anything. Once a whole sample has passed, it settles the matter."""
        knows_speed = self._seconds >= BUDGET_SAMPLE_SECONDS
        knows_size = knows_speed or self._bytes_read >= self._total_bytes / 20
        if not self._bytes_read or not knows_size:
            return None
        disk_bytes = self._bytes_written / self._bytes_read * self._total_bytes
        if disk_bytes > self._free_bytes / 2:
            return (
                f"about {disk_bytes / 1e9:.3g} GB, more than half of the {self._free_bytes / 1e9:.3g} GB free in "
                f"{self._folder}"
            )
        idle_seconds = self._seconds / self._bytes_read * self._slowest_worker_bytes
        if knows_speed and idle_seconds > MAX_IDLE_SECONDS:
            return f"about {idle_seconds / 60:.0f} minutes, with the job's GPUs idle"
        self._is_settled = knows_speed
        return None


class _CpuMeter:
    """A _CpuMeter measures how many cores this process has kept busy since the meter was last reset."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._began = time.monotonic()
        self._cpu_began = time.process_time()

    def seconds(self) -> float:
        return time.monotonic() - self._began

    def busy_cores(self) -> float:
        return (time.process_time() - self._cpu_began) / self.seconds()


class Workers:
    """Workers are one process's share of those who take the units of some tasks.

    Each is a thread at first. If the GIL holds the threads up, helper processes take over their slots, and each of
    those runs Workers of its own.
    """

    def __init__(
        self, tasks: list[Task], slots: Slots, report_bytes_done: Callable[[int], None], budget: Budget | None = None
    ) -> None:
        self._tasks = tasks
        self._slots = slots
        self._report_bytes_done = report_bytes_done
        self._budget = budget
        self._unfinished = dict.fromkeys(tasks, 0.0)
        """Each task that is not done has the fraction of it that is."""
        self._walked: set[Task] = set()
        """A thread has found nothing left to claim in these, so the others skip them, to save metadata calls."""
        self._threads = min(slots.own, MAX_THREADS)
        self._busy_threads = self._threads
        self._helpers: list[Background] = []
        self._cpu = _CpuMeter()
        self._bytes_done = 0.0
        self._own_bytes_read = 0.0
        self._own_seconds = 0.0
        self._lock = threading.Lock()

    def run(self, *, waits: bool, may_start_helpers: bool = False) -> None:
        """Does every unit that no one else has claimed. If it `waits`, it returns only when all tasks are done."""
        pool = ThreadPool(self._threads, "mmdata-index")
        try:
            walks = [pool.submit(self._walk, thread) for thread in range(self._threads)]
            pool.wait(walks, self._start_helpers_if_useful if may_start_helpers else None)
            for walk in walks:
                walk.result()
            if waits and self._unfinished:
                waiting = pool.submit(self._wait_for_others)  # In the pool, a read that stalls is reported.
                pool.wait([waiting])
                waiting.result()
        finally:
            pool.close()
            for helper in self._helpers:
                helper.close()
        for folder in {task.folder for task in self._tasks}:
            sweep(folder)

    def encoding_threads(self) -> int:
        running_helpers = sum(not helper.has_ended() for helper in self._helpers)
        return max(1, self._slots.cores // max(1, self._busy_threads + running_helpers))

    def count_work(self, task: Task, fraction_read: float, bytes_written: int, seconds: float) -> None:
        bytes_read = fraction_read * task.shard_bytes
        with self._lock:
            self._own_bytes_read += bytes_read
            self._own_seconds += seconds
        self._advance(task, self._unfinished.get(task, 1.0) + fraction_read)
        if self._budget:
            self._budget.spend(task, bytes_read, bytes_written, seconds)

    def _walk(self, thread: int) -> None:
        """Goes once through the whole list, from this thread's starting point, which may lie inside a shard."""
        position = (self._slots.first + thread) * len(self._tasks) / self._slots.total
        first_task, start_in_shard = divmod(position, 1)
        try:
            for task in self._tasks[int(first_task) :] + self._tasks[: int(first_task)]:
                if self._is_replaced(thread):
                    return
                if task in self._unfinished and task not in self._walked:
                    self._take_units(task, start_in_shard, thread)
        finally:
            with self._lock:
                self._busy_threads -= 1

    def _wait_for_others(self) -> None:
        """Tries the unfinished tasks until they are done. That also takes over from a worker that has died."""
        queue = deque(self._unfinished)
        queue.rotate(-len(queue) * self._slots.first // self._slots.total)
        starts = random.Random()
        pause = POLL_SECONDS * (1 + process.world_size() / 256)  # In a large job, each rank asks rarely.
        while queue:
            task = queue.popleft()
            self._take_units(task, starts.random(), thread=0)
            if task in self._unfinished:
                queue.append(task)
                sleep_or_cancel(pause)

    def _take_units(self, task: Task, start: float, thread: int) -> None:
        """Runs those of a task's units that no one else has claimed, and notes how far the task has come."""
        if not task.is_done():
            for unit in task.units(start):
                if self._is_replaced(thread):
                    return
                unit.run(self)
            self._walked.add(task)
            if not task.is_done():
                self._advance(task, task.fraction_done())
                return
        self._advance(task, 1.0)
        self._unfinished.pop(task, None)

    def _advance(self, task: Task, fraction_done: float) -> None:
        fraction_done = min(1.0, fraction_done)
        with self._lock:
            gained = fraction_done - self._unfinished.get(task, 1.0)
            if gained > 0:
                self._unfinished[task] = fraction_done
                self._bytes_done += gained * task.shard_bytes
                self._report_bytes_done(round(self._bytes_done))

    def _is_replaced(self, thread: int) -> bool:
        """Returns whether a helper has taken this thread's slot. They take the last slots, and never the first."""
        return thread >= max(1, self._slots.own - len(self._helpers))

    def _start_helpers_if_useful(self) -> None:
        """Starts helper processes if the threads have work, but cannot keep their cores busy."""
        if not self._own_bytes_read:  # The tokenizer is still loading.
            self._cpu.reset()
        if self._helpers or self._cpu.seconds() <= CPU_SAMPLE_SECONDS:
            return
        is_held_up = self._cpu.busy_cores() < BUSY_FRACTION * self._slots.own
        all_have_work = self._busy_threads == self._threads
        if is_held_up and all_have_work:
            self._start_helpers()
        self._cpu.reset()

    def _start_helpers(self) -> None:
        """Starts as many helpers as the work that is left is worth.

        Their errors are ignored, since this process then meets the same error, and can raise it.
        """
        unfinished = self._unfinished.copy()
        if not all(task.encoder.is_portable for task in unfinished):
            return
        slots = self._slots
        bytes_left = sum((1 - done) * task.shard_bytes for task, done in unfinished.items())
        seconds_per_byte = self._own_seconds / max(1.0, self._own_bytes_read)
        own_seconds_left = bytes_left * seconds_per_byte * slots.own / slots.total
        count = min(slots.own - 1, int(own_seconds_left / WORK_SECONDS_PER_HELPER))
        cores = max(1, slots.cores // slots.own)
        last_slot = slots.first + slots.own - 1
        with contextlib.suppress(OSError):
            for number in range(count):
                helper_slots = Slots(first=last_slot - number, own=1, total=slots.total, cores=cores)
                self._helpers.append(_start_process(list(unfinished), helper_slots, ahead=False))


class _Encoding(NamedTuple):
    """An _Encoding is equal in two processes only if they make the same documents of a source."""

    digests: EncoderDigests
    library_major: int | None

    @classmethod
    def of(cls, encoder: Encoder) -> "_Encoding":
        return cls(encoder.digests, encoder.tokenizer.library_major)


class TaskSpec(NamedTuple):
    """A TaskSpec is a task without its encoder, so that it can be pickled for a worker elsewhere."""

    source: Source
    entry: Entry
    folders: list[Path]
    folder: Path
    encoding: _Encoding

    @classmethod
    def of(cls, task: Task) -> "TaskSpec":
        return cls(task.encoder.source, task.entry, task.folders, task.folder, _Encoding.of(task.encoder))


def _start_process(tasks: list[Task], slots: Slots, *, ahead: bool) -> Background:
    """Runs workers in a new process. One that works `ahead` has the lowest priority, and stays until all is done."""
    task_specs = [TaskSpec.of(task) for task in tasks]
    work = functools.partial(work_elsewhere, tasks[0].encoder.spec, access(), task_specs, slots, ahead)
    return BackgroundProcess(work, idle=ahead, threads=max(1, slots.cores // slots.own))


def work_elsewhere(
    spec: IndexSpec, granted: Access, task_specs: list[TaskSpec], slots: Slots, waits: bool, report: ReportStatus
) -> None:
    """Runs workers in a process that has nothing but these arguments, all of which but `report` can be pickled."""
    grant(granted)
    try:
        tasks = _load_tasks(spec, task_specs)
    except MMDataError as error:
        report(WorkStatus(error=str(error)))
        return
    _work_and_report(tasks, slots, waits, report)


def _load_tasks(spec: IndexSpec, task_specs: list[TaskSpec]) -> list[Task]:
    tokenizer = load_tokenizer(spec)
    modalities = load_modalities(spec, tokenizer)
    encoders: dict[Source, Encoder] = {}
    tasks = []
    for each in task_specs:
        if each.source not in encoders:
            encoders[each.source] = Encoder(spec, each.source, tokenizer, modalities)
        encoder = encoders[each.source]
        if _Encoding.of(encoder) != each.encoding:
            raise MMDataError("The tokenizer, the chat template or the module of `map` has changed since the start.")
        tasks.append(Task(each.entry, each.folders, each.folder, encoder))
    return tasks


def _work_and_report(tasks: list[Task], slots: Slots, waits: bool, report: ReportStatus) -> None:
    total_bytes = max(1, sum(task.shard_bytes for task in tasks))
    last_report = 0.0

    def report_bytes_done(bytes_done: int) -> None:
        nonlocal last_report
        if time.monotonic() - last_report > REPORT_SECONDS:
            last_report = time.monotonic()
            report(WorkStatus(fraction_done=bytes_done / total_bytes))

    try:
        Workers(tasks, slots, report_bytes_done).run(waits=waits)
    except MMDataError as error:
        report(WorkStatus(error=str(error)))
