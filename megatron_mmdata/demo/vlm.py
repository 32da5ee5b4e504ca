"""A tiny MimoModel: Megatron's CLIP ViT, a projector and a GPT."""

import math
from typing import Any

import torch
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.mimo import MimoModel, MimoModelConfig
from megatron.core.models.mimo.submodules.vision import VisionModalitySubmodules
from megatron.core.models.vision.clip_vit_model import CLIPViTModel
from megatron.core.transformer.spec_utils import ModuleSpec

from ..errors import RecipeError
from ..plugin.stand_ins.engine import Norm
from . import models


class Encoder(torch.nn.Module):
    """The ViT for any size and number of tokens: it takes a square grid of patches, and gives as many as asked."""

    def __init__(self, hidden_size: int, tokens: int) -> None:
        super().__init__()
        config = models.tiny_config(
            num_layers=1, hidden_size=hidden_size, pipeline_model_parallel_size=1, context_parallel_size=1
        )
        self._tokens, self._side = tokens, 8 * (math.isqrt(tokens - 1) + 1)
        spec = models.block_spec(config, "no_mask")
        spec.layer_norm = None
        shape = {"patch_dim": 8, "img_h": self._side, "img_w": self._side, "add_class_token": False}
        self.vit = CLIPViTModel(config, spec, Norm, Norm, **shape)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.vit(torch.nn.functional.adaptive_avg_pool2d(x, self._side))[:, : self._tokens]


def vision_language_model(config: Any, vocab_size: int, seq_length: int, images: Any) -> MimoModel:
    tokens = (
        {bucket.tokens for bucket in images.geometry.buckets}
        if images.name == "image" and not images.processing
        else set()
    )
    if len(tokens) != 1:
        raise RecipeError(
            "The demo's model takes pictures with a fixed number of tokens. Use `image.size` and `tokens`."
        )
    width = config.hidden_size
    parts = {
        "encoders": {"clip_encoder": ModuleSpec(Encoder, {"hidden_size": width, "tokens": tokens.pop()})},
        "input_projections": [ModuleSpec(torch.nn.Linear, {"in_features": width, "out_features": width})],
    }
    model = MimoModel(
        MimoModelConfig(
            language_model_spec=ModuleSpec(GPTModel, models.language_model_arguments(config, vocab_size, seq_length)),
            modality_submodules_spec={"images": ModuleSpec(VisionModalitySubmodules, submodules=parts)},
            special_token_ids={"images": images.token_id},
        )
    )
    model.model_type = ModelType.encoder_or_decoder  # the schedules ask
    return model
