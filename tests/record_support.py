"""Writes records in each format, and reads their documents back as text with the trained parts in « »."""

import itertools
import json

import pytest

import megatron_mmdata as mm
from megatron_mmdata.formats.records import ShardFile
from megatron_mmdata.index.catalog import Catalog
from megatron_mmdata.tokenize.base import UNTRAINED

TEMPLATE = (
    "{{ style + ' ' if style }}{% if tools %}T{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ '(' + m.reasoning_content + ')' if m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "{{ eos_token }}{% endfor %}{{ 'a:' if add_generation_prompt }}"
)
FORMATS = ("jsonl", "json", "parquet", "arrow", "structs")


def turn(role, content, **others):
    return {"role": role, "content": content, **others}


def user(content, **others):
    return turn("user", content, **others)


def assistant(content, **others):
    return turn("assistant", content, **others)


def sharegpt(*pairs):
    return [{"from": speaker, "value": value} for speaker, value in pairs]


def write(folder, records, form="jsonl"):
    """`datasets` writes the tables. From JSON it stores items that differ as JSON, and from a list as structs."""
    folder.mkdir(parents=True, exist_ok=True)
    lines = folder / "data.jsonl"
    lines.write_text("".join(json.dumps(record) + "\n" for record in records))
    if form == "jsonl":
        return lines
    if form == "json":
        (folder / "data.json").write_text(json.dumps(records, indent=1))
        return folder / "data.json"
    datasets = pytest.importorskip("datasets")
    if form == "structs":
        keys = dict.fromkeys(itertools.chain(*records))
        table = datasets.Dataset.from_list([keys | record for record in records], on_mixed_types="use_json")
    else:
        table = datasets.Dataset.from_json(str(lines), cache_dir=str(folder / "cache"))
    if form == "arrow":
        table.save_to_disk(folder / "saved")
        return next((folder / "saved").glob("*.arrow"))
    table.to_parquet(folder / "data.parquet")
    return folder / "data.parquet"


def encoder_of(path, source=None, tokenizer="bytes", folder=".", **keys):
    settings = {"seq_length": 64, "tokenizer": tokenizer, "chat_template": TEMPLATE, **keys}
    recipe = mm.Recipe.from_dict(settings | {"sources": [{"path": str(path), **(source or {})}]}, folder=folder)
    return Catalog(recipe.index_spec()).encoder(recipe.sources[0])


def read(path, source=None, tokenizer="bytes", **keys):
    [(documents, _)] = encoder_of(path, source, tokenizer, **keys).documents(ShardFile(str(path)))
    return documents


def sequences(documents):
    """For each record, its sequences as lists of (id, trained), or why it is bad."""
    tokens = iter((token & ~UNTRAINED, token < UNTRAINED) for token in documents.tokens.tolist())
    found = []
    for record, length in enumerate(documents.lengths.tolist()):
        cuts = [0, *(place for number, place in documents.breaks if number == record), length] if length else []
        own = [list(itertools.islice(tokens, end - start)) for start, end in itertools.pairwise(cuts)]
        found.append(documents.bad.get(record, own))
    return found


def decoded(documents):
    """With the bytes tokenizer. The end token is $, a placeholder is @, and | parts sequences."""

    def one(sequence):
        text = ""
        for trained, run in itertools.groupby(sequence, lambda pair: pair[1]):
            letters = "".join(chr(token) if token < 256 else "$" if token == 256 else "@" for token, _ in run)
            text += f"«{letters}»" if trained else letters
        return text

    return [f"bad: {each}" if isinstance(each, str) else "|".join(map(one, each)) for each in sequences(documents)]
