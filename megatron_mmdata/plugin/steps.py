"""Works out a job's steps: where they end, and how their rows are dealt to the ranks."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ..errors import RecipeError
from ..plan.balance import BalanceSpec, Steps
from ..plan.cost import Cost
from ..recipe.recipe import Recipe
from ..recipe.topology import Topology
from .job import Job
from .trainer import batch_sizes


def rows_of_run(job: Job, consumed: int, iteration: int, counted: int | None) -> int | None:
    """Returns the rows of the whole run. Megatron has `counted` them as if a ramp-up never left its first size."""
    steps_left = (job.train_iters or 0) - iteration
    if not counted or steps_left <= 0:
        return counted
    sizes = batch_sizes(job, consumed, steps_left, 0)
    return max(counted, Steps(consumed, sizes)[steps_left - 1].stop) if sizes else counted


def next_length_change(recipe: Recipe, consumed: int) -> int | None:
    """Returns the next row at which a phase changes `seq_length`, if there is one."""
    return min((row for row in recipe.seq_lengths if row > consumed), default=None)


def check_length(job: Job, recipe: Recipe, consumed: int, iteration: int, run_rows: int | None) -> None:
    """Raises unless the job has the `seq_length` of its first row, and stops before a phase changes that."""
    if len(recipe.seq_lengths) == 1 or job.skip_train or (run_rows is not None and consumed >= run_rows):
        return
    length = recipe.seq_length_at(consumed)
    given = job.total_seq_length or job.seq_length
    if given not in (None, length):
        raise RecipeError(
            f"{job.flag('seq_length')} is {given}, but this job starts at row {consumed:,}, where the recipe's "
            f"`seq_length` is {length}. {job.wording.verb} {job.flag('seq_length', length)}."
        )
    change = next_length_change(recipe, consumed)
    if change is None or (run_rows is not None and run_rows <= change):
        return

    steps = Steps(consumed, batch_sizes(job, consumed, 0, change) or {0: 1})
    step_start = step_end = consumed
    while step_end < change:
        step_start = step_end
        step_end = steps.containing(step_start).stop
        iteration += 1
        exits = job.exit_interval and iteration % job.exit_interval == 0
        if (exits or iteration == job.train_iters) and step_end <= change:
            return

    next_length = recipe.seq_lengths[change]
    if step_end > change:
        edges = f"{step_start} or {step_end}" if step_start else step_end
        remedy = f"A job can stop only between steps, so move the phase's `from_row` to {edges}."
    else:
        remedy = (
            f"{job.wording.verb} {job.flag('exit_interval', iteration)} to save and stop there, and then resume with "
            f"{job.flag('seq_length', next_length)}."
        )
    raise RecipeError(
        f"This job would cross row {change:,}, from which `seq_length` is {next_length}, with "
        f"{job.flag('seq_length', length)}. {remedy}"
    )


def dealing_of(
    job: Job, model_shape: Mapping[str, Any], topology: Topology, consumed: int, iteration: int, run_rows: int
) -> BalanceSpec | None:
    """Returns how the job's steps are dealt, or None if their sizes are not known."""
    sizes = batch_sizes(job, consumed, (job.train_iters or 0) - iteration, run_rows)
    if not sizes or any(size % (topology.dp_size * job.micro_batch_size) for size in sizes.values()):
        return None
    is_shape_known = model_shape.get("hidden_size") and model_shape.get("num_attention_heads")
    cost = Cost.of_model(model_shape) if is_shape_known else Cost()
    if job.mmdata_media_cost is not None:
        cost = replace(cost, media_token=job.mmdata_media_cost)
    return BalanceSpec(
        steps=Steps(consumed, sizes),
        dp_size=topology.dp_size,
        micro_batch_size=job.micro_batch_size,
        cost=cost,
        moves=_freedom_of(job).moves,
    )


def describe_dealing(job: Job) -> str:
    moves, reason = _freedom_of(job)
    if moves == "nothing":
        return f"rows go to the ranks in order, as {reason}"
    if moves == "micro_batches" and job.micro_batch_size > 1:
        return f"each step's rows are dealt to the ranks by cost. Micro-batches stay whole, as {reason}"
    return "each step's rows are dealt to the ranks by cost"


class _Freedom(NamedTuple):
    """What a deal may move without changing the gradient, and why it may move no more."""

    moves: str
    reason: str = ""


def _freedom_of(job: Job) -> _Freedom:
    if job.mmdata_no_balance:
        return _Freedom("nothing", f"{job.flag('mmdata_no_balance')} is given")
    if job.scheduler:
        return _Freedom("nothing", "Megatron's scheduler deals their documents")
    if job.num_experts and "global_aux_loss" in job.moe_router_load_balancing_type:
        return _Freedom("nothing", "`global_aux_loss` depends on the order of the micro-batches")
    if job.num_experts:
        return _Freedom("micro_batches", "the MoE router has a loss for each")
    if job.mtp_num_layers:
        return _Freedom("micro_batches", "MTP has a loss for each")
    if not job.calculate_per_token_loss:
        return _Freedom("micro_batches", f"without {job.flag('calculate_per_token_loss')} the loss is a mean over each")
    return _Freedom("rows")
