"""Builds every processor of the installed Transformers offline, with its default settings and a made-up tokenizer."""

import functools
import importlib
import inspect
import re
import sys

import families
import pytest
import torch
import transformers as hf
from transformers.models.auto import feature_extraction_auto, image_processing_auto, video_processing_auto
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

QUIET = pytest.mark.filterwarnings("ignore:__array_:DeprecationWarning")
"""NumPy warns where processors hand it a tensor."""
KINDS = ("image", "video", "audio")
MEDIA_TOKEN = re.compile(r"self\.(image|video|audio)_token\b|\n    (image|video|audio)_token =")
PARTS = {
    "image_processor": image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES,
    "video_processor": video_processing_auto.VIDEO_PROCESSOR_MAPPING_NAMES,
    "feature_extractor": feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES,
    "audio_processor": feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES,
}
LLAVA = {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
ARGUMENTS = {
    "blip_2": {"num_query_tokens": 4},
    "granite4_vision": LLAVA | {"downsample_rate": "4/8"},
    "instructblip": {"num_query_tokens": 4},
    "llava": LLAVA,
    "llava_next": LLAVA,
    "llava_next_video": LLAVA,
    "llava_onevision": {"num_image_tokens": 729, "vision_feature_select_strategy": "full"},
    "perception_lm": {"patch_size": 14},
}
"""A released model saves these arguments of its processor, which have no default."""
PART_ARGUMENTS = {
    ("nemotron_h_omni", "video_processor"): {
        "norm_mean": [0.5] * 3,
        "norm_std": [0.3] * 3,
        "video_target_num_patches": 16,
        "video_maintain_aspect_ratio": False,
    },
    ("minimax_m3_vl", "video_processor"): {"do_resize": True},
    ("perception_lm", "image_processor"): {"max_num_tiles": 4},
    ("smolvlm", "video_processor"): {"fps": 1, "num_frames": 4},
    ("ernie4_5_vl_moe", "video_processor"): {"draw_on_frames": False},
    ("paligemma", "image_processor"): {"image_seq_length": 4},
}
NOT_OFFLINE = ("fun_asr_nano", "granite_speech", "higgs_audio_v2")
"""These need torchaudio, or a model that tokenizes sound."""
STACKS_VIDEOS = (
    "llava_next_video",
    "llava_onevision",
    "video_llava",
    "internvl",
    "perception_lm",
    "nemotron_h_omni",
    "instructblipvideo",
)
"""These give a tensor with an axis for the frames, so their videos must have one length."""
SMALL_AREA = 64 * 64
"""Some processors enlarge each frame to a hundred times this many pixels, which would only take time."""
NO_DEFAULT_MODEL = ("cohere_compass", "hunyuan_vl")
"""No model can be made from their default config, so there is none to ask for positions."""
MORE_TOKENS = {"fuyu": ["|SPEAKER|", "|NEWLINE|"]}
WRAPPERS = {
    "image": [
        ("<|begin_of_image|>", "<|end_of_image|>"),
        ("<|vision_start|>", "<|vision_end|>"),
        ("vision_bos_token", "vision_eos_token"),
    ],
    "video": [
        ("<|begin_of_video|>", "<|end_of_video|>"),
        ("<|vision_start|>", "<|vision_end|>"),
        ("vision_bos_token", "vision_eos_token"),
    ],
    "audio": [("audio_bos_token", "audio_eos_token")],
}
"""The released chat templates write one of these pairs around a mark, if the family has it."""


def package_of(processor_type):
    return processor_type.__module__.split(".")[-2]


@functools.cache
def processor_types():
    """Returns each processor that has a token for media, with the model types that use it, by its package."""
    found = {}
    for model_type, name in PROCESSOR_MAPPING_NAMES.items():
        processor_type = getattr(hf, name, None)
        if not (inspect.isclass(processor_type) and issubclass(processor_type, hf.ProcessorMixin)):
            continue
        has_tokenizer = "tokenizer" in inspect.signature(processor_type.__init__).parameters
        if has_tokenizer and MEDIA_TOKEN.search(source_of(processor_type)):
            found.setdefault(package_of(processor_type), (processor_type, []))[1].append(model_type)
    return found


def source_of(processor_type):
    return inspect.getsource(sys.modules[processor_type.__module__])


def tokenizer_for(processor_type):
    """Returns a tokenizer with every token that a processor's code spells out, or asks its tokenizer for."""
    source = source_of(processor_type)
    spelled = set(re.findall(r"<[|\uff5c/]?[A-Za-z_][\w▁-]*[|\uff5c]?>|\[[A-Z_]{3,}\]", source))
    if "<|begin_of_video|>" in spelled:
        spelled |= {"<|end_of_video|>", "<|begin_of_image|>", "<|end_of_image|>"}
    asked = set(re.findall(r"tokenizer(?:\.|, [\"'])(\w+_token)(?:_id)?\b", source))
    asked -= {*hf.PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES, "add_bos_token", "add_eos_token"}
    if package_of(processor_type) in ("blip_2", "instructblip", "instructblipvideo", "vibevoice"):
        asked = set()  # Their released tokenizers name no such token.
    named = {name: f"<|{name}|>" for name in sorted(asked)}
    more = sorted(spelled | {*MORE_TOKENS.get(package_of(processor_type), ())})
    return families.tokenizer(more=more, **named)


def part_for(name, processor_type, model_types):
    own_name = processor_type.__name__.removesuffix("Processor") + name.title().replace("_", "")
    candidates = [PARTS[name].get(model_type) for model_type in model_types] + [own_name]
    for candidate in filter(None, candidates):
        if isinstance(candidate, dict):
            candidate = candidate.get("torchvision") or candidate["pil"]
        if isinstance(candidate, tuple):  # Early versions list the slow class, and then the fast one.
            candidate = candidate[-1] or candidate[0]
        if hasattr(hf, candidate):
            part = getattr(hf, candidate)(**PART_ARGUMENTS.get((package_of(processor_type), name), {}))
            if hasattr(part, "merge_size") and (dict(part.size or {}).get("shortest_edge") or 0) > SMALL_AREA:
                part.size = type(part.size)(shortest_edge=SMALL_AREA, longest_edge=part.size["longest_edge"])
            return part
    return hf.WhisperFeatureExtractor() if name == "feature_extractor" else hf.CLIPImageProcessor()


def wrapped_mark(processor, kind):
    mark = str(getattr(processor, f"{kind}_placeholder_token", None) or getattr(processor, f"{kind}_token"))
    if package_of(type(processor)) in ("ernie4_5_vl_moe", "hunyuan_vl"):
        return getattr(processor, f"{kind}_start_token") + mark + getattr(processor, f"{kind}_end_token")
    for pair in WRAPPERS[kind]:
        start, end = (getattr(processor, each, each) for each in pair)
        start, end = str(start), str(end)
        if start in processor.tokenizer.get_added_vocab():
            return start + mark + end
    return mark


def kinds_of(processor):
    names = {
        "image": ["image_processor"],
        "video": ["video_processor"],
        "audio": ["feature_extractor", "audio_processor"],
    }
    return [
        kind
        for kind in KINDS
        if getattr(processor, f"{kind}_token", None) and any(hasattr(processor, name) for name in names[kind])
    ]


def build(processor_type, model_types):
    """Returns a processor with a chat template, and its model's default config with the processor's token ids."""
    parameters = inspect.signature(processor_type.__init__).parameters
    parts = {name: part_for(name, processor_type, model_types) for name in PARTS if name in parameters}
    tokenizers = {
        name: tokenizer_for(processor_type)
        for name in parameters
        if name.endswith("tokenizer") and name != "audio_tokenizer"
    }
    processor = processor_type(**parts, **tokenizers, **ARGUMENTS.get(package_of(processor_type), {}))
    marks = [str(getattr(processor, f"{kind}_token")) for kind in kinds_of(processor)]
    processor.tokenizer.add_tokens(marks, special_tokens=True)
    processor.chat_template = families.template(**{kind: wrapped_mark(processor, kind) for kind in kinds_of(processor)})

    config = hf.AutoConfig.for_model(model_types[0])
    of_model = getattr(config, "thinker_config", config)
    for name in [name for name in of_model.to_dict() if re.search(r"_token_(id|index)$", name)] + [
        "vision_start_token_id",
        "audio_start_token_id",
    ]:
        stem = name.rpartition("_")[0]
        token = getattr(processor, stem, None) or getattr(processor, stem.replace("_start", "_bos"), None)
        token = token or getattr(processor.tokenizer, stem, None)
        token_id = processor.tokenizer.get_added_vocab().get(str(token))
        if token_id and not name.startswith(("bos", "eos", "pad")):
            setattr(of_model, name, token_id)
    return processor, config


def sampling_rate(processor):
    extractor = getattr(processor, "feature_extractor", None) or getattr(processor, "audio_processor", None)
    return getattr(extractor, "sampling_rate", None)


_MODELS = {}


def model_with_positions(config):
    """Returns a family's model without weights if it has a `get_rope_index`, and otherwise None."""
    config = getattr(config, "thinker_config", config)
    if type(config) not in _MODELS:
        module = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
        names = [name for name, value in vars(module).items() if hasattr(value, "get_rope_index")]
        names = [name for name in names if not re.search("PreTrained|Talker", name)]
        with torch.device("meta"):
            _MODELS[type(config)] = getattr(module, names[0])(config) if names else None
    return _MODELS[type(config)]
