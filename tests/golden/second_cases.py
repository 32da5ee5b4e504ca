"""The cases that are pinned as the second release (2cef7ee) read them. See release.py."""

from golden.case import Case
from golden.first_cases import LOSSY

import megatron_mmdata as mm

SOUND = 1e-3

TOKENIZER = {"tokenizer": "./tokenizer"}
CHAT = TOKENIZER | {"seq_length": 192}
IDS = {"tokenizer": {"vocab_size": 1000, "pad_id": 1, "mask_id": 4, "special_ids": [2, 3]}}
IMAGE = {"size": 8, "tokens": 3}
COLOURS = {"mean": [0.1, 0.2, 0.3], "std": 0.5}
HELD_OUT = {"split": {"valid": 0.3, "test": 0.2}}
GROUPS = [
    {
        "name": "prose",
        "weight": 0.7,
        "sources": [{"path": "web", "weight": 3}, {"path": "retired.jsonl", "weight": 2, "max_epochs": 1.5}],
    },
    {"path": "texts.tar", "weight": 0.3},
]
FOLDERS = ["pushed", "by_folder", "by_name", "dataset_dict", "energon", {"path": "card", "config": ["en", "de"]}]
MARKED = {"path": "marked.jsonl", "messages": "dialogue"}
PAGES = [{"path": f"pages/{form}.jsonl", "media_root": "files"} for form in ("marks", "obelics", "mmc4")]
FRAMES = {"path": "frames.jsonl", "video": "clip", "media_root": "files"}
SEEING = [{"path": "pictures", "caption_prompt": "What is it?"}, "loose/chats.jsonl"]
SHORT_SOUNDS = {"seq_length": 48, "processor_kwargs": {"audio_kwargs": {"max_length": 3200}}}
RANK_1_OF_2 = {"topology": mm.Topology(dp_rank=1, dp_size=2)}
DEALT = RANK_1_OF_2 | {"global_batch_size": 20}
SMALL_MODEL = {"hidden_size": 16, "num_attention_heads": 2, "num_layers": 2, "window_size": 8}


def case(sources, settings=None, **options):
    """Returns a case that starts once in the first epoch and once in a later one."""
    return Case({"sources": sources, **(settings or {})}, **{"starts": (0, 1000), **options})


def one_pass(sources, settings=None, *, split="train", **options):
    """Returns a case that has every document of a split."""
    loader = {"once": True, **options}
    return case(sources, settings, split=split, loader=loader, starts=(0,), saved_at=2, batches=None)


def family(name, sources, settings=None, tolerance=1e-5):
    settings = {"processor": f"./families/{name}", "tokenizer": None, "seq_length": 256, **(settings or {})}
    return case(sources, settings, tolerance=tolerance, starts=(0,), batches=2, needs_processor=True)


