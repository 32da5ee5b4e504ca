"""Makes the input files of second_release.tar.xz. Their bytes depend on the libraries, so the tests never run it."""

import base64
import bz2
import csv
import gzip
import io
import json
import lzma
import struct
import tarfile

import families
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
from golden.make_data import chat, make_data, noise, picture, sound, words, write_lines

USER_CODE = """import numpy as np


def prefix(record, start):
    return {"text": start + record["text"]}


def hide_some(ids, rng):
    bits = rng.bit_generator.random_raw(len(ids))
    return np.where(bits % 7 == 0, 63, ids), bits % 3 > 0


def jitter_frames(frames, rng):
    return np.roll(frames, int(rng.bit_generator.random_raw() % 7), 2)
"""
TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "<|im_start|>{{ m.role }}{{ colon | default('') }}\n"
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ colon | default('') }}\n{% endif %}"
)
PROCESSORS = {
    "siglip": {"image_processor_type": "SiglipImageProcessor", "size": {"height": 8, "width": 8}, "resample": 3},
    "whisper": {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": 8, "chunk_length": 1},
}
TEN = range(10)


def short(*key):
    return words(*key, most=3)


def texts(key, count=3):
    return [{"text": words(key, number)} for number in range(count)]


def ids(*key):
    size = 4 + noise("size", *key, size=1).item() % 20
    return [10 + byte for byte in noise(*key, size=size).tolist()]


def letters(alphabet, *key):
    size = 3 * (4 + noise("size", *key, size=1).item() % 50)
    return "".join(alphabet[byte % len(alphabet)] for byte in noise(*key, size=size))


def turn(role, content, **marks):
    return {"role": role, "content": content, **marks}


def npy(number, width=80):
    np.save(buffer := io.BytesIO(), noise("latent", number, size=4 * width).reshape(4, width).astype(np.int16) // 64)
    return buffer.getvalue()


class Writer:
    """Writes files by their names within one folder."""

    def __init__(self, folder):
        self.folder = folder

    def path(self, name):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def text(self, name, text):
        self.path(name).write_text(text)

    def json(self, name, value):
        self.text(name, json.dumps(value))

    def lines(self, name, records):
        write_lines(self.path(name), records)

    def parquet(self, name, records):
        pq.write_table(pa.Table.from_pylist(records), self.path(name))

    def arrow(self, name, records):
        table = pa.Table.from_pylist(records)
        with pa.ipc.new_stream(str(self.path(name)), table.schema) as stream:
            stream.write_table(table)

    def saved_dataset(self, name):
        self.arrow(f"{name}/data-00000-of-00001.arrow", texts(name))
        self.json(f"{name}/state.json", {"_data_files": [{"filename": "data-00000-of-00001.arrow"}]})

    def tar(self, name, samples):
        with tarfile.open(self.path(name), "w") as archive:
            for number, sample in enumerate(samples):
                for suffix, content in sample.items():
                    member = tarfile.TarInfo(f"{number:03}.{suffix}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))

    def text_tar(self, name):
        self.tar(name, [{"txt": record["text"].encode()} for record in texts(name)])

    def mds(self, name, records):
        header = json.dumps({"column_names": ["text"], "column_encodings": ["str"], "column_sizes": [None]}).encode()
        encoded = [record["text"].encode() for record in records]
        samples = [struct.pack("<I", len(text)) + text for text in encoded]
        offsets = np.cumsum([4 * len(samples) + 8 + len(header), *map(len, samples)]).astype("<u4")
        self.path(name).write_bytes(struct.pack("<I", len(samples)) + offsets.tobytes() + header + b"".join(samples))


def write_models(write):
    """The tokenizer is like Llama's in adding a BOS, and like Qwen's in having two end tokens."""
    tokenizer = families.tokenizer(bos=True, more=("<|endoftext|>", "<fim_prefix>", "<fim_middle>", "<fim_suffix>"))
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(write.path("tokenizer"))
    for name, make_family in families.FAMILIES.items():
        for part in make_family():
            part.save_pretrained(write.path(f"families/{name}"))
    for name, settings in PROCESSORS.items():
        write.json(f"{name}/preprocessor_config.json", settings)


def write_texts(write):
    write.text("golden_draws.py", USER_CODE)
    rated = [
        {"body": words("rated", n), "score": n % 5, "meta": {"language": ["en", "de", "fr"][n % 3]}} for n in range(40)
    ]
    write.parquet("rated.parquet", rated)
    write.lines("retired.jsonl", texts("retired", 12))
    write.lines("rendered.jsonl", [{"text": f"<|im_start|>{short('rendered', n)}<|im_end|>"} for n in TEN])
    write.lines("clusters.jsonl", [{"members": [words("member", n, k) for k in range(1 + n % 4)]} for n in TEN])
    write.text("genome.fasta", "".join(f">chr{n} a test\n{letters('ACGTACGTacgtN', n)}\n" for n in TEN))
    write.lines("genes.jsonl", [{"sequence": letters("ACGT", "gene", n)} for n in TEN])
    write.lines("proteins.jsonl", [{"sequence": letters("ACDEFGHIKLMNPQRSTVWY", "protein", n)} for n in TEN])
    # A block ends at 512 shards, so a start leaves the others without an index.
    for shard in range(560):
        write.lines(f"many/{shard:03}.jsonl", [{"text": str(shard)}])


def write_post_training(write):
    tools = [{"name": "f", "parameters": {}}]
    marked = [[turn("user", short("a", n)), turn("assistant", " \n"[n % 2] + short("b", n), weight=n % 2)] for n in TEN]
    for n, turns in enumerate(marked):
        turns += [turn("user", "And?", train=n == 3), turn("assistant", " " + short("c", n), reasoning_content="Hm.")]
    write.lines("marked.jsonl", [{"dialogue": turns, "tools": tools[: n % 2]} for n, turns in enumerate(marked)])
    sharegpt = [[{"from": who, "value": short(who, n)} for who in ("human", "gpt")] for n in TEN]
    write.json("sharegpt.json", [{"conversations": turns, "system": "Be brief."} for turns in sharegpt])
    alpaca = [{key: short(key, n) for key in ("instruction", "input", "output")} for n in TEN]
    write.json("alpaca.json", [record | {"history": [["Hi", "Yes?"]]} for record in alpaca])
    write.lines("swift.jsonl", [{"query": short("query", n), "response": short("response", n)} for n in TEN])
    write.lines("prompts.jsonl", [{"prompt": short("p", n), "completion": short("q", n)} for n in TEN])
    write.lines("kto.jsonl", [{"prompt": short("k", n), "completion": short("t", n), "label": n % 3 > 0} for n in TEN])
    segments = [[{"text": short("segment", n, k), "label": k != 1} for k in range(3)] for n in TEN]
    write.lines("segments.jsonl", [{"segments": each} for each in segments])
    answers = [
        {key: short(key, n) for key in ("ask", "good", "bad")} | {"importance": n / 4 + 0.25, "id": n, "tags": [n, 7]}
        for n in TEN
    ]
    write.parquet("answers.parquet", answers)
    pairs = [
        {key: [turn("user", short("pair", n)), turn("assistant", short(key, n))] for key in ("chosen", "rejected")}
        for n in TEN
    ]
    write.lines("pairs.jsonl", pairs)

    def with_masks(name, masks_of):
        write.lines(f"masks/{name}.jsonl", [{"input_ids": ids(name, n)} | masks_of(ids(name, n)) for n in TEN])

    with_masks("labels", lambda row: {"labels": [-100, -100, *row[2:]]})
    with_masks("named", lambda row: {"trained": [place % 2 for place in range(len(row))]})
    with_masks("padded", lambda row: {"attention_mask": [1] * (len(row) - 1) + [0]})
    with_masks("trl", lambda row: {"seq_lengths": [2, len(row) - 2], "completion_mask": [0] + [1] * (len(row) - 1)})
    with_masks("positions", lambda row: {"position_ids": [0, 1, *range(len(row) - 2)]})
    with_masks("bridge", lambda row: {"seq_start_id": [0, 2], "loss_mask": [1, 0] + [1] * (len(row) - 3) + [0]})


def write_formats(write):
    write.arrow("formats/stream.arrow", texts("arrow"))
    pyarrow.feather.write_feather(pa.Table.from_pylist(texts("feather")), write.path("formats/table.feather"))
    write.json("formats/wrapped.json", {"version": 1, "data": texts("wrapped"), "other": texts("other")})
    write.text("formats/book.txt", "One line.\r\nAnother.\n\nA second paragraph,\nin two lines.\n\n\nThe end.\n")
    write.text("formats/code.py", "def f():\n\n    return 1\n")
    write.path("formats/wide.txt").write_text("naïve\n数字\n", "utf-16")
    for name, delimiter in {"commas.csv": ",", "tabs.tsv": "\t", "colons.csv": ":"}.items():
        with write.path(f"formats/{name}").open("w", newline="") as file:
            rows = [["id", "text"], *([n, words(name, n)] for n in range(3))]
            csv.writer(file, delimiter=delimiter).writerows(rows)
    packers = {"gz": gzip.compress, "xz": lzma.compress, "bz2": bz2.compress, "zst": pa.Codec("zstd").compress}
    for suffix, compress in packers.items():
        lines = "".join(json.dumps(record) + "\n" for record in texts(suffix))
        write.path(f"formats/packed/{suffix}.jsonl.{suffix}").write_bytes(compress(lines.encode()))


def write_folders(write):
    """Most of these folders also hold a file that must not be trained on."""
    for config in ("en", "de", "fr"):
        for split in ("train", "validation"):
            write.lines(f"card/{config}/{split}.jsonl", texts((config, split)))
    configs = [
        {
            "config_name": config,
            "data_files": [{"split": split, "path": f"{config}/{split}.jsonl"} for split in ("train", "validation")],
        }
        for config in ("en", "de", "fr")
    ]
    write.text("card/README.md", f"---\nconfigs: {json.dumps(configs)}\n---\n")
    for split in ("train", "validation", "test"):
        write.parquet(f"pushed/data/{split}-00000-of-00001.parquet", texts(("pushed", split)))
        write.lines(f"by_folder/{split}/0.jsonl", texts(("by folder", split)))
        write.lines(f"by_name/wiki.{split}.jsonl", texts(("by name", split)))
        write.saved_dataset(f"dataset_dict/{split}")
    write.json("dataset_dict/dataset_dict.json", {"splits": ["train", "validation", "test"]})
    write.saved_dataset("saved")
    write.arrow("saved/data-00001-of-00002.arrow", texts("stale"))
    for language in ("en", "de"):
        write.lines(f"nested/language={language}/0.jsonl", texts(language, 20))

    for name in ("delta/old", "delta/new", "iceberg/data/0"):
        write.parquet(f"{name}.parquet", texts(name))
    write.lines(f"delta/_delta_log/{0:020}.json", [{"add": {"path": "old.parquet"}}])
    write.lines(
        f"delta/_delta_log/{1:020}.json", [{"remove": {"path": "old.parquet"}}, {"add": {"path": "new.parquet"}}]
    )
    snapshot = {"snapshot-id": 1, "summary": {"total-data-files": "1"}}
    write.json("iceberg/metadata/v1.metadata.json", {"current-snapshot-id": 1, "snapshots": [snapshot]})
    for shard in range(2):
        write.mds(f"mds/shard.{shard:05}.mds", texts(("mds", shard)))
    write.json("mds/index.json", {"shards": [{"format": "mds", "raw_data": {"basename": "shard.00000.mds"}}]})
    for shard in range(3):
        write.text_tar(f"energon/{shard}.tar")
    parts = {"split_parts": {"train": ["0.tar"], "val": ["1.tar"]}, "exclude": ["0.tar/001"]}
    write.json("energon/.nv-meta/split.yaml", parts)
    write.text_tar("cosmos/caption/0.tar")
    # Arrays as small as these are copied into the index. For larger ones it has this tar's absolute path.
    write.tar("cosmos/t5_xxl/0.tar", [{"npy": npy(n, width=2)} for n in range(3)])
    write.json("cosmos/wdinfo.json", {"data_keys": ["caption", "t5_xxl"], "data_list": ["0.tar"]})


def write_media(write):
    for n in range(6):
        write.path(f"files/{n}.png").write_bytes(picture(100 + n))
    names = [[f"{n % 6}.png", f"{(n + 1) % 6}.png"] for n in TEN]
    marks = [{"text": "<image>".join(words("page", n, k) for k in range(3)), "images": names[n]} for n in TEN]
    write.lines("pages/marks.jsonl", marks)
    obelics = [{"texts": [words("o", n), None, short("p", n)], "images": [None, names[n][0], None]} for n in TEN]
    write.lines("pages/obelics.jsonl", obelics)
    mmc4 = [
        {
            "text_list": [words("m", n), short("n", n)],
            "image_info": [{"image_name": names[n][0], "matched_text_index": n % 2}],
        }
        for n in TEN
    ]
    write.lines("pages/mmc4.jsonl", mmc4)
    write.lines("frames.jsonl", [{"text": short("f", n), "clip": [f"{k}.png" for k in range(2 + n % 5)]} for n in TEN])
    cells = [{"photo": {"bytes": picture(120 + n), "path": None}, "caption": short("cell", n)} for n in TEN]
    write.parquet("cells.parquet", cells)
    write.parquet("speech.parquet", [{"speech": sound(n), "text": short("speech", n)} for n in range(2)])
    inline = [chat(n) for n in (1, 2)]
    for n, record in enumerate(inline):
        url = "data:image/png;base64," + base64.b64encode(picture(140 + n)).decode()
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is it?"}]
        record["messages"][0]["content"] = parts
    write.lines("inline.jsonl", inline)
    latents = [{"npy": npy(n), "json": json.dumps({"label": n}).encode(), "txt": b"not trained on"} for n in TEN]
    write.tar("latents.tar", latents)


def make_second_data(folder):
    make_data(folder)
    for write_part in (write_models, write_texts, write_post_training, write_formats, write_folders, write_media):
        write_part(Writer(folder))
