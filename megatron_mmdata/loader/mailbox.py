"""Brings bytes from many ranks to one, and its answer to any rank, through the job's key-value store.

A collective would need every rank of a process group, and would hang if one did not come. Here a sender never waits,
and a reader waits only so long.
"""

import logging
import os
import struct
from datetime import timedelta

import torch.distributed as dist

log = logging.getLogger("megatron_mmdata")

WAIT = timedelta(seconds=60)
WAIT_AGAIN = timedelta(seconds=1)
"""A rank that was missing in the last round will probably never come."""
MAX_BYTES = 1 << 22
"""The store refuses a value of more than 8 MB. Longer letters go in pieces of this size, among those of other ranks."""
HEADER = struct.Struct("8sQ")
"""A piece begins with random bytes and its length. A FileStore drops a piece that equals what it already holds."""
KEPT_ANSWERS = 1024


class Mailbox:
    """A Mailbox has numbered rounds, in each of which so many `senders` send once."""

    def __init__(self, store: dist.Store, name: str, senders: int, remedy: str) -> None:
        self._store = dist.PrefixStore(name, store)
        self._senders = senders
        self._remedy = remedy
        self._wait = WAIT

    def send(self, number: int, letter: bytes) -> None:
        for start in range(0, len(letter) or 1, MAX_BYTES):
            piece = letter[start : start + MAX_BYTES]
            piece = HEADER.pack(os.urandom(8), len(piece)) + piece
            self._store.append(f"{number}/letters", piece)  # type: ignore[attr-defined]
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
        return None if letters is None else _without_headers(letters)

    def answer(self, number: int, answer: bytes) -> None:
        self._store.set(f"{number}/answer", answer)  # type: ignore[arg-type]
        self._store.delete_key(f"{number - KEPT_ANSWERS}/answer")

    def read_answer(self, number: int) -> bytes | None:
        """Returns the answer to a round, or None if it has not come in time."""
        return self._store.get(f"{number}/answer") if self._wait_for(f"{number}/answer") else None

    def _wait_for(self, key: str) -> bool:
        try:
            self._store.wait([key], self._wait)
        except RuntimeError:  # the stores have no narrower error in common
            log.warning("megatron-mmdata: a rank has sent nothing for %d s. %s", self._wait.seconds, self._remedy)
            self._wait = WAIT_AGAIN
            return False
        self._wait = WAIT
        return True


def _without_headers(stored: bytes) -> bytes:
    pieces, end = [], 0
    while end < len(stored):
        start = end + HEADER.size
        end = start + HEADER.unpack_from(stored, end)[1]
        pieces.append(stored[start:end])
    return b"".join(pieces)
