"""This module gives positions with several axes (M-RoPE), as the model's own `get_rope_index` computes them.

The model is built on the device `meta`, so it has no weights and costs little.
"""

import importlib
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ... import _native
from ...errors import DataError, RecipeError
from ..base import MediaItem, Tensors, TokenGrid, TokenLayout, first_placeholder_slot, grid_positions, item_ids
from .joining import joined
from .modalities import AnyModality, outlines_of, own_modality
from .processor import Features, Output, Processor, Unsupported, quiet

TENSOR_OF_ARGUMENT = {"second_per_grids": "video_second_per_grid", "audio_seqlens": "feature_attention_mask"}
"""These arguments of `get_rope_index` come from a tensor of another name among the processor's."""
HEARS = "use_audio_in_video"


class _Passage(NamedTuple):
    """A _Passage is a stretch of a document for which the model is asked once."""

    end: int
    """The index of the token after its last."""
    inputs: list[Features]
    """What the model reads of the passage's items."""
    is_heard: bool = False
    """Whether its videos have their sound in them."""


class Rope:
    """A Rope computes the positions of a micro-batch, by calling the model's `get_rope_index` for each document."""

    def __init__(self, model: Any, processor: Processor, has_saved_config: bool) -> None:
        self._get_rope_index = model.get_rope_index
        self._arguments = set(inspect.signature(self._get_rope_index).parameters)
        self.can_place_video = has_saved_config or not any("second" in name for name in self._arguments)
        """A model whose positions count seconds has their rate in its config, and nowhere among a processor's files."""
        self._processor = processor
        self._native_merge_size: int | None = None
        """The merge size of pictures, once native code is known to give their positions."""
        self._axes = 3

    def learn(self, modality: AnyModality, probes: Sequence[Output]) -> None:
        """Tells a modality which of its tensors the model reads. Raises Unsupported if that cannot place the probes."""
        read = {TENSOR_OF_ARGUMENT.get(name, name) for name in self._arguments}
        names = read & probes[0].media_features().keys()
        modality.put_in_outline(names)
        for probe in probes:
            ids = probe.features["input_ids"][0]
            type_ids = {name: value[0] for name, value in probe.features.items() if name.endswith("type_ids")}
            try:
                positions = self._ask_model(ids, type_ids, {name: probe.features[name] for name in names})
            except Exception as error:
                raise Unsupported(
                    f"its model cannot find the positions of the processor's tokens ({type(error).__name__}: {error}). "
                    "Put the model's own config.json and chat template beside it"
                ) from error
            self._axes = len(positions)

    def try_native_positions(self, probes: Sequence[Output], token_id: int, merge_size: int) -> None:
        """Uses the far faster native code for documents with only pictures, if it matches the model on the probes."""
        if "mm_token_type_ids" not in self._arguments:  # The model then looks at the ids, and any of them may matter.
            return
        if self._axes != 3 or "image_grid_thw" not in self._arguments:
            return
        ids = torch.cat([probe.features["input_ids"][0] for probe in probes])
        grid_thw = torch.cat([probe.features["image_grid_thw"] for probe in probes])
        is_placeholder = (ids == token_id).int()
        starts_run = is_placeholder.diff(prepend=torch.zeros(1)) == 1
        starts = starts_run.nonzero()[:, 0].tolist()
        if len(starts) != len(probes):
            return
        ours = _native.grid_positions([len(ids)], _token_grids(starts, grid_thw.tolist(), merge_size))
        theirs = self._ask_model(ids, {}, {"image_grid_thw": grid_thw})
        if not theirs.is_floating_point() and ours.tolist() == theirs.tolist():
            self._native_merge_size = merge_size

    def positions(
        self, documents: Mapping[int, Sequence[MediaItem]], layout: TokenLayout, type_ids: Tensors
    ) -> torch.Tensor:
        """Returns a micro-batch's positions, of shape [axes, slots]. `documents` has the items of each that has any.

        They follow from the index alone, so every pipeline stage finds the same, whether or not an item decodes.
        """
        grids: list[TokenGrid] = []
        for_the_model = {}
        for document, items in documents.items():
            passages = _passages(items, layout)
            if self._native_merge_size and all(item.modality.name == "image" for item in items):
                starts = [first_placeholder_slot(item, layout) for item in items]
                grid_thw = [row for each in passages[0].inputs for row in each["image_grid_thw"].tolist()]
                grids += _token_grids(starts, grid_thw, self._native_merge_size)
            else:
                for_the_model[document] = passages

        # Native code counts through the other documents as text, and the model's positions then replace those.
        positions = grid_positions(layout, grids)
        if self._axes != len(positions):
            positions = positions[:1].repeat(self._axes, 1)
        for document, passages in for_the_model.items():
            ids = torch.from_numpy(layout.ids(document).astype(np.int64))
            slots = slice(layout.first_slot(document), layout.first_slot(document) + len(ids))
            own_type_ids = {name: values[slots] for name, values in type_ids.items()}
            try:
                of_document = self._positions_of_document(ids, own_type_ids, passages)
            except (StopIteration, IndexError, ValueError, RuntimeError) as error:  # The first would end the epoch.
                raise DataError(
                    f"The model of {self._processor.name} cannot find the positions of "
                    f"{documents[document][0].describe()} ({type(error).__name__}: {error}). Exclude that document."
                ) from error
            if of_document.is_floating_point():
                positions = positions.to(of_document.dtype)
            positions[:, slots] = of_document
        return positions

    def _positions_of_document(
        self, ids: torch.Tensor, type_ids: Tensors, passages: Sequence[_Passage]
    ) -> torch.Tensor:
        parts: list[torch.Tensor] = []
        start = 0
        for passage in passages:
            own_type_ids = {name: values[start : passage.end] for name, values in type_ids.items()}
            media = joined(passage.inputs, {})
            positions = self._ask_model(ids[start : passage.end], own_type_ids, media, passage.is_heard)
            parts.append(positions + (parts[-1][:, -1].max() + 1) if parts else positions)
            start = passage.end
        return torch.cat(parts, 1)

    def _ask_model(self, ids: torch.Tensor, type_ids: Tensors, media: Tensors, is_heard: bool = False) -> torch.Tensor:
        """Returns the model's positions for one sequence with these tensors, of shape [axes, tokens]."""
        given: dict[str, object] = {
            "input_ids": ids[None],
            "attention_mask": torch.ones_like(ids)[None],
            HEARS: is_heard,
        }
        given.update({name: values[None].long() for name, values in type_ids.items()})
        if "mm_token_type_ids" in self._arguments and "mm_token_type_ids" not in given:
            given["mm_token_type_ids"] = torch.tensor(self._processor.inner.create_mm_token_type_ids([ids.tolist()]))
        for name in self._arguments:
            value = media.get(TENSOR_OF_ARGUMENT.get(name, name))
            if value is not None:
                given[name] = value.sum(-1) if name == "audio_seqlens" else value
            elif name in self._processor.call_options.get("images_kwargs", {}):  # MiniCPM-V's `downsample_mode` is one.
                given[name] = self._processor.call_options["images_kwargs"][name]
        with torch.inference_mode():  # It runs a dozen small operations for each picture.
            positions: torch.Tensor = self._get_rope_index(
                **{name: given[name] for name in given.keys() & self._arguments}
            )[0]
            return positions[:, 0]


