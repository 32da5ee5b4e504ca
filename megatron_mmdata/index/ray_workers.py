"""This module makes the CPUs of a Ray cluster the workers of `mmdata index --ray`.

Each attempt at a unit is one Ray task. Ray runs it again if its worker dies, and the Worklist does if it is overdue.
"""

import contextlib
import functools
import logging
import os
import pickle
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from ..errors import RecipeError
from ..runtime.helpers import Answer, answer
from .crew import Crew, warn_of_slow_tokenizers, work_through
from .errands import Errand
from .task import Task
from .workers import Outcome, Workers, attempt_in_worker
from .worklist import EVERYTHING, Worklist

MAX_RETRIES = 5
"""A unit that has ended so many workers probably needs more memory than they have."""
RESIZE_SECONDS = 5.0
PASSED_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_EC2_METADATA_DISABLED",
    "HF_TOKEN",
    "HF_ENDPOINT",
)
"""The workers get these with each task. In a runtime environment, Ray's dashboard would show them."""


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[bool]:
    """Connects to a cluster for the block. With no address it looks for a running one, and gives whether it found one.

    It never starts a cluster. One machine needs none, and a new one would contact the cloud's metadata services.
    """
    try:
        import ray
    except ImportError:
        raise RecipeError("`--ray` needs Ray. Install it with `pip install 'megatron-mmdata[ray]'`.") from None
    if ray.is_initialized():
        yield True
        return
    address = address or os.environ.get("RAY_ADDRESS")
    try:
        if address != "local":  # That is Ray's word for a new cluster.
            ray.init(address or "auto", logging_level=logging.WARNING)
    except (ConnectionError, RuntimeError, ValueError) as error:
        if address or not isinstance(error, ConnectionError):
            raise RecipeError(
                f"Ray could not connect to {address or 'its cluster'} ({error}). Give `--ray` the address that "
                "`ray start --head` printed."
            ) from error
    try:
        yield ray.is_initialized()
    finally:
        ray.shutdown()


def build_on_ray(tasks: Iterable[Task]) -> None:
    """Has the cluster that is `connected` do the tasks, and returns when every one is done, by whomever."""
    worklist = Worklist(tasks, EVERYTHING)
    worklist.look_at_store()
    warn_of_slow_tokenizers(worklist)
    folders = {store.work_folder() for store in {task.store for task in worklist.left.values()} if not store.is_remote}
    with contextlib.ExitStack() as stack:
        # A worker that does not see these files would write its units to a folder of the same name on its own disk.
        markers = [stack.enter_context(tempfile.NamedTemporaryFile(dir=each, suffix=".ray")).name for each in folders]
        work_through(worklist, stack.enter_context(contextlib.closing(Crew([RayWorkers(markers)]))))


class RayWorkers(Workers):
    """RayWorkers are a cluster's CPUs. Each has its next task waiting, which also makes an autoscaler add nodes."""

    def __init__(self, markers: list[str]) -> None:
        import ray

        super().__init__(capacity=0)
        self._ray: Any = ray
        self._remote = ray.remote(num_cpus=1, max_retries=MAX_RETRIES)(_run_on_worker)
        self._markers = markers
        self._variables = {name: os.environ[name] for name in PASSED_VARIABLES if name in os.environ}
        self._references: dict[Future[Outcome], object] = {}
        self._next_resize = 0.0

    def has_room(self) -> bool:
        if time.monotonic() >= self._next_resize:
            self._next_resize = time.monotonic() + RESIZE_SECONDS
            self.capacity = 2 * max(1, int(self._ray.cluster_resources().get("CPU", 0)))
        return super().has_room()

    def close(self) -> None:
        for reference in self._references.copy().values():
            self._ray.cancel(reference)

    def _submit(self, task: Task) -> Future[Outcome]:
        call = functools.partial(attempt_in_worker, task, threads=1, is_ahead=False)
        errand = pickle.dumps(Errand.of(call, task.encoder, sent_keys=set()))
        reference = self._remote.remote(errand, self._variables, self._markers)
        future: Future[Outcome] = Future()
        self._references[future] = reference
        reference.future().add_done_callback(functools.partial(self._settle, task, future))
        return future

    def _settle(self, task: Task, future: Future[Outcome], of_ray: Future[Answer]) -> None:
        del self._references[future]
        failure = of_ray.exception()
        reply = Answer(error=str(failure)) if failure else of_ray.result()
        if reply.error is not None:
            reply = Answer(error=f"A Ray worker could not index {task.path}: {reply.error}")
        reply.settle(future)


def _run_on_worker(errand: bytes, variables: dict[str, str], markers: list[str]) -> Answer:
    os.environ.update(variables, RAYON_NUM_THREADS="1")
    for marker in markers:
        if not os.path.exists(marker):
            return Answer(
                error=f"its machine does not share {os.path.dirname(marker)}. Set `index_dir` to a bucket, or to a "
                "folder that all nodes share."
            )
    return answer(errand)
