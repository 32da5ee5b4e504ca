"""Which step, data-parallel rank and micro-batch a row of a run went to."""

from collections.abc import Iterator, Sequence

from ..plugin.checkpoint import JobStart
from ..stream.stream import Stream
from . import Report


def rows_of_step(starts: Sequence[JobStart], step: int) -> range | None:
    """`step` counts from 1. None if it is before the first start."""
    start = next((each for each in reversed(starts) if each.iteration < step), None)
    return start and start.dealing.steps[step - 1 - start.iteration]


def ranks_of(stream: Stream, starts: Sequence[JobStart], rows: range) -> Iterator[Report]:
    """For each row. Its rank is None where Megatron's scheduler dealt the documents."""
    places: dict[int, int] = {}
    for row in rows:
        if not (start := next((each for each in reversed(starts) if each.dealing.steps.first <= row), None)):
            yield {}
            continue
        steps, ranks, size = start.dealing.steps, start.dealing.dp_size, start.dealing.micro_batch_size
        if row not in places or row == steps.first:
            places = {
                each: place for place, each in enumerate(stream.dealer(start.dealing).rows(steps.containing(row)))
            }
        micro_batch, rank = (None, None) if start.scheduler else divmod(places[row] // size, ranks)
        yield {"step": start.iteration + steps.number_of(row) + 1, "dp_rank": rank, "micro_batch": micro_batch}
