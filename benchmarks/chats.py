"""Indexing conversations with tool calls, beside Transformers' `apply_chat_template` with an assistant mask.

Ours is all of opening a Stream: reading the JSON Lines, rendering, tokenizing, finding the labels and writing the
index. Transformers gets messages that are already in memory, and a template with generation blocks, which it needs.
Each run passes over the chats once in a new process, after a few others have loaded the tokenizer and the template.
"""

import contextlib
import io
import json
import os
import random
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from measure import compare, in_new_process, real_data, table
from numpy.typing import NDArray
from tokenizing import timed

from megatron_mmdata import Recipe, Stream
from megatron_mmdata.tokenize import fastokens
from megatron_mmdata.tokenize.base import UNTRAINED
from megatron_mmdata.tokenize.load import load_tokenizer

ROUNDS = 3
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
WARMING = {
    "messages": [{"role": "user", "content": "What is <|im_end|>?"}, {"role": "assistant", "content": "A token."}]
}
"""Its special string takes the path with offsets, which loads a second copy of the tokenizer."""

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


def from_pages(path: Path) -> list[Chat]:
    """A web page's first line is the question, and the rest is the answer."""
    pages = (page.split("\n") for page in pq.read_table(path)["text"].to_pylist())
    turns = ([("user", lines[0]), ("assistant", "\n".join(lines[1:]))] for lines in pages if len(lines) > 1)
    return [{"messages": [{"role": r, "content": text} for r, text in each], "tools": None} for each in turns]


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


def theirs(chats: list[Chat]) -> Run:
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast.from_pretrained(TOKENIZER, model_max_length=2**30)
    apply = partial(tokenizer.apply_chat_template, chat_template=WITH_BLOCKS, return_assistant_tokens_mask=True)
    apply(WARMING["messages"])
    seconds, rows = timed(lambda: [apply(chat["messages"], tools=chat["tools"]) for chat in chats])
    ids, mask = (np.concatenate([row[key] for row in rows]) for key in ("input_ids", "assistant_masks"))
    return seconds, np.where(mask, ids, ids | UNTRAINED)


def ours(chats: list[Chat], template: str, fast: bool = True) -> Run:
    os.environ[fastokens.SWITCH] = str(int(fast))
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):

        def recipe(name: str, records: list[Chat]) -> Recipe:
            Path(folder, name).write_text("".join(json.dumps(record) + "\n" for record in records))
            settings = {"seq_length": 2**18, "tokenizer": TOKENIZER, "sources": name, "chat_template": template}
            return Recipe.from_dict(settings, folder=folder)

        first, measured = recipe("first.jsonl", [WARMING, *generated(1, 1)]), recipe("chats.jsonl", chats)
        plain = load_tokenizer(first.index_spec())
        held = plain.for_indexing()  # while both are held, the Streams share them
        if fast:  # it loads once it has seen so much text, here of one word
            held.encode(pa.array([" a" * 64] * (fastokens.WORTH_LOADING_BYTES // 128), pa.large_string()))
        Stream(first)
        seconds, stream = timed(lambda: Stream(measured))
        assert stream.catalog.tokenizer is plain, "loading the tokenizer was timed too"
        [[shard]] = stream.shards.values()
        return seconds, shard.arrays()["tokens"].copy()


def race(rivals: dict[str, Any], chats: list[Chat]) -> dict[str, float]:
    """Millions of tokens a CPU-second. All must give the ids and labels of the first."""
    runs: dict[str, list[Run]] = {name: [] for name in rivals}
    for name in [*rivals] * ROUNDS:
        runs[name].append(in_new_process(rivals[name], chats))
    expected = next(iter(runs.values()))[0][1]
    for name, results in runs.items():
        assert all(np.array_equal(ids, expected) for _, ids in results), f"{name} gave other ids or labels"
    return {name: len(expected) / 1e6 / statistics.median(seconds for seconds, _ in runs[name]) for name in runs}


def main() -> None:
    os.environ.pop(fastokens.SWITCH, None)
    assert fastokens.is_wanted(), f"this needs fastokens {fastokens.VERSION}: install the extra `fast`"
    with_tools, pages = real_data("tool_chats.json"), real_data("web_text.parquet")
    sets = {
        "short chats with tools": published(with_tools) if with_tools else [],
        "chats of web text": from_pages(pages) if pages else [],
        "generated agent traces of 200 turns": generated(50, 50),
    }
    peer, stock = "`apply_chat_template`", partial(ours, template=WITHOUT_BLOCKS)
    rivals = {
        "generation blocks, fastokens": partial(ours, template=WITH_BLOCKS),
        "no blocks, fastokens": stock,
        "no blocks, tokenizers alone": partial(stock, fast=False),
    }
    for kind, chats in sets.items():
        if not chats:
            print(f"MMDATA_REAL_DATA has no {kind}")
            continue
        rate = race({peer: theirs, **rivals}, chats)
        for name in rivals:
            compare(f"Indexing {len(chats)} {kind}: {name}", "M tokens/CPU-s", rate[name], peer, rate[peer])

    rows = []
    for turns in (8, 64, 512, 2048):
        rate = race({"ours": stock}, generated(8192 // turns, turns // 4))
        rows.append([str(turns), f"{rate['ours']:.2f}"])
    table("Indexing 8,192 generated turns, in chats of different lengths", ["turns in a chat", "M tokens/CPU-s"], rows)


if __name__ == "__main__":
    main()
