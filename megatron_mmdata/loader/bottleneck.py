"""Tells the user once that training steps wait for data, which stage and source is slow, and what to change."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from ..recipe.topology import Topology
from ..runtime import process
from ..stream.stream import Stream
from ..stream.timesheet import Activity, Entry

log = logging.getLogger("megatron_mmdata")

MIN_WAIT_SHARE = 0.2
"""The host runs ahead of the GPU, so a smaller share of its time may be spent waiting at no cost."""
MIN_WORKER_SHARE = 0.95
"""A DataLoader's worker rests whenever it is ahead of the trainer. One that is busy for this share never is."""
MIN_SECONDS = 2.0
MIN_BATCHES = 8
WINDOW_SECONDS = 60.0
"""The count starts afresh this often, so that a long good start does not hide a later slowdown."""
MIN_STEP_SECONDS = 1e-3
"""A caller that comes back sooner than this on average is not training, but taking batches as fast as it can."""

REMEDIES = {
    Activity.PLAN: "Run `mmdata index` on the recipe before training.",
    Activity.TOKENS: "Keep the index, and any `.bin` files, on faster storage.",
    Activity.TRANSFORM: "Move what is the same in each epoch into `map`, which runs once. Threads run Python code on "
    "one core, and `--dataloader-type single` runs it in several processes.",
    Activity.KEEP: "Keep the fields on faster storage, or store them in a narrower type.",
    Activity.FETCH: "Copy its files to faster or nearer storage.",
    Activity.IMAGE: "Store smaller pictures, or make any `augment` cheaper. For JPEGs without a processor, use "
    "`image: {decode: fast}`.",
    Activity.VIDEO: "Use `video: {decode: keyframes}`, take fewer frames, or store the clips smaller and with more "
    "keyframes.",
    Activity.AUDIO: "Store the sound as mono at the model's sample rate.",
    Activity.EXPAND: "Give the Loader the GPU as its `device`.",
}


@dataclass
class _Window:
    """A _Window is the stretch of time that is being judged."""

    began: float
    batches: int = 0
    busy: float = 0.0
    longest: float = 0.0


class BottleneckWatch:
    """A BottleneckWatch is told when each micro-batch was asked for and when it was ready.

    In the trainer's process, that is how long the trainer has waited. In a worker process of a DataLoader, which cannot
    see the trainer, it is how long the worker has been busy. Only the first rank speaks, and only of training, since
    every dp rank has the same mix of data.
    """

    def __init__(self, stream: Stream, topology: Topology, workers: int, *, is_in_worker: bool = False) -> None:
        self._timesheet = stream.reader.timesheet
        self._workers = workers
        self._is_in_worker = is_in_worker
        self._window: _Window | None = None
        is_first_rank = topology.dp_rank == topology.tp_rank == topology.cp_rank == topology.pp_rank == 0
        self._is_watching = is_first_rank and stream.split == "train"

    def note(self, asked: float, ready: float) -> None:
        if not self._is_watching:
            return
        window = self._window
        if window is None:  # The first micro-batch waits for the start.
            self._start_window(ready)
            return
        window.batches += 1
        window.busy += ready - asked
        window.longest = max(window.longest, ready - asked)
        elapsed = ready - window.began
        if window.batches < MIN_BATCHES or elapsed < MIN_SECONDS:
            return
        if self._is_starved(window, elapsed):
            self._is_watching = False
            log.warning("%s", self._message(window.busy / elapsed, elapsed, self._timesheet.take()))
        elif elapsed > WINDOW_SECONDS:
            self._start_window(ready)

    def _start_window(self, now: float) -> None:
        self._window = _Window(now)
        self._timesheet.take()

    def _is_starved(self, window: _Window, elapsed: float) -> bool:
        busy = window.busy - window.longest  # One long stall, such as a late block, has a message of its own.
        if busy < MIN_SECONDS:
            return False
        share = busy / (elapsed - window.longest)
        if self._is_in_worker:
            return share >= MIN_WORKER_SHARE
        return share >= MIN_WAIT_SHARE and elapsed - window.busy >= MIN_STEP_SECONDS * window.batches

    def _message(self, share: float, elapsed: float, seconds: Mapping[Entry, float]) -> str:
        who = "the loader's workers were busy" if self._is_in_worker else "they waited"
        sentences = [f"Training steps are waiting for data: {who} for {share:.0%} of the last {elapsed:.0f} s."]
        if seconds:
            slowest = max(seconds, key=seconds.__getitem__)
            of_source = f" of source {slowest.source!r}" if slowest.source else ""
            part = seconds[slowest] / sum(seconds.values())
            sentences.append(f"{part:.0%} of the loader's time goes to {slowest.activity.value}{of_source}.")
            sentences.append(REMEDIES[slowest.activity])
        cores = process.cores()
        if self._workers < cores - 1:
            sentences.append(
                f"This rank has {cores} cores and {self._workers} workers, so raise the Loader's `workers`, or "
                "`--mmdata-workers`, or `--num-workers` under `--dataloader-type single`."
            )
        else:
            sentences.append(f"More cores for each rank would help too. This one has {cores}.")
        return " ".join(sentences)
