"""Hugging Face tokenizers, through the `tokenizers` library alone: `transformers` takes seconds to import."""

import copy
import hashlib
import json
import re
import weakref
from functools import cached_property
from typing import Any

import pyarrow as pa

from ..errors import RecipeError
from ..storage.hub import ModelFiles
from . import added_tokens, fastokens
from .base import Tokenizer, Tokens, Vocabulary
from .engines import MAJOR, Engine, load_engine
from .esm import esm_definition, esm_vocabulary

# Older models leave these to their class in `transformers`, and name them in no file.
USUAL_TOKENS = {
    "eos": ("<|endoftext|>", "</s>", "<|end_of_text|>", "<eos>", "[EOS]", "<|eos|>", "<eod>"),
    "pad": ("[PAD]", "<pad>", "<|pad|>", "<|padding|>"),
    "cls": ("[CLS]", "<cls>", "<s>"),
    "sep": ("[SEP]", "<sep>", "</s>", "<eos>"),
    "mask": ("[MASK]", "<mask>"),
    "unk": ("[UNK]", "<unk>"),
}
USUAL_BOS = ("<s>", "<|begin_of_text|>", "<bos>", "<|startoftext|>", "[BOS]")


class HuggingFace(Tokenizer):
    reads_text = True
    library_major = MAJOR

    def __init__(self, files: ModelFiles) -> None:
        self.files = files
        self.engine, definition = _load(files)
        own_folder = files.file is None or files.file.name == "tokenizer.json"
        self._changes = added_tokens.changes(files, self.engine) if own_folder else []
        special = self.engine.special_tokens()
        # A special string in plain text is text, whatever its flags say.
        in_text = [entry for entry in self._changes if not (entry["special"] and entry["id"] in special)]
        self._digest = hashlib.sha256((definition + (json.dumps(in_text) if in_text else "")).encode()).hexdigest()
        if self._changes:
            self.engine = load_engine(added_tokens.with_changes(definition, self._changes))
        self._fast: weakref.ref[HuggingFace] | None = None
        super().__init__(files.name, self._read_vocabulary())

    @cached_property
    def settings(self) -> dict[str, Any]:
        named = {key: value for key, value in self.files.settings("tokenizer_config.json").items() if value is not None}
        return self.files.settings("special_tokens_map.json") | named

    def content(self) -> str:
        return self._digest

    def encode(self, strings: pa.LargeStringArray) -> Tokens:
        return self.engine.encode(strings)

    def for_indexing(self) -> Tokenizer:
        if isinstance(self.engine, fastokens.FastEngine) or not fastokens.is_wanted():
            return self
        if not (fast := self._fast and self._fast()):
            fast = copy.copy(self)
            fast.engine = fastokens.FastEngine(self.engine, self.name)
            self._fast = weakref.ref(fast)  # sources share it, and its tables go with the last of them
        return fast

    def special_id(self, token: str) -> int | None:
        number = self.engine.token_to_id(token)
        return number if number in self.vocabulary.special_ids else None

    def token_id(self, token: str) -> int | None:
        return self.engine.token_to_id(token)

    def letters(self) -> dict[str, int]:
        return {token: number for number in range(self.vocabulary.size) if (token := self.engine.id_to_token(number))}

    def bos_id(self) -> int | None:
        if (found := self.added_bos()) is None and (found := self._id_of("bos")) is None:
            found = self.files.settings("config.json").get("bos_token_id")  # as GPT-2 has it
        return found if isinstance(found, int) and found < self.vocabulary.size else None

    def added_bos(self) -> int | None:
        outer = self.engine.settings["post_processor"] or {}
        for step in outer.get("processors", [outer]):
            if "cls" in step:
                return int(step["cls"][1])
            if first := step.get("single", [{}])[0].get("SpecialToken"):
                return int(step["special_tokens"][first["id"]]["ids"][0])
        return self._id_of("bos") if self.settings.get("add_bos_token") else None

    def end_of_text(self) -> str | None:
        special = self.engine.special_tokens()
        if special.get(self.vocabulary.eod_id or 0) in USUAL_TOKENS["eos"]:
            return None
        other = next((token for token in USUAL_TOKENS["eos"] if token in special.values()), None)
        return other if other and self.chat_template() else None

    def chat_template(self) -> str | None:
        return self._templates.get("default")

    def tool_template(self) -> str | None:
        return self._templates.get("tool_use")

    @cached_property
    def _templates(self) -> dict[str, str]:
        if default := self.files.find("chat_template.jinja"):
            paths = {"default": default, "tool_use": self.files.find("additional_chat_templates/tool_use.jinja")}
            return {name: path.read_text("utf-8-sig") for name, path in paths.items() if path}
        found = self.files.settings("chat_template.json").get("chat_template") or self.settings.get("chat_template")
        if isinstance(found, list):
            return {each["name"]: each["template"] for each in found}
        return found if isinstance(found, dict) else {"default": found} if found else {}

    def declared_tokens(self) -> list[dict[str, Any]]:
        return self._changes

    def named_tokens(self) -> dict[str, str]:
        named = {key: added_tokens.string_of(token) for key, token in added_tokens.named_tokens(self.files).items()}
        return {"eos_token": str(self.engine.id_to_token(self.vocabulary.eod_id or 0))} | named

    def text_engine(self) -> Engine:
        return self.engine

    def _named_token(self, role: str) -> str | None:
        token = self.settings.get(f"{role}_token")
        return token.get("content") if isinstance(token, dict) else token

    def _id_of(self, role: str) -> int | None:
        named = self._named_token(role)
        if named and (found := self.engine.token_to_id(named)) is not None:
            return found
        added = {token.content: number for number, token in self.engine.added_tokens().items()}
        # BPE has "</s>" as plain text in some vocabularies; there only a declared token counts.
        lookup = added.get if added else self.engine.token_to_id
        return next(
            (found for token in USUAL_TOKENS.get(role, USUAL_BOS) if (found := lookup(token)) is not None), None
        )

    def _read_vocabulary(self) -> Vocabulary:
        ids = {role: self._id_of(role) for role in USUAL_TOKENS}
        eod = ids["sep"] if ids["eos"] is None else ids["eos"]
        if eod is None:
            raise RecipeError(
                f"`tokenizer` {self.files.name!r} has no end-of-document token. "
                "Name one as `eos_token` in a tokenizer_config.json beside its tokenizer.json."
            )
        special = set(self.engine.special_tokens())
        special.update(number for number in ids.values() if number is not None)
        unknown = ids.pop("unk")
        return Vocabulary(
            size=self.engine.size,
            pad_id=eod if ids["pad"] is None else ids["pad"],
            special_ids=tuple(sorted(special)),
            mask_id=ids["mask"],
            unknown_id=None if unknown in ids.values() else unknown,  # GPT-2 calls its end token unknown too
            eod_id=eod,
            cls_id=ids["cls"],
            sep_id=eod if ids["sep"] is None else ids["sep"],
        )


def _load(files: ModelFiles) -> tuple[Engine, str]:
    path = files.file or files.find("tokenizer.json")
    definition = ""
    try:
        definition = path.read_text("utf-8-sig") if path else _convert(files)
        return load_engine(definition), definition
    except Exception as error:  # `tokenizers` raises the base class
        if not MAJOR and re.search(r'"version"\s*:\s*"2\.', definition):
            raise RecipeError(
                f"`tokenizer`: {path} was saved by tokenizers 1.x, and 0.x is installed, which cannot read it. "
                "Use the file that it was made from, or `pip install 'tokenizers>=1'`."
            ) from error
        cause = f"{path} cannot be read" if path else f"{files.name!r} has no tokenizer.json, and none could be made"
        raise RecipeError(
            f"`tokenizer`: {cause} ({error}). Save one with `AutoTokenizer.from_pretrained(...).save_pretrained(...)`."
        ) from error


def _convert(files: ModelFiles) -> str:
    """For models that come with a vocab.txt or a SentencePiece file only."""
    if tokens := esm_vocabulary(files):
        return esm_definition(tokens)
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(files.folder or files.name, trust_remote_code=False).backend_tokenizer.to_str()
