"""Lists the forward steps of Bridge that can take our rows, and refuses rows that a step would train on wrongly.

A step of the user's own is in no list. `watch.py` checks what it, and every listed step, really gives the model.
"""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

from ...errors import RecipeError
from ...recipe.recipe import Recipe
from ...stream.stream import Stream
from .flags import Config, has_scheduler, transformer_of

BRIDGE = "megatron.bridge."
PADDED_ROWS = "`layout: bshd` with `packing: none`"
KIND_WORDS = {"image": "pictures", "video": "video", "audio": "sound"}
ALL_KINDS = tuple(KIND_WORDS)
VLM_STEP = "training.vlm_step.forward_step"


@dataclass(frozen=True, kw_only=True)
class Step:
    """Says what a forward step passes on to the model, besides padded rows of text."""

    packed: bool = False
    """Whether it passes on the documents' boundaries. The tests compare packed and padded losses for each such step."""
    packs_for_itself: bool = False
    """Whether it takes a padded row for each document, and packs those under `dataset.enable_in_batch_packing`."""
    packed_by: str | None = None
    """The step that gives the same model and loss packed rows, and so runs in this one's place for those."""
    scheduled: bool = False
    """Whether it reads the micro-batches of Megatron's packing scheduler."""
    media: tuple[str, ...] = ()
    """The kinds of media that it passes on."""
    is_for_nemotron_omni: bool = False
    """Whether it passes them on under the names that only that model has."""
    weights: bool = True
    """Whether it keeps a loss mask with values other than 0 and 1."""
    plans_all_inputs: bool = False
    """Whether boundaries and pictures also reach the plan that it builds for `overlap_moe_expert_parallel_comm`."""
    slices_for_cp: bool = False
    """Whether it cuts the rows for context parallelism itself. Otherwise the model must do at least a part of that."""
    slices_labels: bool = False
    """Whether it cuts the labels for context parallelism, and leaves the inputs to the model."""
    takes_cp: bool = True
    """Whether context parallelism works with any of the models that it is for."""


_GPT = Step(packed=True, scheduled=True, plans_all_inputs=True, slices_for_cp=True)
_QWEN3_VL = Step(media=("image", "video"), slices_labels=True)
STEPS = {
    "training.gpt_step.forward_step": _GPT,
    "training.gpt_step.forward_step_modelopt": _GPT,
    VLM_STEP: Step(packed=True, media=ALL_KINDS),
    "training.nemotron_omni_step.forward_step": Step(packed=True, media=("image", "audio"), is_for_nemotron_omni=True),
    "training.audio_lm_step.forward_step": Step(packed=True, packs_for_itself=True, media=("audio",), takes_cp=False),
    "models.deepseek.deepseek_v4_step.forward_step": Step(packed=True, plans_all_inputs=True, slices_for_cp=True),
    "models.ernie.ernie55_step.forward_step": Step(weights=False, slices_for_cp=True),
    "models.qwen_vl.qwen3_vl_step.forward_step": replace(_QWEN3_VL, packed_by=VLM_STEP),
    "models.qwen_vl.qwen3_vl_step.forward_step_modelopt": _QWEN3_VL,
    "models.qwen_omni.qwen3_omni_step.forward_step": Step(media=ALL_KINDS, slices_labels=True),
    "diffusion.models.common.dgpt_step.DGPTStep": Step(weights=False, slices_for_cp=True),
}
"""The steps by their full names within `megatron.bridge`. Its other steps read keys that our rows do not have."""

OWN_STEP = Step(packed=True, scheduled=True, media=ALL_KINDS, plans_all_inputs=True)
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
        self._is_bare = step is given

    @property
    def is_own(self) -> bool:
        return not self.name.startswith(BRIDGE)

    @property
    def packs_for_itself(self) -> bool:
        return bool(self.takes and self.takes.packs_for_itself)

    def twin_for_packed_rows(self) -> Callable[..., Any] | None:
        """Returns the step that runs in this one's place. A step that the user has wrapped is never replaced."""
        if self.takes and self.takes.packed_by and self._is_bare:
            return pkgutil.resolve_name(BRIDGE + self.takes.packed_by)
        return None

    def check_recipe(self, recipe: Recipe, config: Config) -> None:
        """Raises one error that names every reason why this step cannot train on the recipe."""
        if faults := list(self._faults(recipe, config)):
            raise RecipeError(f"`{self.name}` cannot train on this recipe:\n  " + "\n  ".join(faults))

    def check_kinds(self, kinds: Collection[str]) -> None:
        """Refuses the kinds of media that this step would keep from the model."""
        for kind in sorted(kinds):
            if self.takes and kind not in self.takes.media:
                remedy = "Leave" if self.takes.is_for_nemotron_omni else "Use `vlm_step.forward_step`, or leave"
                raise RecipeError(
                    f"The data has {KIND_WORDS.get(kind, kind)}, which `{self.name}` does not take from these rows. "
                    f"{remedy} those records out."
                )

    def check_stream(self, stream: Stream) -> None:
        """Refuses what only the indexed data shows."""
        recipe = stream.recipe
        has_exclusions = recipe.exclude or any(phase.exclude for phase in recipe.phases)
        # The index also has the records that are left out. Each micro-batch is checked in any case.
        if not has_exclusions and not any(source.where for source in recipe.sources):
            self.check_kinds(kinds_in(stream))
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
        if recipe.has_media and not takes.media:
            yield f"It would not give the model these rows' media as they are. {use_another}."
        if is_packed and not takes.packed:
            # Bridge's Omni models take no packed rows from any step.
            remedy = (
                f"Use {PADDED_ROWS}"
                if "audio" in takes.media and recipe.has_media
                else f"{use_another}, or {PADDED_ROWS}"
            )
            yield f"It takes no boundaries from packed rows, so documents would attend to each other. {remedy}."
        elif has_scheduler(config) and not takes.scheduled:
            yield "It does not read what Megatron's packing scheduler makes. Use `gpt_step.forward_step`."
        if model.context_parallel_size > 1 and not takes.takes_cp:
            yield "Neither it nor its models cut the rows for context parallelism. Set `model.context_parallel_size=1`."
        has_plan = getattr(model, "overlap_moe_expert_parallel_comm", False)
        if has_plan and not takes.plans_all_inputs and (is_packed or recipe.has_media):
            yield "Under `model.overlap_moe_expert_parallel_comm`, it drops boundaries and media. Turn that off."


def kinds_in(stream: Stream) -> set[str]:
    """Returns the kinds of media in a few indexed units of each source. A processor may offer more."""
    kinds: set[str] = set()
    for shards in stream.shards.values():
        for shard in shards.examples():
            if shard.summary.media:
                kinds.update(stream.modalities[number].name for number in set(shard.arrays()["media"]["kind"].tolist()))
    return kinds
