"""Gives every token of a step the weight that the recipe gives it.

The loss of a step should be sum(weight * loss) / sum(weight) over all of its tokens. By default Megatron takes a mean
over each micro-batch, and then a mean of those, so a token counts for more where its micro-batch has few labels.
`--calculate-per-token-loss` divides once, by the step's number of tokens.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from ..compat import Patch, wrap
from ..errors import RecipeError
from ..recipe.recipe import Recipe
from ..stream.stream import Stream
from .job import Job, Wording


def loss_flags(job: Job, had_per_token_loss: bool | None) -> dict[str, object]:
    """Returns the flags that the runner sets. `had_per_token_loss` is None unless the job resumes a run.

    Where all rows are alike the two losses are equal, so a new run gets the per-token loss whatever its recipe is.
    """
    if job.calculate_per_token_loss or job.mmdata_mean_loss:
        return {}
    if had_per_token_loss is False:
        return {"mmdata_mean_loss": True}
    if job.use_torch_fsdp2 and had_per_token_loss is None:
        return {}  # `check_loss` explains
    return {"calculate_per_token_loss": True, "ddp_average_in_collective": False}


def check_loss(job: Job, stream: Stream, may_keep_mean: bool) -> None:
    """Raises if the job would weigh this stream's tokens wrongly. A run that had Megatron's mean `may_keep_mean`."""
    per_token, mean = job.flag("calculate_per_token_loss"), job.flag("mmdata_mean_loss")
    verb = job.wording.verb
    if job.calculate_per_token_loss and job.mmdata_mean_loss:
        raise RecipeError(f"{per_token} and {mean} ask for different losses. Remove one.")
    if job.calculate_per_token_loss is not False or job.mmdata_mean_loss or may_keep_mean or _rows_are_alike(stream):
        return
    problem = (
        "These rows differ in their trained tokens or weights, and Megatron takes a mean over each micro-batch, so "
        "tokens would weigh unequally."
    )
    if job.use_torch_fsdp2:
        raise RecipeError(
            f"{problem} Under {job.flag('use_torch_fsdp2')} it cannot divide by a step's tokens. Use "
            f"{job.flag('use_megatron_fsdp')}, or {verb.lower()} {mean} to accept the mean."
        )
    raise RecipeError(f"{problem} {verb} {per_token}, or {verb.lower()} {mean} to keep Megatron's mean.")


def _rows_are_alike(stream: Stream) -> bool:
    """Returns whether every slot of every row is trained on with the weight 1, as under `GPTDataset`."""
    recipe = stream.recipe
    is_plain = all(shard.summary.all_trained for shards in stream.shards.values() for shard in shards.examples())
    is_full = recipe.objective == "causal" and recipe.settled_packing == "concat" and stream.align == 1
    is_unmasked = not recipe.eod_mask_loss and not stream.reader.exclusions
    return is_plain and is_full and is_unmasked and not _has_weights(recipe)


def _has_weights(recipe: Recipe) -> bool:
    return any(source.loss_weight is not None for source in recipe.sources)


class _TokenCounter:
    """Completes the count of tokens that a script's loss function gives to the per-token loss."""

    wording = Wording()
    is_on = False
    is_bert = False
    is_weighted = False
    _fractions: torch.Tensor | float = 0.0
    """The sum, over this step's micro-batches, of what the script has rounded off their weights."""

    def calculate_loss(self, forward_step_calc_loss: Callable[..., object], call: inspect.BoundArguments) -> object:
        if not self.is_on:
            return forward_step_calc_loss(*call.args, **call.kwargs)
        if not call.arguments["config"].calculate_per_token_loss:
            raise RecipeError(
                f"{self.wording.setting('calculate_per_token_loss')} is given, but the model's configuration does not "
                f"have it. Set `calculate_per_token_loss` where the script makes that, or {self._keep_the_mean()}."
            )
        if loss_func := call.arguments["loss_func"]:
            call.arguments["loss_func"] = functools.partial(self._count, loss_func)
        return forward_step_calc_loss(*call.args, **call.kwargs)

    def _count(self, loss_func: Callable[..., Any], output: object, **options: object) -> object:
        result = loss_func(output, **options)
        if options:  # it was asked for data other than the loss
            return result
        loss_mask = _loss_mask_of(loss_func)
        if len(result) == 2:
            if not self.is_bert or loss_mask is None:
                raise RecipeError(
                    "The script's loss function returns a mean, and the per-token loss needs a sum and a count. Return "
                    f"(loss summed over tokens, number of tokens, report), or {self._keep_the_mean()}."
                )
            mean, report = result
            count = loss_mask.sum()
            total = mean * count
            # Given a sum and a count, the trainer logs the loss that it trains on, and not a mean of means.
            return total, count.int(), report | {"lm loss": torch.stack([total.detach(), count])}
        if self.is_weighted and loss_mask is not None:
            self._restore_fraction(loss_mask.sum(), *result[1:])
        return result

    def _keep_the_mean(self) -> str:
        return f"{self.wording.verb.lower()} {self.wording.setting('mmdata_mean_loss')}"

    def _restore_fraction(self, weight: torch.Tensor, count: torch.Tensor, report: dict[str, object]) -> None:
        # A script that counts something else, such as pairs, has rounded nothing off. `where` does not synchronise.
        fraction = torch.where(count == weight.floor(), weight - count, 0.0).detach()
        if torch.is_grad_enabled():
            self._fractions = self._fractions + fraction.double()
        logged = report.get("lm loss")
        if isinstance(logged, torch.Tensor) and logged.shape == (2,):  # a sum and its count
            logged[1] += fraction * (logged[1] == count)

    def finalize_gradients(self, finalize_model_grads: Callable[..., None], call: inspect.BoundArguments) -> None:
        if self.is_weighted and call.arguments.get("num_tokens") is not None:
            call.arguments["num_tokens"] = call.arguments["num_tokens"].double() + self._fractions
        self._fractions = 0.0
        finalize_model_grads(*call.args, **call.kwargs)


def _loss_mask_of(loss_func: Callable[..., object]) -> torch.Tensor | None:
    """Returns the mask of a loss function that is `partial(f, loss_mask)`, as in all of Megatron's scripts."""
    first = loss_func.args[0] if isinstance(loss_func, functools.partial) and loss_func.args else None
    return first if isinstance(first, torch.Tensor) else None


_counter = _TokenCounter()


def count_tokens_exactly(recipe: Recipe, style: str, wording: Wording) -> None:
    """Has the trainer's per-token loss divide each step's gradients by the exact sum of its tokens' weights."""
    _counter.wording = wording
    _counter.is_bert = style == "bert"
    _counter.is_weighted = _has_weights(recipe)
    _counter.is_on = True
    wrap(Patch.COUNT_TOKENS, _counter.calculate_loss)
    wrap(Patch.DIVIDE_BY_WEIGHTS, _counter.finalize_gradients)


def stop_counting_tokens() -> None:
    """Undoes `count_tokens_exactly`, since the process may go on to a run with another loss."""
    _counter.is_on = _counter.is_weighted = False


def use_per_token_loss_in_every_config() -> None:
    """Turns the per-token loss on in each model configuration that the script makes from now on."""
    wrap(Patch.PER_TOKEN_LOSS_IN_CONFIGS, _with_per_token_loss)


def _with_per_token_loss(post_init: Callable[..., None], call: inspect.BoundArguments) -> None:
    call.arguments["self"].calculate_per_token_loss = True
    post_init(*call.args, **call.kwargs)
