"""Fits a processor's tensors to one of Bridge's models, and refuses what that model would drop or get wrong."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module

from ...batch.batch import Batch
from ...batch.fields import FIELDS, ITEM, PROCESSOR_PREFIX
from ...errors import RecipeError
from ...models.inputs import Arguments
from .steps import KIND_WORDS, PADDED_ROWS, ForwardStep

Tensors = dict[str, torch.Tensor]

KIND_OF_TENSOR = {
    "pixel_values": "image",
    "pixel_values_videos": "video",
    **dict.fromkeys(("input_features", "input_features_mask", "feature_attention_mask"), "audio"),
    **dict.fromkeys(("audio_features", "input_values", "sound_clips"), "audio"),
}
"""A model that does not get one of these tensors trains on placeholders, or on the padding of a sound."""
NOT_MODEL_INPUTS = ("image_grid_hw", "video_timestamp")
"""None of Bridge's models takes these fields."""
POSITIONS = "mrope_position_ids"
RADIO_PATCH_SIZE = 16
PARAKEET_FRAMES_PER_TOKEN = 8


def unwrapped(chunk: Module) -> Any:
    """Returns the model within the wrappers for data parallelism and mixed precision."""
    model: Any = chunk
    while hasattr(model, "module"):
        model = model.module
    return model


@dataclass(frozen=True)
class Model:
    """A Model describes what Bridge has built. It holds no weights, since the DataLoader's workers get a copy."""

    name: str
    arguments: frozenset[str]
    """The arguments that its `forward` names."""
    takes_any_argument: bool
    has_thinker: bool
    """Whether it is one of Qwen's Omni and ASR models, whose `thinker` does the work."""

    @classmethod
    def of(cls, chunk: Module) -> "Model":
        model = unwrapped(chunk)
        parameters = inspect.signature(getattr(model, "thinker", model).forward).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        return cls(type(model).__name__, frozenset(parameters), takes_any, hasattr(model, "thinker"))

    @property
    def is_nemotron_omni(self) -> bool:
        return {"imgs_sizes", "sound_clips", "pixel_values"} <= self.arguments

    def check_rows(self, step: ForwardStep, *, packed: bool, cp_size: int) -> None:
        """Refuses a layout that the model cannot take from this step."""
        if not self.has_thinker or step.is_own:
            return
        if packed:
            raise RecipeError(f"Bridge's {self.name} takes no boundaries of packed documents. Use {PADDED_ROWS}.")
        if cp_size > 1 and step.takes and not step.takes.slices_labels:
            raise RecipeError(
                f"Neither `{step.name}` nor {self.name} cuts the labels for context parallelism. "
                "Use `qwen3_omni_step.forward_step`, or set `model.context_parallel_size=1`."
            )

    def media_of(self, batch: Batch, step: ForwardStep) -> Tensors:
        """Returns a batch's media under the model's names. A kind of media that the batch lacks is left out."""
        tensors = {}
        for name, value in batch.media.items():
            is_of_processor = FIELDS.get(name, ITEM) is ITEM or name == "mm_token_type_ids"
            if is_of_processor and len(value):
                tensors[name.removeprefix(PROCESSOR_PREFIX)] = value
        step.check_kinds({KIND_OF_TENSOR[name] for name in tensors.keys() & KIND_OF_TENSOR})

        if self.is_nemotron_omni:
            tensors = _for_nemotron_omni(tensors)
        if "input_features_mask" in tensors and "feature_attention_mask" in self.arguments:
            tensors["feature_attention_mask"] = tensors.pop("input_features_mask")
        if not step.is_own:
            self._check_media(tensors, step)
        if self.name == "Qwen25OmniModel" and {"pixel_values", "pixel_values_videos"} <= tensors.keys():
            raise RecipeError(
                f"The rows have both pictures and video, but Bridge's {self.name} fills their placeholders with all "
                "the pictures first, whatever their order. Train on one of the two kinds at a time."
            )
        if self.has_thinker and POSITIONS in batch.media:
            tensors[POSITIONS] = batch.media[POSITIONS]
        return {name: value for name, value in tensors.items() if name not in NOT_MODEL_INPUTS}

    def _check_media(self, tensors: Tensors, step: ForwardStep) -> None:
        for_nemotron_only = bool(step.takes and step.takes.is_for_nemotron_omni)
        for name in sorted(tensors.keys() & KIND_OF_TENSOR):
            media = KIND_WORDS[KIND_OF_TENSOR[name]]
            if for_nemotron_only and not self.is_nemotron_omni:
                raise RecipeError(
                    f"`{step.name}` gives these rows' {media} only to NemotronOmniModel, and this is {self.name}. "
                    "Use `vlm_step.forward_step`, or NemotronOmniModelProvider."
                )
            # A model that takes any argument ignores those that it does not name, unless it names no media at all.
            is_wrapper = self.takes_any_argument and not self.arguments & KIND_OF_TENSOR.keys()
            if name not in self.arguments and not is_wrapper:
                raise RecipeError(
                    f"The rows have {media}, but Bridge's {self.name} takes no `{name}`. "
                    "Check that the recipe names this model's `processor`, or leave those records out."
                )


def _for_nemotron_omni(tensors: Tensors) -> Tensors:
    """Returns the tensors of Transformers' processor for Nemotron-Omni as Bridge's own collator would give them."""
    tensors = dict(tensors)
    if "pixel_values" in tensors:
        if tensors["pixel_values"].ndim != 2 or "image_grid_hw" not in tensors:
            raise RecipeError(
                "Nemotron-Omni takes the patches of its pictures with their grids, and these rows have other tensors. "
                "Name its `processor` in the recipe, in the form that is built into Transformers."
            )
        grids = tensors["image_grid_hw"]
        tensors["pixel_values"] = tensors["pixel_values"][None]
        tensors["imgs_sizes"] = grids * RADIO_PATCH_SIZE
        tensors["num_frames"] = grids.new_ones(len(grids))
    if "input_features_mask" in tensors:
        frames = tensors.pop("input_features_mask").sum(-1)
        tensors["sound_clips"] = tensors.pop("input_features")
        # The processor counts placeholders for one frame more than the mask has, and that frame may begin a token.
        tensors["sound_length"] = frames + (frames % PARAKEET_FRAMES_PER_TOKEN == 0)
    return tensors


def give_thinkers_our_positions(chunks: Sequence[Module]) -> None:
    """Has Qwen's Omni models use the positions that Transformers gives, which travel with the media.

    Bridge's thinker cannot place a video that has sound, and would take `vlm_step`'s plain positions as given.
    """
    for model in map(unwrapped, chunks):
        if hasattr(model, "thinker"):
            model.register_forward_pre_hook(_use_our_positions, with_kwargs=True)


def _use_our_positions(model: Module, positional: tuple[object, ...], named: Arguments) -> object:
    if POSITIONS not in named:
        return None
    named = dict(named)
    positions = named.pop(POSITIONS)
    input_ids = positional[0] if positional else named["input_ids"]
    assert isinstance(input_ids, torch.Tensor)
    added_by_step = input_ids.shape[1] - positions.shape[-1]
    named["position_ids"] = torch.nn.functional.pad(positions, (0, added_by_step))
    return positional, named
