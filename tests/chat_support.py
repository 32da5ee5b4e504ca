"""TRL's chat templates, a small tokenizer for them, and chats whose words tell who said them."""

import functools
import itertools
import json
import os
import random
import re
from pathlib import Path

import numpy as np
import pytest
from tokenizer_support import KINDS

from megatron_mmdata.chat.messages import Turn
from megatron_mmdata.chat.renderer import ChatRenderer
from megatron_mmdata.encode.tokenize import ExampleTokenizer
from megatron_mmdata.examples.example import ExampleBatch
from megatron_mmdata.examples.read import chat_example
from megatron_mmdata.formats.records import Bad
from megatron_mmdata.recipe.schema import keywords
from megatron_mmdata.recipe.sections import Source
from megatron_mmdata.recipe.specs import IndexSpec
from megatron_mmdata.tokenize.load import load_tokenizer

THOROUGH = os.environ.get("MMDATA_THOROUGH") == "1"
FOLDER = Path(os.environ.get("TRL") or "/nonexistent", "trl", "chat_templates")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
needs_trl = pytest.mark.skipif(not os.environ.get("TRL"), reason="TRL, a folder with the trl package, is not set")

SAID, HEARD = re.compile(r"(?:SAID|WHY|ARG)\d+x"), re.compile(r"(?:USER|SYSTEM|RESULT)\d+x")
_PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}, "required": []}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "SYSTEM0x", "parameters": _PARAMETERS}}
    for name in ("tide", "wind")
]


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text("utf-8")


@functools.cache
def small_tokenizer():
    """The text of SmolLM2's tokenizer.json, cut down to its first 3,000 tokens."""
    settings = KINDS["byte-level"]()
    model = settings["model"]
    model["vocab"] = {token: number for token, number in model["vocab"].items() if number < 3000}
    model["merges"] = [merge for merge in model["merges"][:3000] if merge.replace(" ", "") in model["vocab"]]
    return json.dumps(settings)


TOKENS = r"<\|\w+\|?>|<\w+\|>|<｜[\w▁]+｜>|<(?:start|end)_of_\w+>|</?s>|\[/?(?:INST|TOOL_[A-Z]+)\]"  # noqa: RUF001


def write_tokenizer(folder, sources=None, pattern=TOKENS):
    """With every template's tokens. Tags such as <think> are added but not special, as usual."""
    settings, sources = json.loads(small_tokenizer()), sources or "".join(map(source_of, NAMES))
    known = {token["content"] for token in settings["added_tokens"]}
    plain = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    for number, string in enumerate([*sorted({*re.findall(pattern, sources)} - known), *plain], 3000):
        settings["added_tokens"].append(
            settings["added_tokens"][0] | {"id": number, "content": string, "special": string not in plain}
        )
    (folder / "tokenizer.json").write_text(json.dumps(settings))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    return folder


class ChatEncoder:
    """Renders and tokenizes conversations that are turns already, in two steps that a test can look between."""

    def __init__(self, spec, tokenizer):
        self._renderer = ChatRenderer(spec, tokenizer, {})
        self._tokenizer = ExampleTokenizer(spec, Source(path=("any",)), tokenizer, ())

    def sequences(self, turns, tools, own=None, in_pair=None):
        """Afterwards, `unused` has what they lack."""
        self.unused = set()
        return self._renderer.sequences(turns, tools, own, self.unused, in_pair)

    def render(self, turns, tools, own=None):
        """The whole conversation as one sequence, as in a pair."""
        [rendered] = self.sequences(turns, tools, own, "rejected")
        return rendered

    def encode(self, rendered):
        examples = [chat_example(chat, []) for chat in rendered]
        batch = ExampleBatch(examples=examples, records=range(len(examples)), record_count=len(examples))
        documents = self._tokenizer.tokenize(batch)
        sequences = np.split(documents.tokens, documents.lengths.cumsum()[:-1])
        return [Bad(documents.bad[n]) if n in documents.bad else tokens for n, tokens in enumerate(sequences)]


