"""Lists the forward steps of Bridge that can take our rows, and refuses rows that a step would train on wrongly.

A step of the user's own is in no list. `watch.py` checks what it, and every listed step, really gives the model.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ...errors import RecipeError
from ...recipe.recipe import Recipe
from ...stream.stream import Stream
from .flags import Config, has_scheduler, transformer_of

BRIDGE = "megatron.bridge."
PADDED_ROWS = "`layout: bshd` with `packing: none`"


@dataclass(frozen=True, kw_only=True)
class Step:
    """Says what a forward step passes on to the model, besides padded rows of text."""

    packed: bool = False
    """Whether it passes on the documents' boundaries. The tests compare packed and padded losses for each such step."""
    scheduled: bool = False
    """Whether it reads the micro-batches of Megatron's packing scheduler."""
    pictures: bool = False
    weights: bool = True
    """Whether it keeps a loss mask with values other than 0 and 1."""
    plans_all_inputs: bool = False
    """Whether boundaries and pictures also reach the plan that it builds for `overlap_moe_expert_parallel_comm`."""
    slices_for_cp: bool = False
    """Whether it cuts the rows for context parallelism itself. Otherwise the model must do at least a part of that."""


_GPT = Step(packed=True, scheduled=True, plans_all_inputs=True, slices_for_cp=True)
STEPS = {
    "training.gpt_step.forward_step": _GPT,
    "training.gpt_step.forward_step_modelopt": _GPT,
    "training.vlm_step.forward_step": Step(packed=True, pictures=True),
    "training.nemotron_omni_step.forward_step": Step(packed=True),  # for pictures it needs `imgs_sizes`
    "training.audio_lm_step.forward_step": Step(),
    "models.deepseek.deepseek_v4_step.forward_step": Step(packed=True, plans_all_inputs=True, slices_for_cp=True),
    "models.ernie.ernie55_step.forward_step": Step(weights=False, slices_for_cp=True),
    "models.qwen_vl.qwen3_vl_step.forward_step": Step(pictures=True),
    "models.qwen_vl.qwen3_vl_step.forward_step_modelopt": Step(pictures=True),
    "models.qwen_omni.qwen3_omni_step.forward_step": Step(pictures=True),
    "diffusion.models.common.dgpt_step.DGPTStep": Step(weights=False, slices_for_cp=True),
}
"""The steps by their full names within `megatron.bridge`. Its other steps read keys that our rows do not have."""

OWN_STEP = Step(packed=True, scheduled=True, pictures=True, plans_all_inputs=True)
"""A step of the user's own is given any rows."""


class ForwardStep:
    """Identifies the function or the callable object that was given to `pretrain`."""

    def __init__(self, given: Callable[..., Any]) -> None:
        step = inspect.unwrap(given)
        while isinstance(step, functools.partial):
            step = inspect.unwrap(step.func)
        defined: Any = step if inspect.isroutine(step) else type(step)
        self.name = f"{defined.__module__}.{defined.__qualname__}"
        self.takes = STEPS.get(self.name.removeprefix(BRIDGE)) if self.name.startswith(BRIDGE) else OWN_STEP

    def check_recipe(self, recipe: Recipe, config: Config) -> None:
        """Raises one error that names every reason why this step cannot train on the recipe."""
        if faults := list(self._faults(recipe, config)):
            raise RecipeError(f"`{self.name}` cannot train on this recipe:\n  " + "\n  ".join(faults))

    def check_stream(self, stream: Stream) -> None:
        """Refuses what only the indexed data shows."""
        if any(modality.name == "audio" for modality in stream.modalities):
            raise RecipeError(
                "The recipe has sound, and Bridge's steps for that read keys that these rows lack. Remove it."
            )
        if self.takes and self.takes.weights:
            return
        for source, shards in stream.shards.items():
            if any(shard.summary.weighted for shard in shards.examples()):
                raise RecipeError(
                    f"Source {source!r} has `loss_weight`, but `{self.name}` takes a mask of 0 and 1. Remove the key."
                )

    def _faults(self, recipe: Recipe, config: Config) -> Iterator[str]:
        takes = self.takes
        model = transformer_of(config)
        is_packed = recipe.layout == "thd"
        use_another = "Use `vlm_step.forward_step`" if recipe.has_media else "Use `gpt_step.forward_step`"
        if recipe.objective != "causal":
            yield "Bridge's forward steps are for causal models. Use `objective: causal`."
        if recipe.has_media and not is_packed and recipe.settled_packing != "none":
            yield "Bridge keeps no documents apart under `layout: bshd`. Use `packing: none`, or `layout: thd`."
        if takes is None:
            yield f"It is not among the steps that are known to read these rows. {use_another}."
            return
        if recipe.has_media and not takes.pictures:
            yield f"It would not give the model these rows' media as they are. {use_another}."
        if is_packed and not takes.packed:
            yield (
                "It takes no boundaries from packed rows, so documents would attend to each other. "
                f"{use_another}, or {PADDED_ROWS}."
            )
        elif has_scheduler(config) and not takes.scheduled:
            yield "It does not read what Megatron's packing scheduler makes. Use `gpt_step.forward_step`."
        has_plan = getattr(model, "overlap_moe_expert_parallel_comm", False)
        if has_plan and not takes.plans_all_inputs and (is_packed or recipe.has_media):
            yield "Under `model.overlap_moe_expert_parallel_comm`, it drops boundaries and media. Turn that off."
