"""Indexing conversations, beside our own plain text and beside Transformers' `apply_chat_template` with a mask.

Ours is all of opening a Stream: reading the JSON Lines, rendering, tokenizing, finding the labels and writing the
index. The plain text is what the template makes of the same chats, without its special tokens. Transformers gets
messages that are already in memory, and a template with generation blocks, which it needs.
"""

import contextlib
import io
import itertools
import json
import math
import os
import random
import re
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from measure import compare, real_data
from numpy.typing import NDArray
from tokenizing import timed
from web_text import endless, sample

from megatron_mmdata import Recipe, Stream
from megatron_mmdata.tokenize.base import UNTRAINED
from megatron_mmdata.tokenize.load import load_tokenizer

ROUNDS = 2
CHARACTERS = 12_000_000
"""There is about so much of each kind of chat. With less, compiling and probing the template would show."""
COMPARED_CHARACTERS = 200_000
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
WITH_BLOCKS = """
{%- if tools %}{{ '<|im_start|>system\\nYou may call these functions:' }}
  {%- for tool in tools %}{{ '\\n' + tool | tojson }}{% endfor %}{{ '<|im_end|>\\n' }}
{%- endif %}
{%- for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}
  {%- if message.role == 'assistant' %}{% generation %}{{ message.content }}
    {%- for call in message.tool_calls %}
      {{- '<tool_call>' + call.function.name + (call.function.arguments | tojson) + '</tool_call>' }}
    {%- endfor %}{{ '<|im_end|>' }}{% endgeneration %}
  {%- else %}{{ message.content + '<|im_end|>' }}
  {%- endif %}{{ '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""
WITHOUT_BLOCKS = WITH_BLOCKS.replace("{% generation %}", "").replace("{% endgeneration %}", "")
PLAIN, PEER, BLOCKS = "our plain text", "`apply_chat_template`", "a template with generation blocks"
SPECIAL = re.compile(r"<\|\w+\|>")
PUBLISHED = {"Qwen3": "Qwen-Qwen3-0.6B", "Llama 3.1": "meta-llama-Llama-3.1-8B-Instruct"}
"""These templates are taken from the folder SERVED_TEMPLATES. Their special tokens are added to the tokenizer."""

Chat = dict[str, Any]
Run = tuple[float, NDArray[Any]]
"""CPU-seconds, and all ids, with the top bit of those that are no label."""


def message_of(turn: dict[str, str]) -> dict[str, Any]:
    if turn["from"] == "function_call":
        calls = [{"type": "function", "function": json.loads(turn["value"])}]
        return {"role": "assistant", "content": "", "tool_calls": calls}
    return {"role": {"human": "user", "gpt": "assistant"}.get(turn["from"], "tool"), "content": turn["value"]}


def published(path: Path) -> list[Chat]:
    return [
        {
            "messages": list(map(message_of, record["conversations"])),
            "tools": [{"type": "function", "function": tool} for tool in json.loads(record["tools"])] or None,
        }
        for record in json.loads(path.read_text())
    ]


def from_pages(sizes: Sequence[int]) -> list[Chat]:
    """Returns chats whose turns are consecutive words of web text, so many in each."""
    words = (word for page in endless(sample()[0]) for word in page.split(" "))
    roles = itertools.cycle(["user", "assistant"])
    chats: list[Chat] = []
    for _ in range(CHARACTERS // (6 * sum(sizes))):
        turns = [" ".join(itertools.islice(words, size)) for size in sizes]
        chats.append({"messages": [{"role": next(roles), "content": text} for text in turns]})
    return chats


def generated(count: int, rounds: int) -> list[Chat]:
    """Each round is a question, a call, its result and an answer."""
    rng, words = random.Random(0), (__doc__ or "").split()

    def turns() -> list[dict[str, str]]:
        asked, wanted, result, said = (" ".join(rng.choices(words, k=size)) for size in (20, 4, 30, 50))
        call = json.dumps({"name": "search", "arguments": {"query": wanted}})
        pairs = ("human", asked), ("function_call", call), ("observation", result), ("gpt", said)
        return [{"from": who, "value": value} for who, value in pairs]

    tools = [{"type": "function", "function": {"name": "search", "description": "Finds pages."}}]
    return [
        {"messages": [message_of(turn) for _ in range(rounds) for turn in turns()], "tools": tools}
        for _ in range(count)
    ]


def write_tokenizer(folder: Path, templates: Iterable[str | None]) -> str:
    """Writes SmolLM2's tokenizer with the special tokens of all templates."""
    definition = json.loads(Path(hf_hub_download(TOKENIZER, "tokenizer.json")).read_bytes())
    added = definition["added_tokens"]
    strings = set(SPECIAL.findall("".join(filter(None, templates)))) - {token["content"] for token in added}
    for number, string in enumerate(sorted(strings), len(definition["model"]["vocab"])):
        added.append(added[0] | {"id": number, "content": string})
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    shutil.copy(hf_hub_download(TOKENIZER, "tokenizer_config.json"), folder)
    return str(folder)