TEXT = {
    "defaults": case(["web"], TOKENIZER),
    "bos and eos": case(["web"], TOKENIZER | {"bos": True, "eos": "<|endoftext|>"}),
    "no eos": case(["web"], {"bos": 258, "eos": False, "packing": "concat", "layout": "bshd"}),
    "special strings": case([{"path": "rendered.jsonl", "special_strings": "tokens"}], TOKENIZER),
    "fim": case([{"path": "web", "fim": True}], TOKENIZER | {"bos": True}),
    "fim of ids": case(
        [{"path": "corpus.bin", "fim": {"rate": 0.9, "spm": 0.3, "prefix": 997, "middle": 998, "suffix": 999}}], IDS
    ),
    "where": one_pass(
        [
            {"path": "rated.parquet", "text": "body", "where": [["score", ">=", 3], ["meta.language", "in", ["en"]]]},
            {"path": "nested", "where": [[["language", "==", "de"]], [["text", "<", "a"]]]},
        ]
    ),
    "map with arguments": case([{"path": "web", "map": "golden_draws:prefix", "map_args": {"start": "> "}}]),
    "bad samples": one_pass(["notes.jsonl"], {"max_bad": 0.1}),
    "mlm at cp 2": case(
        ["corpus.bin"],
        IDS | {"objective": "mlm", "mlm": {"probability": 0.4, "mask": 0.5}, "pad": "tight", "align": 8},
        loader={"topology": mm.Topology(cp_rank=1, cp_size=2)},
    ),
    "align from cp": case(["web"], loader={"topology": mm.Topology(cp_rank=0, cp_size=2)}),
}
BLENDS = {
    "groups and a retired source": case(GROUPS, starts=(0, 30, 1000), saved_at=200, batches=12),
    "weights in tokens": case(
        [{"path": "web", "weight": 1}, {"path": "texts.tar", "weight": 1}],
        {"weights_in": "tokens", "packing": "none"},
        starts=(0, 9000),
        saved_at=4090,
    ),
    "max documents": case(["texts.tar"], {"max_documents": 2}),
    "phases of length": case(
        GROUPS,
        {
            "phases": [
                {"from_row": 5, "seq_length": 128},
                {"from_row": 44, "seq_length": 32, "weights": {"prose": 0.1}},
            ]
        },
    ),
    "lazy index": case(
        ["many"], {"packing": "none", "seq_length": 8}, starts=(0, 508), saved_at=500, batches=12, on_demand=True
    ),
    "dealt rows": case(["web"], loader=DEALT, batches=8),
    "within a dealt step": case(["web"], loader=DEALT, batches=8, saved_after=2),
    "dealt micro-batches": case(
        ["web"],
        loader=DEALT | {"whole_micro_batches": True, "cost": mm.Cost.of_model(**SMALL_MODEL)},
        batches=8,
        saved_after=1,
    ),
    "dealt pictures in a ramp-up": case(
        [{"path": "pictures", "weight": 2}, {"path": "web", "weight": 1}],
        {"image": IMAGE},
        loader=RANK_1_OF_2 | {"global_batch_size": {0: 8, 48: 56}},
        batches=8,
    ),
    "a group's validation set": one_pass(GROUPS, HELD_OUT, split="valid", source="prose"),
    "a source's validation set": case(GROUPS, HELD_OUT, split="valid", loader={"source": "web"}),
    "test split": one_pass(["web", {"path": "retired.jsonl", "split": "test"}], HELD_OUT, split="test"),
    "train split": one_pass(["web"], HELD_OUT),
    "shards named by file": one_pass(["nested"], HELD_OUT, split="valid"),
    "shards named by path": one_pass([{"path": "nested", "shard_names": "path"}], HELD_OUT, split="valid"),
}
DRAWS = {
    "one of": case([{"path": "clusters.jsonl", "one_of": "members"}]),
    "transform": case([{"path": "web", "transform": "golden_draws:hide_some"}]),
    "crops": case(["web"], {"overlong": "crop", "seq_length": 32}),
    "protein crops": case(["proteins.jsonl"], {"tokenizer": "protein", "objective": "mlm", "overlong": "crop"}),
    "codon strands": case([{"path": "genes.jsonl", "reverse_complement": 0.5}], {"tokenizer": "codon"}),
    "genome": case(
        [{"path": "genome.fasta", "reverse_complement": 0.5, "untrained": ["lowercase", "N"], "chunk_length": 48}],
        {"tokenizer": "dna"},
    ),
    "held out draws": case(
        [{"path": "clusters.jsonl", "one_of": "members"}, {"path": "web", "fim": True}],
        TOKENIZER | HELD_OUT | {"overlong": "crop", "seq_length": 32},
        split="valid",
    ),
}
POST_TRAINING = {
    "chats": one_pass(["chats.jsonl", MARKED], CHAT),
    "smollm chats": one_pass(
        ["chats.jsonl", MARKED], {"tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct", "seq_length": 192}
    ),
    "last turns": case(["chats.jsonl"], CHAT | {"train_on": "last", "chat_template_kwargs": {"colon": ":"}}),
    "all turns": case(["chats.jsonl"], CHAT | {"train_on": "all"}),
    "shapes": one_pass(["sharegpt.json", "alpaca.json", "swift.jsonl", "kto.jsonl", "segments.jsonl"], CHAT),
    "prompts": one_pass(
        [
            "prompts.jsonl",
            {"path": "answers.parquet", "prompt": "ask", "completion": "good", "prompt_format": "chat"},
        ],
        CHAT,
    ),
    "pairs": case(
        [
            "pairs.jsonl",
            {"path": "answers.parquet", "prompt": "ask", "chosen": "good", "rejected": "bad", "keep": "id"},
        ],
        CHAT,
    ),
    "stored masks": one_pass(
        [
            *(f"masks/{name}.jsonl" for name in ("labels", "padded", "trl", "positions", "bridge")),
            {"path": "masks/named.jsonl", "mask": "trained"},
            {"path": "masks/labels.jsonl", "name": "unmasked", "mask": "none"},
        ],
        IDS,
    ),
    "weights and kept fields": case(
        [
            {"path": "answers.parquet", "text": "good", "loss_weight": "importance", "keep": ["id", "tags", "bad"]},
            {"path": "texts.tar", "loss_weight": 0.5},
        ]
    ),
    "kept arrays": case([{"path": "latents.tar", "keep": ["npy", "json.label"], "text": "none"}], {"packing": "none"}),
}
FORMATS = {
    "tables": one_pass(
        [
            *(f"formats/{name}" for name in ("stream.arrow", "table.feather", "commas.csv", "tabs.tsv", "packed")),
            {"path": "formats/colons.csv", "delimiter": ":"},
            {"path": "formats/wrapped.json", "records": "data"},
        ]
    ),
    "plain text": one_pass(
        [
            "formats/book.txt",
            "formats/wide.txt",
            {"path": "formats/book.txt", "name": "paragraphs", "sample_by": "paragraph"},
            {"path": "formats/*.py", "sample_by": "file"},
        ]
    ),
    "manifests": one_pass(["saved", "delta", "iceberg", "mds", {"path": "cosmos", "keep": "t5_xxl"}]),
    "folders' training splits": one_pass(FOLDERS),
    "folders' validation splits": one_pass(FOLDERS, split="valid"),
}
MEDIA = {
    "pages": case(PAGES, {"image": IMAGE, "seq_length": 48}, batches=8),
    "pictures in cells": case(
        [{"path": "cells.parquet", "image": "photo", "caption_prompt": "See <image> and say:"}],
        {"image": IMAGE | COLOURS | {"token_id": 300}},
    ),
    "pictures in turns": case(["loose/chats.jsonl", "inline.jsonl"], CHAT | {"image": IMAGE}),
    "fast jpegs": case(["photos.tar"], {"image": {"size": 4, "tokens": 3, "decode": "fast"}}, tolerance=LOSSY),
    "siglip's settings": case(["pictures"], {"image": {"processor": "./siglip", "tokens": 4}}),
    "pixel limits": case(["pictures"], {"image": {"processor": "./qwen", "min_pixels": 160, "max_pixels": 170}}),
    "video with its own size": case(
        ["movies.tar"],
        {"video": IMAGE | COLOURS | {"frames": 2, "resize": "pad", "token_id": 300, "std": 0.3}},
        tolerance=LOSSY,
    ),
    "video buckets": case(
        ["movies.tar"],
        {
            "video": {
                "buckets": [{"size": [4, 8], "frames": 2, "tokens": 2}, {"size": [4, 8], "frames": 15, "tokens": 1}],
                "bucket_run": 2,
            }
        },
        tolerance=LOSSY,
    ),
    "lists of frames": case(
        [FRAMES], {"video": IMAGE | {"fps": 2, "frame_rate": 3, "augment": "golden_draws:jitter_frames"}}
    ),
    "video at native resolution": case(
        ["movies.tar"],
        {"image": {"processor": "./qwen"}, "video": {"frames": 4, "min_pixels": 32, "max_pixels": 48}},
        tolerance=LOSSY,
    ),
    "audio in cells": case(
        [{"path": "speech.parquet", "audio": "speech"}],
        {"audio": {"sample_rate": 8000, "mels": 8, "max_seconds": 0.2, "token_id": 300}},
        tolerance=LOSSY,
    ),
    "whisper's settings": case(["sounds.tar"], {"audio": {"processor": "./whisper"}}, tolerance=SOUND),
}
PROCESSORS = {
    "internvl": family("internvl", SEEING, {"processor_kwargs": {"images_kwargs": {"max_patches": 2}}}),
    "llava next": family("llava_next", SEEING),
    "onevision": family("onevision", SEEING),
    "gemma 3": family("gemma3", [*SEEING, PAGES[0]]),
    "smolvlm": family("smolvlm", SEEING, {"seq_length": 512}),
    "pixtral": family("pixtral", SEEING),
    "qwen2.5-vl": family("qwen2_5_vl", SEEING, {"image": {"augment": "golden_user_code:jitter"}}),
    "qwen2.5-vl video": family("qwen2_5_vl", ["movies.tar"], {"video": {"frames": 4}}, LOSSY),
    "qwen3-vl video": family("qwen3_vl", ["movies.tar"], {"video": {"fps": 3}}, LOSSY),
    "a processor for video alone": family(
        "qwen3_vl",
        ["movies.tar"],
        {"processor": None, "video": {"processor": "./families/qwen3_vl", "frames": 6, "min_pixels": 20_000}},
        LOSSY,
    ),
    "qwen2-audio": family("qwen2_audio", ["sounds.tar"], SHORT_SOUNDS, SOUND),
    "omni": family("omni", ["pictures", "sounds.tar"], SHORT_SOUNDS, SOUND),
}
CASES = TEXT | BLENDS | DRAWS | POST_TRAINING | FORMATS | MEDIA | PROCESSORS
