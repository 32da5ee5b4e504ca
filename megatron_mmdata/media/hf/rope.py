"""This module gives positions with several axes (M-RoPE), as the model's own `get_rope_index` computes them.

The model is built on the device `meta`, so it has no weights and costs little.
"""

import importlib
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ... import _native
from ...errors import DataError, RecipeError
from ..base import TIED, MediaItem, Tensors, TokenGrid, TokenLayout, grid_positions, item_ids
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
        _count_chunks_in_lists(model)
        self._get_rope_index = model.get_rope_index
        self._arguments = set(inspect.signature(self._get_rope_index).parameters)
        self.can_place_video = has_saved_config or not any("second" in name for name in self._arguments)
        """A model whose positions count seconds has their rate in its config, and nowhere among a processor's files."""
        self._processor = processor
        self._native_merge_sizes: dict[str, int] = {}
        """The merge size of each kind of media whose positions native code is known to give."""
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
        self._try_native_positions(modality, probes)

    def _try_native_positions(self, modality: AnyModality, probes: Sequence[Output]) -> None:
        """Uses the far faster native code for a kind of media, if that matches the model on the probes."""
        name = f"{modality.name}_grid_thw"
        merge_size = getattr(self._processor.parts[modality.name], "merge_size", None)
        # A model that takes no type ids looks at the ids, and any of them may matter. Nor may it count seconds.
        is_plain = "mm_token_type_ids" in self._arguments and modality.outline_names == {name}
        if not (is_plain and merge_size and self._axes == 3):
            return
        ids = torch.cat([probe.features["input_ids"][0] for probe in probes])
        grid_thw = torch.cat([probe.features[name] for probe in probes])
        grids = _token_grids(ids.numpy() == modality.token_id, 0, grid_thw, merge_size)
        theirs = self._ask_model(ids, {}, {name: grid_thw})
        ours = _native.grid_positions([len(ids)], grids)
        if grids and not theirs.is_floating_point() and ours.tolist() == theirs.tolist():
            self._native_merge_sizes[modality.name] = merge_size

    def positions(
        self, documents: Mapping[int, Sequence[MediaItem]], layout: TokenLayout, type_ids: Tensors
    ) -> torch.Tensor:
        """Returns a micro-batch's positions, of shape [axes, slots]. `documents` has the items of each that has any.

        They follow from the index alone, so every pipeline stage finds the same, whether or not an item decodes.
        """
        grids: list[TokenGrid] = []
        for_the_model = {}
        for document, items in documents.items():
            native_grids = self._native_grids(items, layout)
            grids += native_grids
            if not native_grids:
                for_the_model[document] = _passages(items, layout)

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

    def _native_grids(self, items: Sequence[MediaItem], layout: TokenLayout) -> list[TokenGrid]:
        """Returns the grids of one document's items, or none unless native code can place them all."""
        if not all(item.modality.name in self._native_merge_sizes for item in items):
            return []
        grids = []
        for item in items:
            modality = own_modality(item.modality)
            own_grids = _token_grids(
                item_ids(item, layout) == modality.token_id,
                layout.first_slot(item.document) + item.position,
                modality.outline(item)[f"{modality.name}_grid_thw"],
                self._native_merge_sizes[modality.name],
            )
            if not own_grids or item.measure.bucket == TIED:
                return []
            grids += own_grids
        return grids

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


def _count_chunks_in_lists(model: Any) -> None:
    """Gives Qwen2.5-Omni's loop over a video's tokens a list. On a tensor, it holds the GIL thirty times as long."""
    chunks_of = getattr(model, "get_chunked_index", None)
    if chunks_of:
        model.get_chunked_index = lambda times, length, start: chunks_of((times - start).tolist(), length, 0)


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


def _token_grids(
    is_placeholder: NDArray[np.bool_], first_slot: int, grid_thw: torch.Tensor, merge_size: int
) -> list[TokenGrid]:
    """Returns a grid of tokens for each run of placeholders, or none unless each run is one frame of `grid_thw`."""
    edges = np.flatnonzero(np.diff(is_placeholder, prepend=False, append=False)).tolist()
    starts, ends = edges[::2], edges[1::2]
    sizes = [
        (rows // merge_size, columns // merge_size) for count, rows, columns in grid_thw.tolist() for _ in range(count)
    ]
    if [end - start for start, end in zip(starts, ends, strict=True)] != [rows * columns for rows, columns in sizes]:
        return []
    return [TokenGrid(first_slot + start, 1, *size) for start, size in zip(starts, sizes, strict=True)]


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
