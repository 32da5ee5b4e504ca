"""The record of a run that a checkpoint carries: which stream each row came from, and how each job dealt its steps."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from ..errors import RecipeError
from ..plan.cost import Cost
from ..plan.dealer import Dealing
from ..plan.steps import Steps
from ..stream.fingerprint import joined, saved_fingerprint

VERSION = 2

Fingerprint = dict[str, Any]
"""A stream's description in JSON values, as `Stream.fingerprint` gives it."""


class StreamStart(NamedTuple):
    """The run took its rows from this stream, from row `consumed` until the next StreamStart."""

    consumed: int
    fingerprint: Fingerprint


class JobStart(NamedTuple):
    """A job began after this iteration, and dealt its steps in this way. Only `mmdata show` needs to know."""

    iteration: int
    dealing: Dealing
    scheduler: str | None

    def to_json(self) -> dict[str, Any]:
        steps, cost = self.dealing.steps, self.dealing.cost
        assert isinstance(cost, Cost)
        numbers = {"steps": [steps.first, list(steps.sizes.items())], "cost": asdict(cost)}
        return self._asdict() | {"dealing": vars(self.dealing) | numbers}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "JobStart":
        first, sizes = stored["dealing"]["steps"]
        numbers = {"steps": Steps(first, dict(sizes)), "cost": Cost(**stored["dealing"]["cost"])}
        return cls(int(stored["iteration"]), Dealing(**stored["dealing"] | numbers), stored["scheduler"])


@dataclass(frozen=True)
class Record:
    """What a run has trained on, from its first job to the one that made this record."""

    streams: Sequence[StreamStart] = ()
    jobs: Sequence[JobStart] = ()
    per_token_loss: bool | None = None
    """Whether the run has `--calculate-per-token-loss`, if that is known."""
    consumed: int | None = None
    """The rows that the checkpoint has consumed, if the record was made for one checkpoint."""

    def stream_at(self, row: int) -> Fingerprint | None:
        """Returns the fingerprint of the stream that gave this row, or None if the record begins later."""
        for start in reversed(self.streams):
            if start.consumed <= row:
                return start.fingerprint
        return None

    def with_stream(self, consumed: int, fingerprint: Fingerprint) -> "Record":
        """Returns the record of a run that goes on from row `consumed` with this stream.

        Whatever was recorded from that row on belongs to another branch of the run, and is left out.
        """
        streams = [start for start in self.streams if start.consumed < consumed]
        merged = joined(streams[-1].fingerprint, fingerprint) if streams else None
        if merged:  # the same stream, of which each side may have indexed other shards
            streams[-1] = streams[-1]._replace(fingerprint=merged)
        else:
            streams.append(StreamStart(consumed, fingerprint))
        return replace(self, streams=streams)

    def with_job(self, job: JobStart) -> "Record":
        """Returns the record of a run that goes on with this job."""
        earlier = [each for each in self.jobs if each.dealing.steps.first < job.dealing.steps.first]
        return replace(self, jobs=[*earlier, job])

    def to_json(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "consumed": self.consumed,
            "per_token_loss": self.per_token_loss,
            "starts": [start._asdict() for start in self.streams],
            "jobs": [job.to_json() for job in self.jobs],
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Record":
        """Reads what `to_json` gave. Other values raise KeyError, TypeError or ValueError."""
        if stored["version"] > VERSION:
            raise RecipeError(f"it has version {stored['version']}, from a later megatron-mmdata. Upgrade")
        return cls(
            streams=[StreamStart(int(start["consumed"]), saved_fingerprint(start)) for start in stored["starts"]],
            jobs=[JobStart.from_json(job) for job in stored["jobs"]],
            per_token_loss=stored["per_token_loss"],
            consumed=stored["consumed"],
        )
