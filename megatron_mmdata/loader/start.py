"""Where a Loader starts: its stream, and the rows that each of its micro-batches will have."""

from collections.abc import Mapping
from typing import Any

from ..config.recipe import Recipe
from ..config.topology import Topology
from ..errors import RecipeError, check_count, shown
from ..plan.cost import Cost, RowCost
from ..plan.dealer import Dealing
from ..plan.sampler import Sampler
from ..plan.steps import Sizes, Steps, sizes_of
from ..stream.fingerprint import saved_fingerprint
from ..stream.stream import Stream

REST = "rest_of_step"
"""The key of a state from within a dealt step."""


def pad_of(recipe: Recipe | Stream) -> str:
    """Return the recipe's `pad`. An argument of another type is left for the Stream to refuse."""
    if isinstance(recipe, Stream):
        return recipe.recipe.pad
    return recipe.pad if isinstance(recipe, Recipe) else "fixed"


def open_stream(
    recipe: Recipe | Stream,
    split: str,
    once: bool,
    source: str | None,
    topology: Topology,
    state: Mapping[str, Any] | None,
) -> Stream:
    saved = None if state is None else saved_fingerprint(state)
    if isinstance(recipe, Stream):
        stream = recipe
        if source not in (None, stream.source):
            raise RecipeError(f"`source` is {shown(source)}, but the Stream is open already. Give it to the Stream.")
        topology.settle_align(stream.recipe, stream.align)
    else:
        saved_align = saved["settings"]["align"] if saved else None
        align = topology.settle_align(recipe, saved_align) if isinstance(recipe, Recipe) else None
        stream = Stream(recipe, split, align=align, once=once, source=source)
    if state and saved:
        remedy = "Undo the change or, to go on all the same, pass `consumed=state['consumed']` in place of `state`."
        if state.get(REST):
            remedy = "Undo the change, or resume from a state that was saved between two steps."
        stream.check_resume(saved, end_of_step(state), remedy)
    return stream


def end_of_step(state: Mapping[str, Any]) -> int:
    """No row from here on has been trained on."""
    consumed, rest = check_count("state['consumed']", state["consumed"], 0), state.get(REST, [])
    end = consumed + len(rest) if isinstance(rest, list | tuple) else -1
    if end < 0 or len({row for row in rest if isinstance(row, int) and 0 <= row < end}) < len(rest):
        raise RecipeError(f"The state's `{REST}` is damaged. Pass what `Loader.state_dict()` returned.")
    return end


def sampler_of(
    stream: Stream, topology: Topology, micro_batch_size: int, consumed: int, state: Mapping[str, Any] | None
) -> Sampler:
    start, begun = consumed, []
    if state is not None:
        if consumed not in (0, state["consumed"]):
            raise RecipeError(f"`consumed` is {consumed}, but `state` says {state['consumed']}. Give only one.")
        start, begun = int(state["consumed"]), list(state.get(REST, ()))
    stream.check_start(min([start, *begun]))
    stream.plan.check_micro_batches(start, micro_batch_size)
    if len(begun) % (topology.dp_size * micro_batch_size):
        raise RecipeError(
            f"The state is from within a step. Its last {len(begun)} rows cannot go to {topology.dp_size} ranks in "
            f"micro-batches of {micro_batch_size}. Resume with the earlier sizes, or from a state between two steps."
        )
    if begun and stream.plan.has_buckets:
        _check_buckets(stream, begun, micro_batch_size)
    return Sampler(start, topology.dp_rank, topology.dp_size, micro_batch_size, begun=begun)


def _check_buckets(stream: Stream, rows: list[int], micro_batch_size: int) -> None:
    """Refuse if a micro-batch of `rows` would mix buckets. A deal may well join rows from several runs of one."""
    span = range(min(rows), max(rows) + 1)
    bucket_of_row = {}
    for places, bucket, _ in stream.plan.survey(span):
        if bucket not in (None, -1):  # rows without media go with any bucket
            bucket_of_row.update({span[place]: bucket for place in places.tolist()})
    for first in range(0, len(rows), micro_batch_size):
        buckets = {bucket_of_row[row] for row in rows[first : first + micro_batch_size] if row in bucket_of_row}
        if len(buckets) > 1:
            raise RecipeError(
                f"The state is from within a step, and micro-batches of {micro_batch_size} of its last rows would mix "
                "buckets. Resume with the earlier `micro_batch_size`, or from a state between two steps."
            )


def dealing_of(
    sampler: Sampler, global_batch_size: int | Sizes, cost: Cost | RowCost | None, whole: bool, *, is_known: bool
) -> Dealing:
    """`is_known` if a state says where the steps begin."""
    start = sampler.start + len(sampler.begun)
    sizes = sizes_of(global_batch_size, sampler.dp_size * sampler.micro_batch_size, start)
    if not (cost is None or isinstance(cost, Cost) or callable(cost)):
        raise RecipeError(f"`cost` is {shown(cost)}. Give a Cost, or a function of a row's lengths and media tokens.")
    if not is_known and (start < min(sizes) or Steps(min(sizes), sizes).around(start).start != start):
        raise RecipeError(
            f"`consumed` is {start}, where no step of `global_batch_size` {shown(global_batch_size)} begins, and a "
            "count does not say which rows of a dealt step are left. Pass `state=loader.state_dict()`. If a step does "
            f"begin there, say so: `global_batch_size={{{start}: {len(Steps(start, sizes)[0])}}}`."
        )
    return Dealing(
        steps=Steps(start, sizes),
        dp_size=sampler.dp_size,
        micro_batch_size=sampler.micro_batch_size,
        cost=Cost() if cost is None else cost,
        moves="micro_batches" if whole else "rows",
    )
