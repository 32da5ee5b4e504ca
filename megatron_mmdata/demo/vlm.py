"""Builds a tiny MimoModel from Megatron's CLIP ViT, a projector and a GPT."""

import math

import torch
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.mimo import MimoModel, MimoModelConfig
from megatron.core.models.mimo.submodules.vision import VisionModalitySubmodules
from megatron.core.models.vision.clip_vit_model import CLIPViTModel
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_config import TransformerConfig

from ..errors import RecipeError
from ..media.base import Modality
from ..plugin.stand_ins.engine import Norm
from . import models

PATCH_SIZE = 8


class VisionEncoder(torch.nn.Module):
    """A ViT for pictures of any size. It shrinks them to a square grid of patches, and returns the first `tokens`."""

    def __init__(self, hidden_size: int, tokens: int) -> None:
        super().__init__()
        self._tokens = tokens
        self._side = PATCH_SIZE * math.ceil(math.sqrt(tokens))
        config = models.tiny_config(
            num_layers=1, hidden_size=hidden_size, pipeline_model_parallel_size=1, context_parallel_size=1
        )
        spec = models.block_spec(config, "no_mask")
        spec.layer_norm = None
        self.vit = CLIPViTModel(
            config, spec, Norm, Norm, patch_dim=PATCH_SIZE, img_h=self._side, img_w=self._side, add_class_token=False
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        square = torch.nn.functional.adaptive_avg_pool2d(x, self._side)
        return self.vit(square)[:, : self._tokens]


def vision_language_model(config: TransformerConfig, vocab_size: int, seq_length: int, images: Modality) -> MimoModel:
    """Returns a model for pictures that all take the same number of placeholders."""
    token_counts = {bucket.tokens for bucket in images.buckets}
    if images.name != "image" or len(token_counts) != 1:
        raise RecipeError(
            "The demo's model takes pictures with a fixed number of tokens. Use `image.size` and `tokens`."
        )
    [tokens] = token_counts
    width = config.hidden_size
    vision = {
        "encoders": {"clip_encoder": ModuleSpec(VisionEncoder, {"hidden_size": width, "tokens": tokens})},
        "input_projections": [ModuleSpec(torch.nn.Linear, {"in_features": width, "out_features": width})],
    }
    model = MimoModel(
        MimoModelConfig(
            language_model_spec=ModuleSpec(GPTModel, models.language_model_arguments(config, vocab_size, seq_length)),
            modality_submodules_spec={"images": ModuleSpec(VisionModalitySubmodules, submodules=vision)},
            special_token_ids={"images": images.token_id},
        )
    )
    model.model_type = ModelType.encoder_or_decoder  # Megatron's schedules read this
    return model