def index(folder: Path, path: Path, template: str | None) -> Run:
    with tempfile.TemporaryDirectory() as index_dir, contextlib.redirect_stderr(io.StringIO()):
        settings = {"seq_length": 2**18, "tokenizer": str(folder), "chat_template": template, "index_dir": index_dir}
        source = {"path": str(path), "unused_fields": "ignore"}
        recipe = Recipe.from_dict(settings | {"sources": source, "max_bad": 0.1})
        seconds, stream = timed(lambda: Stream(recipe, indexing="all"))
        [units] = stream.shards.values()
        return seconds, np.concatenate([unit.arrays()["tokens"] for unit in units])


def write_lines(path: Path, records: Iterable[Chat]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def rates_of(rivals: dict[str, Callable[[], Run]]) -> dict[str, float]:
    """Returns millions of tokens a CPU-second."""
    rates: dict[str, list[float]] = {name: [] for name in rivals}
    for name in [*rivals] * ROUNDS:
        seconds, ids = rivals[name]()
        rates[name].append(len(ids) / 1e6 / seconds)
    return {name: statistics.median(values) for name, values in rates.items()}


def race(kind: str, chats: list[Chat], folder: Path, templates: dict[str, str | None]) -> None:
    from transformers import PreTrainedTokenizerFast

    peer = PreTrainedTokenizerFast.from_pretrained(folder, model_max_length=2**30)
    apply = partial(peer.apply_chat_template, chat_template=WITH_BLOCKS)
    compared = chats[-math.ceil(len(chats) * COMPARED_CHARACTERS / CHARACTERS) :]

    def theirs() -> Run:
        masked = partial(apply, return_assistant_tokens_mask=True)
        seconds, rows = timed(lambda: [masked(chat["messages"], tools=chat.get("tools")) for chat in compared])
        ids, mask = (np.concatenate([row[key] for row in rows]) for key in ("input_ids", "assistant_masks"))
        return seconds, np.where(mask, ids, ids | UNTRAINED)

    path = write_lines(folder / "chats.jsonl", chats)
    _, expected = theirs()
    last_chats = write_lines(folder / "last.jsonl", chats[-10 * len(compared) :])  # The later ones come from stencils.
    for template in (WITH_BLOCKS, WITHOUT_BLOCKS):
        _, ids = index(folder, last_chats, template)
        assert np.array_equal(ids[-len(expected) :], expected), "Transformers gives other ids or labels"
    texts = (SPECIAL.sub("", apply(chat["messages"], tools=chat.get("tools"), tokenize=False)) for chat in chats)
    plain_path = write_lines(folder / "plain.jsonl", ({"text": text} for text in texts))

    ours = {name: partial(index, folder, path, template) for name, template in templates.items()}
    rate = rates_of({PLAIN: partial(index, folder, plain_path, None), PEER: theirs, **ours})
    for name in templates:
        compare(f"Indexing {kind}: {name}", "M tokens/CPU-s", rate[name], PLAIN, rate[PLAIN])
    compare(f"Indexing {kind}: {BLOCKS}", "M tokens/CPU-s", rate[BLOCKS], PEER, rate[PEER])


def main() -> None:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # With more cores, helper processes would share the work.
    templates: dict[str, str | None] = {"SmolLM2's template": None, BLOCKS: WITH_BLOCKS}
    for name, stem in PUBLISHED.items():
        path = Path(os.environ.get("SERVED_TEMPLATES") or "/nonexistent", "llama.cpp", f"{stem}.jinja")
        if path.exists():
            templates[f"{name}'s template"] = path.read_text()
        else:
            print(f"SERVED_TEMPLATES has no template of {name}")

    with_tools = real_data("tool_chats.json")
    calls = published(with_tools) if with_tools else generated(300, 1)
    kinds = {
        "chats of 6 turns and 600 words": from_pages([30, 170] * 3),
        "chats of 2 turns and 70 words": from_pages([20, 50]),
        f"{'published' if with_tools else 'generated'} chats with tools": calls
        * (CHARACTERS // len(json.dumps(calls))),
        "generated agent traces of 200 turns": generated(CHARACTERS // 100_000, 50),
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        recipe = Recipe.from_dict(
            {"seq_length": 8, "tokenizer": write_tokenizer(folder, templates.values()), "sources": name}
        )
        held = load_tokenizer(recipe.index_spec()).for_indexing()  # While it is held, the Streams share it.
        assert held.slow_path(1 << 30) is None
        for kind, chats in kinds.items():
            race(kind, chats, folder, templates)


if __name__ == "__main__":
    main()
