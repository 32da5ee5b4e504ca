"""Follows the README as a new user would, on real text, and checks the rows.

    first_run.py prepare README DATA   in an environment with transformers: writes the files and the right answers
    first_run.py check                 in the install under test, in the same folder

The answers come from transformers, and from no code of ours.
"""

import json
import re
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from itertools import islice, pairwise
from pathlib import Path

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
HOW_TO_CALL = 'To call a tool, answer with {"name": <its name>, "arguments": <its arguments>}.'
NO_LABEL = -100


def blocks(language: str) -> list[str]:
    return re.findall(rf"^```{language}\n(.*?)^```", Path("README.md").read_text(), re.DOTALL | re.MULTILINE)


def turns_of(record: dict) -> list[dict[str, str]]:
    """Returns a chat with its tools as text, as the manual describes that for a template that lists none."""
    turns = []
    if tools := json.loads(record["tools"]):
        lines = ["You can call these tools:", *(json.dumps(tool, ensure_ascii=False) for tool in tools), HOW_TO_CALL]
        turns.append({"role": "system", "content": "\n".join(lines)})
    return turns + [{"role": ROLES[turn["from"]], "content": turn["value"]} for turn in record["conversations"]]


def prepare(readme: Path, data: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq
    import yaml
    from transformers import PreTrainedTokenizerFast

    shutil.copy(readme, "README.md")
    Path("recipe.yaml").write_text(blocks("yaml")[0])
    for folder in ("web", "code"):
        Path(folder).mkdir()
    shutil.copy(data / "web_text.parquet", "web")
    shutil.copy(data / "tool_chats.json", "chats.json")
    with pa.output_stream("code/c4.jsonl.zst", compression="zstd") as file:
        file.write(lines := (data / "c4.jsonl").read_bytes())

    tokenizer = PreTrainedTokenizerFast.from_pretrained(yaml.safe_load(blocks("yaml")[0])["tokenizer"])
    texts = {
        "web": pq.read_table("web/web_text.parquet")["text"].to_pylist(),
        "code": [json.loads(line)["text"] for line in lines.splitlines()],
    }
    end = tokenizer.convert_tokens_to_ids("<|endoftext|>")
    answers = {name: [[*ids, end] for ids in tokenizer(each).input_ids] for name, each in texts.items()}

    tokenizer, answers["chats"] = PreTrainedTokenizerFast.from_pretrained(CHAT_MODEL), []
    for record in json.loads(Path("chats.json").read_bytes()):
        turns = turns_of(record)
        said = "".join(turn["content"] + "<|im_end|>" for turn in turns if turn["role"] == "assistant")
        answers["chats"].append([tokenizer.apply_chat_template(turns, return_dict=False), tokenizer.encode(said)])
    Path("answers.json").write_text(json.dumps(answers))


def mmdata(*arguments: str) -> str:
    print("mmdata", *arguments, flush=True)
    command = [Path(sys.executable).with_name("mmdata"), *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=300).stdout


def segments(batch) -> list[tuple[tuple[int, int], ...]]:
    """Each token that has a label, with that label, by segment."""
    pairs = list(zip(batch.input_ids.flatten().tolist(), batch.labels.flatten().tolist(), strict=True))
    parts = (pairs[start:end] for start, end in pairwise(batch.cu_seqlens_padded.tolist()))
    return [labelled for part in parts if (labelled := tuple(pair for pair in part if pair[1] != NO_LABEL))]


def check() -> None:
    import megatron_mmdata as mm

    assert mm.__file__.startswith(sys.prefix), mm.__file__
    commands = [
        shlex.split(line, comments=True) for block in blocks("bash") for line in re.findall("^mmdata .*", block, re.M)
    ]
    assert commands, "the README has no mmdata command"
    for command in [*commands, ["mmdata", "check", "recipe.yaml"]]:
        assert mmdata(*command[1:]), command
    exec(blocks("python")[0], names := {})

    answers, recipe = json.loads(Path("answers.json").read_bytes()), mm.Recipe.load("recipe.yaml")
    web, code = (
        Counter(
            tuple(pairwise(ids[start : start + recipe.seq_length + 1]))
            for ids in answers[name]
            for start in range(0, len(ids) - 1, recipe.seq_length)
        )
        for name in ("web", "code")
    )
    rows = [row for split in ("train", "valid") for row in mm.Stream(recipe, split, once=True)]
    assert Counter(part for row in rows for part in segments(row)) == web + code, "an epoch is not the documents"
    first = [segments(row) for row in islice(mm.Stream(recipe), 100)]
    assert abs(sum(parts[0] in web for parts in first) - 100 * recipe.sources[0].weight) <= 2, "the blend is off"
    assert segments(names["batch"]) == first[0] + first[1], "the README's batch is not the first two rows"
    with mm.Loader(recipe, state=names["state"]) as resumed:
        assert segments(next(resumed)) == first[names["state"]["consumed"]], "the resume is at another row"

    chat_recipe = mmdata("init", "chats.json", "--tokenizer", CHAT_MODEL, "--seq-length", "16384")
    Path("chats.yaml").write_text(chat_recipe)
    assert "<|im_end|>" in mmdata("show", "chats.yaml", "--row", "0")
    chats = []
    for row in mm.Stream(mm.Recipe.load("chats.yaml"), once=True):
        ids, labels = row.input_ids.flatten().tolist(), row.labels.flatten().tolist()
        for start, length in zip(row.cu_seqlens_padded.tolist(), row.cu_seqlens.diff().tolist(), strict=False):
            if trained := [label for label in labels[start : start + length] if label != NO_LABEL]:
                chats.append([ids[start : start + length], trained])
    assert sorted(chats) == sorted(answers["chats"]), "the chats are not those of transformers"
    print(f"{len(rows)} rows of text and {len(chats)} chats are right.")


if __name__ == "__main__":
    prepare(*map(Path, sys.argv[2:])) if sys.argv[1] == "prepare" else check()
