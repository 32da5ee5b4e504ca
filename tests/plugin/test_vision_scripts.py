"""Megatron-LM's own vision-language scripts, with tiny models in place of those that are written into them."""

import json

import pytest
import torch
from media_support import flat, movie, tone
from trainer_support import QUICKLY, TINY, assert_records_megatrons_loss, losses_in, saving, train

pytestmark = [pytest.mark.launch, pytest.mark.megatron]

TINY_LAYERS = """
import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.training import get_args

def get_vicuna_language_model_config(hidden_size=32):
    args, _ = get_args(), torch.manual_seed(0)  # the warm-up has drawn as many numbers as a row is long
    sizes = {name: getattr(args, name) for name in ("tensor_model_parallel_size", "context_parallel_size")}
    plain = {"hidden_dropout": 0, "attention_dropout": 0, "use_cpu_initialization": True, "init_method_std": 0.2}
    sizes |= {"num_layers": 1, "hidden_size": 32, "num_attention_heads": 4}
    return TransformerConfig(**sizes, **plain)

get_llava_projection_config = get_vicuna_language_model_config
get_vicuna_language_layer_spec = get_gpt_layer_local_spec

def get_llava_projection_layer_spec():
    return ModuleSpec(MLP, submodules=MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear))
"""


def write_recipe(folder, kinds, **keys):
    """The text follows from the media."""
    (folder / "sound").write_bytes(tone(16_000, 0.2)[0])
    (folder / "clip").write_bytes(movie(9))
    for level in (0, 255):
        (folder / f"{level}.png").write_bytes(flat(level))
    files = {"image": ["0.png", "255.png"], "audio": ["sound"], "video": ["clip"]}
    records = [
        {"text": f"<{kind}>" + name * (1 + number), f"{kind}s": [name]}
        for number in range(2)
        for kind in kinds
        for name in files[kind]
    ]
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    recipe = {"seq_length": 32, "tokenizer": "bytes", "sources": "a.jsonl", "image": {"size": 28, "tokens": 4}}
    (folder / "r.yaml").write_text(json.dumps(recipe | keys))
    return ["--mmdata-recipe", folder / "r.yaml"]


@pytest.fixture
def mimo(checkout):
    import transformers

    folder = checkout / "examples/mimo"
    for name in ("llava_vlm", "llava_avlm"):
        (folder / f"configs/{name}.py").write_text(TINY_LAYERS)
    for name in ("vlm", "avlm"):  # the loaders that ours replaces, which need Energon
        (folder / f"data/energon_{name}_task_encoder.py").write_text(f"llava_{name}_dataloader_provider = print")
    (folder / "data/__init__.py").write_text("")
    torch.manual_seed(0)
    vision = {"hidden_size": 1024, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1}
    clip = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**vision, image_size=28, patch_size=14))
    clip.save_pretrained(checkout / "openai/clip-vit-large-patch14-336")
    sizes = {f"{part}_{key}": 1 for part in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")}
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    whisper = transformers.WhisperConfig(d_model=512, max_source_positions=50, vocab_size=9, **sizes, **ids)
    transformers.WhisperModel(whisper).save_pretrained(checkout / "openai/whisper-base")
    return folder / "train.py"


def test_megatrons_mimo_script_gives_the_same_loss_packed_and_padded(tmp_path, checkout, mimo):
    """With pictures, video and audio. Either way, each step holds each document equally often."""
    pytest.importorskip("av")
    keys = {"video": {"frames": 2}, "audio": {"max_seconds": 1}, "align": 4}
    flags = [
        *TINY,
        "--model-provider",
        "llava_avlm",
        "--train-iters",
        "3",
        "--lr",
        "0.003",
    ]
    flags += ["--clip-grad", "0"]  # under cp, the script halves its gradients
    kinds = ("image", "video", "audio")
    padded = write_recipe(tmp_path, kinds, **keys, layout="bshd")
    expected = losses_in(train(1, mimo, *flags, *padded, "--num-workers", "0", cwd=checkout))
    flags += [
        *write_recipe(tmp_path, kinds, **keys, seq_length=80),
        "--global-batch-size",
        "2",
        "--micro-batch-size",
        "2",
    ]
    flags += saving(tmp_path / "saved") + QUICKLY
    packed = losses_in(train(2, mimo, *flags, "--context-parallel-size", "2", cwd=checkout))
    assert_records_megatrons_loss(tmp_path / "saved", packed, steps=(1, 3))
    assert packed == pytest.approx(expected, abs=1e-4) and expected[3] < expected[1]


def test_megatrons_llava_script_unmodified(tmp_path, checkout):
    flags = [*TINY, *write_recipe(tmp_path, ["image"], layout="bshd"), "--num-layers", "1"]
    flags += ["--img-h", "28", "--img-w", "28", "--patch-dim", "14", "--position-embedding-type", "rope"]
    flags += saving(tmp_path / "saved") + QUICKLY
    losses = losses_in(train(2, checkout / "pretrain_vlm.py", *flags, "--tensor-model-parallel-size", "2"))
    assert losses[6] < losses[1] - 0.3
    assert_records_megatrons_loss(tmp_path / "saved", losses, steps=(1, 3, 4, 5, 6))