def _passages(items: Sequence[MediaItem], layout: TokenLayout) -> list[_Passage]:
    """Returns the passages of the document that has these items.

    A document is one passage, unless it has both silent and heard videos. A model takes only one sort in a call.
    """
    passages = []
    inputs: list[Features] = []
    is_heard = None
    end = 0
    for item, outline in zip(items, outlines_of(items), strict=True):
        modality = own_modality(item.modality)
        ids = item_ids(item, layout)
        if modality.name == "video":
            if is_heard not in (None, modality.has_sound(ids)):
                passages.append(_Passage(end, inputs, bool(is_heard)))
                inputs = []
            is_heard = modality.has_sound(ids)
        inputs.append({**outline, **modality.sound_lengths(ids)})
        end = item.position + item.measure.tokens
    return [*passages, _Passage(len(layout.ids(items[0].document)), inputs, bool(is_heard))]


def _token_grids(starts: Sequence[int], grid_thw: Sequence[Sequence[int]], merge_size: int) -> list[TokenGrid]:
    """Turns a processor's grids of patches into grids of tokens that start at the given slots."""
    return [
        TokenGrid(start, frames, height // merge_size, width // merge_size)
        for start, (frames, height, width) in zip(starts, grid_thw, strict=True)
    ]


def find_rope(processor: Processor) -> Rope | None:
    """Returns the Rope of a processor's model, or None if the model simply counts its tokens."""
    if not processor.marks:
        return None
    with quiet():
        config = _saved_config(processor)
        model_type = _model_with_rope_index(config or processor.inner)
        if model_type is None:
            return None
        try:
            with torch.device("meta"):
                return Rope(model_type(config or _default_config(model_type, processor)), processor, config is not None)
        except Exception as error:
            raise RecipeError(
                f"{processor.name} is of a model with positions of its own, but {model_type.__name__} cannot be made "
                f"from its config.json ({type(error).__name__}: {error}). Put the model's config.json beside it."
            ) from error


def _saved_config(processor: Processor) -> object | None:
    """Returns the config that lies beside a processor, if any. For an omni model, it is that of the thinker."""
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(processor.folder, trust_remote_code=False)
    except (OSError, ValueError):
        return None
    return getattr(config, "thinker_config", config)


def _model_with_rope_index(relative: object) -> type | None:
    """Returns the model class with a `get_rope_index` in the Transformers package of a config or a processor."""
    package = type(relative).__module__.rpartition(".")[0]
    family = package.rpartition(".")[2]
    try:
        module = importlib.import_module(f"{package}.modeling_{family}")
    except ModuleNotFoundError:
        return None
    model_type: type
    for name, model_type in vars(module).items():
        if hasattr(model_type, "get_rope_index") and "PreTrained" not in name and "Talker" not in name:
            return model_type
    return None


def _default_config(model_type: Any, processor: Processor) -> object:
    """Returns a model's default config, with the token ids and the merge size of the processor.

    The positions of pictures depend on nothing else.
    """
    config = model_type.config_class()
    inner = processor.inner
    tokens = dict(processor.marks)
    for name in ("vision", "audio"):
        start = getattr(inner, f"{name}_start_token", None) or getattr(inner, f"{name}_bos_token", None)
        if start:
            tokens[f"{name}_start"] = start
    for name, token in tokens.items():
        setattr(config, f"{name}_token_id", inner.tokenizer.convert_tokens_to_ids(token))
    if hasattr(processor.parts["image"], "merge_size"):
        config.vision_config.spatial_merge_size = processor.parts["image"].merge_size
    return config
