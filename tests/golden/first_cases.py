"""The cases that are pinned as the first release (5cb1382) read them. See release.py."""

from golden.case import STARTS, Case

IMAGE = {"size": 8, "tokens": 3}
BUCKETS = {"buckets": [[6, 6], {"size": [4, 8], "tokens": 2}, [8, 4]], "tokens": 3, "bucket_run": 2}
AUGMENT = {"augment": "golden_user_code:jitter"}
TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}\n{% endfor %}"
LOSSY = 0.06
"""Decoders may differ by four levels of 255, which is this much in normalised pixels."""

CASES = {
    "tars": Case({"sources": ["texts.tar"]}),
    "pictures": Case({"sources": ["pictures", "zipped.tgz"], "image": IMAGE}),
    "padded pictures": Case({"sources": ["pictures"], "image": IMAGE | {"resize": "pad"}, "layout": "bshd"}),
    "jpegs": Case({"sources": ["photos.tar"], "image": IMAGE | {"resize": "stretch"}}, LOSSY),
    "clip": Case({"sources": ["pictures"], "image": {"processor": "./clip", "tokens": 4}}),
    "native resolution": Case({"sources": ["pictures"], "image": {"processor": "./qwen"}}),
    "buckets": Case({"sources": ["pictures", "texts.tar"], "image": BUCKETS}, starts=(*STARTS, 8, 16, 24)),
    "augmentation": Case({"sources": ["pictures"], "image": IMAGE | AUGMENT, "seed": 5}),
    "held out pictures": Case(
        {"sources": ["pictures"], "image": IMAGE | AUGMENT, "split": {"valid": 0.3, "test": 0.1}}, split="valid"
    ),
    "video by count": Case({"sources": ["movies.tar"], "image": IMAGE, "video": {"frames": 3}}, LOSSY),
    "video by rate": Case(
        {"sources": ["movies.tar"], "image": {"processor": "./qwen"}, "video": {"fps": 3, "max_frames": 4}}, LOSSY
    ),
    "audio": Case({"sources": ["sounds.tar"], "audio": {"mels": 8, "max_seconds": 0.2, "pool": 2}}, 1e-3),
    "chats": Case({"sources": ["chats.jsonl"], "chat_template": TEMPLATE, "seq_length": 128}),
    "chats with pictures": Case(
        {"sources": ["loose/chats.jsonl"], "chat_template": TEMPLATE, "seq_length": 192, "image": IMAGE | AUGMENT}
    ),
    "bin": Case({"sources": ["corpus.bin"], "tokenizer": {"vocab_size": 1000, "pad_id": 1}, "packing": "concat"}),
    "map": Case({"sources": [{"path": "web", "map": "golden_user_code:shout"}]}),
    "phases": Case(
        {
            "sources": [
                {"path": "web", "weight": 2},
                {"path": "notes.jsonl", "weight": 1},
                {"path": "pictures", "weight": 0},
            ],
            "image": BUCKETS,
            "exclude": [f"web/0.parquet:{number}" for number in range(10)],
            "phases": [
                {"from_row": 4, "weights": {"pictures": 3}},
                {"from_row": 44, "weights": {"web": 0}, "exclude": [f"pictures/0.tar:{n:03}" for n in range(10)]},
            ],
        }
    ),
    "row counts": Case({"sources": ["synthetic:codon"], "tokenizer": "codon", "seq_length": 256}, starts=(40, 60_000)),
    "gpt2": Case({"sources": ["web", "notes.jsonl"], "tokenizer": "openai-community/gpt2"}),
    "bert": Case(
        {"sources": ["web"], "tokenizer": "google-bert/bert-base-uncased", "objective": "mlm", "mlm": {"random": 0.2}}
    ),
    "smollm chats": Case(
        {"sources": ["chats.jsonl"], "tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct", "seq_length": 128}
    ),
}
