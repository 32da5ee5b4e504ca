"""Brings bytes from many ranks to one, and its answer to any rank, through the job's key-value store.

A collective would need every rank of a process group, and would hang if one did not come. Here a sender never waits,
and a reader waits only so long.
"""

import logging
from datetime import timedelta

import torch.distributed as dist

log = logging.getLogger("megatron_mmdata")

WAIT = timedelta(seconds=60)
MAX_BYTES = 1 << 22
"""The store refuses a value of more than 8 MB. Longer letters go in pieces of this size, among those of other ranks."""
KEPT_ANSWERS = 1024


class Mailbox:
    """A Mailbox has numbered rounds, in each of which so many `senders` send once."""

    def __init__(self, store: dist.Store, name: str, senders: int, remedy: str) -> None:
        self._store = dist.PrefixStore(name, store)
        self._senders = senders
        self._remedy = remedy

    def send(self, number: int, letter: bytes) -> None:
        for start in range(0, len(letter) or 1, MAX_BYTES):
            self._store.append(f"{number}/letters", letter[start : start + MAX_BYTES])  # type: ignore[attr-defined]
        if self._store.add(f"{number}/senders", 1) == self._senders:
            self._store.set(f"{number}/complete", "")

    def is_complete(self, number: int) -> bool:
        """Returns whether all have sent. It does not wait."""
        return self._store.check([f"{number}/complete"])

    def collect(self, number: int) -> bytes | None:
        """Takes out a round's letters, joined in any order. Returns None if one has not come in time."""
        letters = self._store.get(f"{number}/letters") if self._wait_for(f"{number}/complete") else None
        for key in ("letters", "senders", "complete"):
            self._store.delete_key(f"{number}/{key}")
        return letters

    def answer(self, number: int, answer: bytes) -> None:
        self._store.set(f"{number}/answer", answer)  # type: ignore[arg-type]
        self._store.delete_key(f"{number - KEPT_ANSWERS}/answer")

    def read_answer(self, number: int) -> bytes | None:
        """Returns the answer to a round, or None if it has not come in time."""
        return self._store.get(f"{number}/answer") if self._wait_for(f"{number}/answer") else None

    def _wait_for(self, key: str) -> bool:
        try:
            self._store.wait([key], WAIT)
        except RuntimeError:  # the stores have no narrower error in common
            log.warning("megatron-mmdata: a rank has sent nothing for %d s. %s", WAIT.total_seconds(), self._remedy)
            return False
        return True
