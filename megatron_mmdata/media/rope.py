"""Positions with several axes, as the model's own `get_rope_index` gives them."""

import importlib
import inspect
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .. import _native
from ..errors import RecipeError
from ..runtime import process
from .processor import Output, Processor, quiet

log = logging.getLogger("megatron_mmdata")

USUAL_TOKENS_PER_SECOND = 2
"""That of every released Qwen2.5-VL."""
OTHER_NAMES = {"second_per_grids": "video_second_per_grid"}


class Rope:
    def __init__(self, model: Any, processor: Processor) -> None:
        self._index, self._processor = model.get_rope_index, processor.inner
        self._names = set(inspect.signature(self._index).parameters)
        self._merge = 0

    def learn(self, probes: Sequence[Output], token_id: int, merge: int) -> None:
        """Whether `_native.grid_positions` gives the model's positions for pictures, as it is far faster."""
        if "mm_token_type_ids" not in self._names:  # then any of the ids may matter
            return
        ids = torch.cat([each.tensors["input_ids"][0] for each in probes])
        tensors = {"image_grid_thw": torch.cat([each.tensors["image_grid_thw"] for each in probes])}
        starts = (ids == token_id).int().diff(prepend=torch.zeros(1)).eq(1).nonzero()[:, 0].tolist()
        if len(starts) != len(probes):
            return
        self._merge = merge
        grids = [(start, *grid, 1.0) for start, grid in zip(starts, self.grids(tensors), strict=True)]
        ours, theirs = _native.grid_positions([len(ids)], grids), self.positions(ids, tensors, {"image": slice(None)})
        if theirs.is_floating_point() or ours.tolist() != theirs.tolist():
            self._merge = 0

    def grids(self, tensors: Mapping[str, Any]) -> list[tuple[int, int, int]]:
        """Those of the pictures' tokens, or none if the model must be asked."""
        patches = tensors["image_grid_thw"].tolist() if self._merge else []
        return [(time, height // self._merge, width // self._merge) for time, height, width in patches]

    def positions(self, ids: torch.Tensor, tensors: Mapping[str, Any], own: Mapping[str, slice]) -> torch.Tensor:
        """[axes, tokens], of one document. `tensors` has those for each of its tokens, and those of the whole
        micro-batch's media, of which `own` says for each kind which are the document's."""
        given = {"input_ids": ids[None], "attention_mask": torch.ones_like(ids)[None]}
        for name in self._names - given.keys():
            kind = "image" if "image" in name else "audio" if "audio" in name else "video"
            value = tensors.get(OTHER_NAMES.get(name, name))
            if name == "audio_seqlens" and "feature_attention_mask" in tensors:
                value = tensors["feature_attention_mask"].sum(-1)
            if name == "mm_token_type_ids" and value is None:
                value = torch.tensor(self._processor.create_mm_token_type_ids([ids.tolist()])[0])
            if value is not None and name.endswith("type_ids"):
                given[name] = value[None].long()
            elif value is not None and kind in own:
                given[name] = value[own[kind]]
        with torch.inference_mode():  # a dozen small operations for each picture
            return self._index(**{name: value for name, value in given.items() if name in self._names})[0][:, 0]


def rope_of(processor: Processor) -> Rope | None:
    """None if the model counts its tokens in the usual way."""
    import transformers

    if not processor.marks:
        return None
    with quiet():
        try:
            config = transformers.AutoConfig.from_pretrained(processor.folder, trust_remote_code=False)
            config = getattr(config, "thinker_config", config)
        except (OSError, ValueError):
            config = None
        package = type(config or processor.inner).__module__.rpartition(".")[0]
        try:
            module = importlib.import_module(f"{package}.modeling_{package.rpartition('.')[2]}")
        except ModuleNotFoundError:
            return None
        models = [
            each
            for name, each in vars(module).items()
            if hasattr(each, "get_rope_index") and "PreTrained" not in name and "Talker" not in name
        ]
        if not models:
            return None
        try:
            with torch.device("meta"):
                return Rope(models[0](config or _usual_config(models[0], processor)), processor)
        except Exception as error:
            raise RecipeError(
                f"{processor.name} is of a model with positions of its own, but {models[0].__name__} cannot be made "
                f"from its config.json ({type(error).__name__}: {error}). Put the model's config.json beside it."
            ) from error


def _usual_config(model: Any, processor: Processor) -> Any:
    config, inner = model.config_class(), processor.inner
    if process.rank() == 0:
        message = "%s has no config.json, so positions are those of a usual %s. Put the model's beside it."
        log.warning(message, processor.name, model.__name__)
    tokens = dict(processor.marks)
    for name in ("vision", "audio"):
        if start := getattr(inner, f"{name}_start_token", None) or getattr(inner, f"{name}_bos_token", None):
            tokens[f"{name}_start"] = start
    for name, token in tokens.items():
        setattr(config, f"{name}_token_id", inner.tokenizer.convert_tokens_to_ids(token))
    config.vision_config.spatial_merge_size = processor.parts["image"].merge_size
    config.vision_config.tokens_per_second = USUAL_TOKENS_PER_SECOND
    return config
