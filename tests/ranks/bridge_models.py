"""Makes Bridge's providers of tiny multimodal models, each from the folder of a processor.

Bridge names Transformer Engine's layers in these models, so Megatron's local layers are put in their place.
"""

import dataclasses

import torch
import transformers as hf
from megatron.bridge.models.gemma_vl.gemma4_vl_provider import Gemma4DenseVLProvider
from megatron.bridge.models.nemotron_omni import nemotron_omni_provider as nemotron
from megatron.bridge.models.qwen_audio.qwen2_audio_provider import Qwen2AudioModelProvider
from megatron.bridge.models.qwen_omni import qwen3_omni_provider
from megatron.bridge.models.qwen_vl import qwen3_vl_provider
from megatron.bridge.models.qwen_vl.modelling_qwen3_vl import model as qwen3_vl_model
from megatron.bridge.models.qwen_vl.qwen25_vl_provider import Qwen25VLModelProvider
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.vision.vit_layer_specs import get_vit_layer_with_local_spec
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

from megatron_mmdata.plugin.stand_ins.cuda import returns
from megatron_mmdata.plugin.stand_ins.engine import Norm

torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = returns(None)
qwen3_vl_provider.get_gpt_layer_with_transformer_engine_spec = lambda **_: get_gpt_layer_local_spec(qk_layernorm=True)
vars(qwen3_vl_model).update(
    get_vit_layer_with_transformer_engine_spec=get_vit_layer_with_local_spec,
    TENorm=Norm,
    TEColumnParallelLinear=ColumnParallelLinear,
    TERowParallelLinear=RowParallelLinear,
)
nemotron.get_vit_layer_with_transformer_engine_spec = get_vit_layer_with_local_spec
nemotron._get_transformer_engine_projection_submodules = lambda: MLPSubmodules(ColumnParallelLinear, RowParallelLinear)

VISION_IDS = ("image_token_id", "video_token_id", "vision_start_token_id")
MROPE = {"mrope_section": [2, 1, 1]}
# Megatron draws other weights for a gated MLP at each tp.
UNGATED = {"gated_linear_unit": False, "bias_activation_fusion": False}


def picked(config, names):
    return {name: getattr(config, name) for name in names}


def qwen2_5_vl(folder, tiny):
    theirs = hf.AutoConfig.from_pretrained(folder)
    return Qwen25VLModelProvider(**tiny, **picked(theirs, VISION_IDS), **MROPE, vision_config=theirs.vision_config)


def qwen3_vl(folder, tiny):
    theirs = hf.AutoConfig.from_pretrained(folder)
    settings = tiny | picked(theirs, VISION_IDS) | MROPE | UNGATED
    return qwen3_vl_provider.Qwen3VLModelProvider(**settings, vision_config=theirs.vision_config)


def qwen3_omni(folder, tiny):
    thinker = hf.AutoConfig.from_pretrained(folder).thinker_config
    names = (*VISION_IDS, "audio_token_id", "audio_start_token_id", "position_id_per_seconds")
    settings = (
        tiny | picked(thinker, names) | MROPE | UNGATED | {"moe_permute_fusion": False, "moe_grouped_gemm": False}
    )
    settings |= {"num_moe_experts": 2, "moe_ffn_hidden_size": 32, "moe_aux_loss_coeff": 0.0}
    return qwen3_omni_provider.Qwen3OmniModelProvider(**settings, thinker_config=thinker)


def qwen2_audio(folder, tiny):
    theirs = hf.AutoConfig.from_pretrained(folder)
    return Qwen2AudioModelProvider(**tiny, hf_config=theirs, audio_token_id=theirs.audio_token_index)


def gemma4(folder, tiny):
    theirs = hf.AutoConfig.from_pretrained(folder)
    settings = tiny | UNGATED | picked(theirs, ("vision_config", "text_config", "image_token_id", "audio_token_id"))
    settings |= {"bf16": False, "params_dtype": torch.float32, "autocast_dtype": torch.float32, "ffn_hidden_size": 32}
    settings |= {"kv_channels": 8, "global_kv_channels": 8, "num_kv_shared_layers": 0, "per_layer_embed_dim": 0}
    return Gemma4DenseVLProvider(**settings)


class TinyNemotronOmni(nemotron.NemotronOmniModelProvider):
    def _build_vision_config(self, language_cfg):
        """Bridge has written the released encoder's size into its code."""
        config = super()._build_vision_config(language_cfg)
        vars(config).update(num_layers=1, hidden_size=16, ffn_hidden_size=16, kv_channels=8)
        vars(config).update(num_attention_heads=2, num_query_groups=2)
        return config

    def _build_sound_encoder(self):
        """Its dropout and batch norms would make a document's loss depend on its micro-batch."""
        encoder = super()._build_sound_encoder().eval()
        encoder.train = returns(encoder)
        return encoder


def nemotron_omni(folder, tiny):
    """Its language model has attention and MLP layers, but no Mamba layer, which needs a GPU."""
    local = get_gpt_layer_local_spec().submodules
    attention = TransformerLayerSubmodules(**picked(local, ("input_layernorm", "self_attention", "self_attn_bda")))
    mlp = TransformerLayerSubmodules(**picked(local, ("pre_mlp_layernorm", "mlp", "mlp_bda")))
    layers = HybridStackSubmodules(
        attention_layer=ModuleSpec(TransformerLayer, submodules=attention),
        mlp_layer=ModuleSpec(MLPLayer, submodules=mlp),
        final_norm=Norm,
    )
    ids = hf.AutoTokenizer.from_pretrained(folder).get_added_vocab()
    sound = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    known = {each.name for each in dataclasses.fields(TinyNemotronOmni)}
    return TinyNemotronOmni(
        **{name: value for name, value in tiny.items() if name in known} | {"num_layers": None},
        hybrid_layer_pattern="*-",
        hybrid_stack_spec=ModuleSpec(HybridStack, submodules=layers),
        nemotron_omni_contract=nemotron.NEMOTRON_OMNI_EXPANDED_SEQUENCE_CONTRACT,
        attention_backend=AttnBackend.auto,
        bf16=False,
        moe_permute_fusion=False,
        moe_shared_expert_overlap=False,
        params_dtype=torch.float32,
        first_last_layers_bf16=False,
        moe_router_enable_expert_bias=False,
        num_query_groups=4,
        image_token_index=ids["<image>"],
        vision_proj_ffn_hidden_size=16,
        vision_dp_over_cp=False,  # gloo cannot exchange parts of unequal size
        temporal_patch_dim=2,
        separate_video_embedder=True,
        has_sound=True,
        sound_context_token_id=ids["<so_embedding>"],
        sound_config=sound | {"num_mel_bins": 80, "subsampling_factor": 8},
        sound_hidden_size=16,
        sound_projection_hidden_size=16,
    )


PROVIDERS = {each.__name__: each for each in (qwen2_5_vl, qwen3_vl, qwen3_omni, qwen2_audio, gemma4, nemotron_omni)}
