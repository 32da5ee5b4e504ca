"""Where a job ends. It has one `--seq-length`, so it must end where a phase changes the recipe's."""

from ..errors import RecipeError
from ..plan.steps import Steps
from ..recipe.recipe import Recipe
from .job import Job
from .megatron import batch_sizes


def rows_of_run(job: Job, consumed: int, iteration: int, counted: int | None) -> int | None:
    """Megatron has `counted` as if every step had one size. Under a ramp-up, that is a single micro-batch a rank."""
    steps = (job.train_iters or 0) - iteration
    if not counted or steps <= 0 or not (sizes := batch_sizes(job, consumed, steps, 0)):
        return counted
    return max(counted, Steps(consumed, sizes)[steps - 1].stop)


def next_change(recipe: Recipe, consumed: int) -> int | None:
    return min((row for row in recipe.seq_lengths if row > consumed), default=None)


def check_length(job: Job, recipe: Recipe, consumed: int, iteration: int, rows: int | None) -> None:
    """`rows` are those of the whole run."""
    wanted, change = recipe.seq_length_at(consumed), next_change(recipe, consumed)
    if len(recipe.seq_lengths) == 1 or job.skip_train or (rows is not None and consumed >= rows):
        return
    if (given := job.total_seq_length or job.seq_length) not in (None, wanted):
        raise RecipeError(
            f"`--seq-length` is {given}, but this job starts at row {consumed:,}, where the recipe's `seq_length` is "
            f"{wanted}. Pass `--seq-length {wanted}`."
        )
    if change is None or (rows is not None and rows <= change):
        return
    row, before, steps = consumed, consumed, Steps(consumed, batch_sizes(job, consumed, 0, change) or {0: 1})
    while row < change:
        before, row, iteration = row, steps.around(row).stop, iteration + 1
        is_last = (job.exit_interval and iteration % job.exit_interval == 0) or iteration == job.train_iters
        if is_last and row <= change:
            return
    then = f"resume with `--seq-length {recipe.seq_lengths[change]}`"
    remedy = f"Pass `--exit-interval {iteration}` to save and stop there, and then {then}."
    if row > change:
        edges = f"{before} or {row}" if before else row
        remedy = f"A job can stop only between steps, so move the phase's `from_row` to {edges}."
    raise RecipeError(
        f"This job would cross row {change:,}, from which `seq_length` is {recipe.seq_lengths[change]}, with "
        f"`--seq-length {wanted}`. {remedy}"
    )
