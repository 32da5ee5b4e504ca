"""Builds the index files that are missing, in threads, beside any other ranks and jobs that need them."""

import os
import sys
import threading
import time
from collections import deque
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from .. import launch
from ..encode.encoder import Encoder
from ..errors import DataError
from .budget import Budget
from .claim import claim, publish, sweep
from .file import Writer, read_summary
from .location import index_name

MOST_THREADS = 16
POLL_SECONDS = 0.2


class Job(NamedTuple):
    shard: str
    target: Path
    encoder: Encoder


class _Stopped(Exception):
    pass


def build_missing(jobs: list[Job], *, budgeted: bool) -> None:
    """Returns when every target exists, whoever made it."""
    if jobs:
        _Build(list({job.target: job for job in jobs}.values()), budgeted).run()


class _Build:
    def __init__(self, jobs: list[Job], budgeted: bool) -> None:
        self._sizes = {job.target: os.path.getsize(job.shard) for job in jobs}
        self._threads = min(len(jobs), launch.cores(), MOST_THREADS)
        workers = self._threads * launch.world_size()
        self._budget = Budget(list(self._sizes.values()), workers, jobs[0].target.parent) if budgeted else None
        self._queue = deque(jobs)
        self._queue.rotate(-len(jobs) * launch.rank() // launch.world_size())  # ranks start apart, and rarely collide
        self._stop = threading.Event()
        self._bar = tqdm(
            desc="mmdata: indexing",
            total=sum(self._sizes.values()),
            unit="B",
            unit_scale=True,
            disable=launch.rank() != 0,
            mininterval=0.1 if sys.stderr and sys.stderr.isatty() else 10,  # a log file keeps every redraw
        )
        self._bar_lock = threading.Lock()

    def run(self) -> None:
        with self._bar, ThreadPoolExecutor(self._threads, "mmdata-index") as pool:
            try:
                workers = [pool.submit(self._work) for _ in range(self._threads)]
                for worker in wait(workers, return_when=FIRST_EXCEPTION).done:
                    worker.result()
            finally:
                self._stop.set()
        for folder in {target.parent for target in self._sizes}:
            sweep(folder)

    def _work(self) -> None:
        refusals = 0
        while not self._stop.is_set():
            try:
                job = self._queue.popleft()
            except IndexError:
                return
            if self._try(job):
                refusals = 0
                continue
            # Someone else is on it. Asking again later also takes over from one who has died.
            self._queue.append(job)
            refusals += 1
            if refusals >= len(self._queue):
                refusals = 0
                self._stop.wait(POLL_SECONDS)

    def _try(self, job: Job) -> bool:
        try:
            if read_summary(job.target) is None:
                with claim(job.target) as mine:
                    if not mine:
                        return False
                    if read_summary(job.target) is None:
                        self._write(job)
                        return True
        except OSError as error:
            raise DataError(
                f"The index of {job.shard} could not be written to {job.target.parent} ({error.strerror or error}). "
                "Free some space there, or set `index_dir` to another folder."
            ) from error
        self._advance(self._sizes[job.target])
        return True

    def _write(self, job: Job) -> None:
        size, reported, written, clock = self._sizes[job.target], 0, 0, time.monotonic()
        with publish(job.target) as file, Writer(file, job.encoder.tokenizer.vocabulary.dtype) as writer:
            for documents, done in job.encoder.documents(job.shard):
                if self._stop.is_set():
                    raise _Stopped
                writer.add(documents)
                read, now = int(done * size), time.monotonic()
                self._advance(read - reported)
                if self._budget:
                    self._budget.spend(read - reported, file.tell() - written, now - clock)
                reported, written, clock = read, file.tell(), now
            if index_name(job.shard, job.encoder.digest) != job.target.name:
                raise DataError(f"{job.shard} changed while it was being indexed. Start again once it is complete.")
            writer.finish()
        self._advance(size - reported)

    def _advance(self, size: int) -> None:
        with self._bar_lock:
            self._bar.update(size)
