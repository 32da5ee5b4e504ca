"""This module gives positions with several axes (M-RoPE), as the model's own `get_rope_index` computes them.

The model is built on the device `meta`, so it has no weights and costs little.
"""

import collections
import importlib
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ... import _native
from ...errors import RecipeError
from ..base import MediaItem, Tensors, TokenGrid, TokenLayout, first_placeholder_slot, grid_positions
from .processor import Output, Processor, quiet

TENSOR_OF_ARGUMENT = {"second_per_grids": "video_second_per_grid"}
"""These arguments of `get_rope_index` have another name among the processor's tensors."""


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

    def try_native_positions(self, probes: Sequence[Output], token_id: int, merge_size: int) -> None:
        """Uses the far faster native code for documents with only pictures, if it matches the model on the probes."""
        if "mm_token_type_ids" not in self._arguments:  # The model then looks at the ids, and any of them may matter.
            return
        ids = torch.cat([probe.features["input_ids"][0] for probe in probes])
        grid_thw = torch.cat([probe.features["image_grid_thw"] for probe in probes])
        is_placeholder = (ids == token_id).int()
        starts_run = is_placeholder.diff(prepend=torch.zeros(1)) == 1
        starts = starts_run.nonzero()[:, 0].tolist()
        if len(starts) != len(probes):
            return
        ours = _native.grid_positions([len(ids)], _token_grids(starts, grid_thw, merge_size))
        theirs = self._ask_model(ids, {"image_grid_thw": grid_thw}, {"image": slice(None)})
        if not theirs.is_floating_point() and ours.tolist() == theirs.tolist():
            self._native_merge_size = merge_size

    def positions(
        self, documents: Mapping[int, Sequence[MediaItem]], layout: TokenLayout, loaded: Tensors, type_ids: Tensors
    ) -> torch.Tensor:
        """Returns a micro-batch's positions, of shape [axes, slots]. `documents` has the items of each that has any."""
        grids: list[TokenGrid] = []
        for_the_model = {}
        for document, rows in _rows_of_media(documents).items():
            if self._native_merge_size and rows.keys() == {"image"}:
                starts = [first_placeholder_slot(item, layout) for item in documents[document]]
                grids += _token_grids(starts, loaded["image_grid_thw"][rows["image"]], self._native_merge_size)
            else:
                for_the_model[document] = rows

        # Native code counts through the other documents as text, and the model's positions then replace those.
        positions = grid_positions(layout, grids)
        for document, rows in for_the_model.items():
            ids = torch.from_numpy(layout.ids(document).astype(np.int64))
            first_slot = layout.first_slot(document)
            slots = slice(first_slot, first_slot + len(ids))
            own_type_ids = {name: values[slots] for name, values in type_ids.items()}
            of_document = self._ask_model(ids, {**loaded, **own_type_ids}, rows)
            if of_document.is_floating_point():
                positions = positions.to(of_document.dtype)
            positions[:, slots] = of_document
        return positions

    def _ask_model(self, ids: torch.Tensor, tensors: Tensors, rows: Mapping[str, slice]) -> torch.Tensor:
        """Returns the model's positions for one document, of shape [axes, tokens].

        `tensors` has the document's type ids and the media tensors of the whole micro-batch. `rows` says for each kind
        of media which rows of those are the document's.
        """
        of_text = {"input_ids": ids[None], "attention_mask": torch.ones_like(ids)[None]}
        arguments = {}
        for name in self._arguments:
            if name in of_text:
                arguments[name] = of_text[name]
                continue
            value = self._tensor_for(name, ids, tensors)
            if value is None:
                continue
            if name.endswith("type_ids"):
                arguments[name] = value[None].long()
            elif _kind_of_argument(name) in rows:
                arguments[name] = value[rows[_kind_of_argument(name)]]
        with torch.inference_mode():  # It runs a dozen small operations for each picture.
            positions: torch.Tensor = self._get_rope_index(**arguments)[0]
            return positions[:, 0]

    def _tensor_for(self, argument: str, ids: torch.Tensor, tensors: Tensors) -> torch.Tensor | None:
        """Returns the tensor that an argument of `get_rope_index` is taken from, or None if there is none."""
        if argument == "audio_seqlens" and "feature_attention_mask" in tensors:
            return tensors["feature_attention_mask"].sum(-1)
        if argument == "mm_token_type_ids" and argument not in tensors:
            return torch.tensor(self._processor.inner.create_mm_token_type_ids([ids.tolist()])[0])
        return tensors.get(TENSOR_OF_ARGUMENT.get(argument, argument))


def _kind_of_argument(name: str) -> str:
    """Returns the kind of media that an argument of `get_rope_index` describes. Those for time name no kind."""
    for kind in ("image", "audio"):
        if kind in name:
            return kind
    return "video"


def _rows_of_media(documents: Mapping[int, Sequence[MediaItem]]) -> dict[int, dict[str, slice]]:
    """Returns, for each document and each kind of media that it has, its rows in the tensors of that kind."""
    seen = collections.Counter[str]()
    rows = {}
    for document, items in documents.items():
        counts = collections.Counter(item.modality.name for item in items)
        rows[document] = {kind: slice(seen[kind], seen[kind] + count) for kind, count in counts.items()}
        seen.update(counts)
    return rows


def _token_grids(starts: Sequence[int], grid_thw: torch.Tensor, merge_size: int) -> list[TokenGrid]:
    """Turns a processor's grids of patches into grids of tokens that start at the given slots."""
    return [
        TokenGrid(start, frames, height // merge_size, width // merge_size)
        for start, (frames, height, width) in zip(starts, grid_thw.tolist(), strict=True)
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
    config.vision_config.spatial_merge_size = processor.parts["image"].merge_size
    return config