def encoder_for(tokenizer, template=None, train_on="assistant", **kwargs):
    keys = {"chat_template": template, "train_on": train_on, "chat_template_kwargs": keywords(kwargs, "kwargs")}
    spec = IndexSpec(tokenizer=str(tokenizer), objective="causal", folder=".", seq_length=8, **keys)
    return ChatEncoder(spec, load_tokenizer(spec))


class Oracle:
    """What Transformers makes of a chat with one template, or None if it refuses."""

    def __init__(self, tokenizer, source, **kwargs):
        self._tokenizer, self._options, self._parts = tokenizer, {"chat_template": source, **kwargs}, False
        self.has_blocks = "endgeneration" in source
        self._parts = "USER1x" not in (self.text([{"role": "user", "content": "USER1x"}], None) or "")

    def _apply(self, messages, tools, **options):
        if self._parts:
            messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
        try:
            return self._tokenizer.apply_chat_template(messages, tools=tools, **self._options, **options)
        except Exception:  # the template refuses it
            return None

    def text(self, messages, tools, prompt=False):
        return self._apply(messages, tools, tokenize=False, add_generation_prompt=prompt)

    def tokens(self, messages, tools):
        found = self._apply(messages, tools, return_assistant_tokens_mask=True)
        return found and (found["input_ids"], np.array(found["assistant_masks"], bool))


def turns_from(messages):
    own = ("role", "content", "trained")
    return [
        Turn(m["role"], [m["content"]], {k: v for k, v in m.items() if k not in own}, trained=m.get("trained"))
        for m in messages
    ]


def chat_of(script, rng=None):
    """A letter a turn: system, user, answer, with reasoning, with <think> inline, call, two calls, call with text."""
    numbers, messages = itertools.count(1), []

    def words(kind):
        if rng is None:
            return f"{kind}{next(numbers)}x"
        noise = ["", "", " ", "\n", "é中 ", ' "so" ', "assistant\n", " <b>", ". ", "\n\n", "User: "]
        return f"{rng.choice(noise)}{kind}{next(numbers)}x{rng.choice(noise)}{kind}{next(numbers)}x{rng.choice(noise)}"

    for letter in script:
        if letter in "su":
            role = {"s": "system", "u": "user"}[letter]
            messages.append({"role": role, "content": words(role.upper())})
            continue
        message = {"role": "assistant", "content": words("SAID") if letter in "arix" else ""}
        messages.append(message)
        if letter in "rC":
            message["reasoning_content"] = words("WHY")
        if letter == "i":
            message["content"] = f"<think>\n{words('WHY')}\n</think>\n\n{message['content']}"
        for name in {"c": ["tide"], "C": ["tide"], "x": ["wind"], "p": ["tide", "wind"], ".": ["tide"]}.get(letter, ()):
            call = {"id": f"call{next(numbers):05}", "type": "function"}
            call["function"] = {"name": name, "arguments": {"port": words("ARG")}}
            message.setdefault("tool_calls", []).append(call)
            if letter != ".":  # a call that ends the chat
                messages.append({"role": "tool", "content": words("RESULT"), "name": name, "tool_call_id": call["id"]})
    return messages, TOOLS if set(script) & set("cCxp.") else None


def sample_chats(count):
    chats = [chat_of(script) for script in ("ua", "suaua", "urur", "uiui", "ucaua", "suCrupa", "uxcau.", "uaau")]
    rng = random.Random(0)
    for _ in range(count):
        rounds = [["u", *rng.choices("cCxp", k=rng.choice([0, 0, 1, 2])), rng.choice("aari")] for _ in range(3)]
        chats.append(chat_of([*rng.choice(["", "s"]), *itertools.chain(*rounds[: rng.randint(1, 3)])], rng))
    return chats
