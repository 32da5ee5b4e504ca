"""Hugging Face tokenizers, loaded through `tokenizers` alone, since `transformers` takes seconds to import.

A model's folder says more than its tokenizer.json does: which token is EOS, more added tokens, and the chat templates.
This module reads those files as Transformers reads them.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import RecipeError
from ..storage.hub import ModelFiles
from .base import AddedToken, Vocabulary
from .engines import MAJOR, Engine, load_engine
from .offsets import Json
from .subwords import Subwords
from .vocab_files import esm_definition, esm_vocabulary

USUAL_TOKENS = {
    "bos": ("<s>", "<|begin_of_text|>", "<bos>", "<|startoftext|>", "[BOS]"),
    "eos": ("<|endoftext|>", "</s>", "<|end_of_text|>", "<eos>", "[EOS]", "<|eos|>", "<eod>"),
    "pad": ("[PAD]", "<pad>", "<|pad|>", "<|padding|>"),
    "cls": ("[CLS]", "<cls>", "<s>"),
    "sep": ("[SEP]", "<sep>", "</s>", "<eos>"),
    "mask": ("[MASK]", "<mask>"),
    "unk": ("[UNK]", "<unk>"),
}
"""These are looked for if no file names a role's token. Older models leave that to their class in `transformers`."""

DOCUMENT_ENDS = (*USUAL_TOKENS["eos"], "<EOS_TOKEN>", "<｜end▁of▁sentence｜>")  # noqa: RUF001
TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eot|>", "<end_of_turn>", "<|end_of_turn|>", "<|end|>", "<|return|>")
"""A chat model names one of these as its `eos_token`, though it was pretrained with one of the DOCUMENT_ENDS."""

TEKKEN_FILE = "tekken.json"
"""Some of Mistral's models, such as Voxtral, have no other file of their tokenizer."""

AMINO_ACIDS = "ACDEFGHIKLMNPQRSTVWY"
MAX_PROTEIN_VOCABULARY = 64
"""A larger vocabulary that has the letters of the amino acids is one for text."""

DeclaredToken = str | Json
"""A tokenizer_config.json gives a token as its string, or as an object with `content` and some flags."""


class HuggingFace(Subwords):
    """HuggingFace is the tokenizer of a tokenizer.json, a model's folder or a model on the Hub."""

    library_major = MAJOR

    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        self.engine, definition = _load(files)
        # A file of another name is not the tokenizer that the files beside it describe.
        is_model_folder = files.file is None or files.file.name == "tokenizer.json"
        self._declared = _changed_tokens(files, self.engine) if is_model_folder else []
        digest = _digest(definition, self._declared, self.engine)
        if self._declared:
            self.engine = load_engine(_with_added_tokens(definition, self._declared))
        super().__init__(files.name, self._read_vocabulary(), self.engine, digest)
        has_amino_acids = all(self.token_id(letter) is not None for letter in AMINO_ACIDS)
        self.reads_proteins = has_amino_acids and self.vocabulary.size <= MAX_PROTEIN_VOCABULARY

    def bos_id(self) -> int | None:
        token_id = self.added_bos()
        if token_id is None:
            token_id = self._id_of_role("bos")
        if token_id is None:
            token_id = self._files.settings("config.json").get("bos_token_id")  # GPT-2 has it only there.
        if isinstance(token_id, int) and token_id < self.vocabulary.size:
            return token_id
        return None

    def added_prefix(self) -> tuple[int, ...]:
        post_processor = self.engine.pipeline().post_processor or {}
        for step in post_processor.get("processors", [post_processor]):
            if "cls" in step:  # BERT's and RoBERTa's processors give a token and its id.
                return (int(step["cls"][1]),)
            before_text = itertools.takewhile(lambda item: "SpecialToken" in item, step.get("single", []))
            names = [item["SpecialToken"]["id"] for item in before_text]
            if names:
                return tuple(token_id for name in names for token_id in step["special_tokens"][name]["ids"])
        bos = self._id_of_role("bos") if self._settings.get("add_bos_token") else None
        return () if bos is None else (bos,)

    def document_end_id(self) -> int | None:
        special = self.special_tokens()
        own = special.get(self.vocabulary.eod_id or 0)
        if own not in DOCUMENT_ENDS and (own in TURN_ENDS or self.chat_template()):
            for token in DOCUMENT_ENDS:
                if token in special.values():
                    return self.token_id(token)
        return self.vocabulary.eod_id

    def chat_template(self) -> str | None:
        return self._templates.get("default")

    def tool_template(self) -> str | None:
        return self._templates.get("tool_use")

    def named_tokens(self) -> dict[str, str]:
        named = {"eos_token": str(self.engine.id_to_token(self.vocabulary.eod_id or 0))}
        for name, token in _named_tokens(self._files).items():
            named[name] = _string_of(token)
        return named

    def declared_tokens(self) -> list[AddedToken]:
        return self._declared

    @cached_property
    def _templates(self) -> dict[str, str]:
        """Returns the chat templates by name, from the first kind of file that has any."""
        default_path = self._files.find("chat_template.jinja")
        if default_path:
            paths = {"default": default_path, "tool_use": self._files.find("additional_chat_templates/tool_use.jinja")}
            return {name: path.read_text("utf-8-sig") for name, path in paths.items() if path}
        given = self._files.settings("chat_template.json").get("chat_template") or self._settings.get("chat_template")
        if not given and not self._files.find("tokenizer.json") and (tekken := self._files.find(TEKKEN_FILE)):
            given = _from_tekken(tekken).chat_template
        if isinstance(given, list):
            return {item["name"]: item["template"] for item in given}
        if isinstance(given, dict):
            return given
        return {"default": given} if given else {}

    @cached_property
    def _settings(self) -> Json:
        """Returns tokenizer_config.json, with its gaps filled from special_tokens_map.json."""
        config = self._files.settings("tokenizer_config.json")
        given = {key: value for key, value in config.items() if value is not None}
        return {**self._files.settings("special_tokens_map.json"), **given}

    def _id_of_role(self, role: str) -> int | None:
        """Returns the id of the token that the files name for a role, or else that of one of the USUAL_TOKENS."""
        named = self._settings.get(f"{role}_token")
        if isinstance(named, dict):
            named = named.get("content")
        if named and self.token_id(named) is not None:
            return self.token_id(named)
        # Some BPE vocabularies have "</s>" as plain text. So if there are added tokens, only those count.
        added = {token["content"]: token_id for token_id, token in self.engine.added_tokens().items()}
        for token in USUAL_TOKENS[role]:
            token_id = added.get(token) if added else self.token_id(token)
            if token_id is not None:
                return token_id
        return None

    def _read_vocabulary(self) -> Vocabulary:
        ids = {role: self._id_of_role(role) for role in ("eos", "pad", "cls", "sep", "mask")}
        eod_id = ids["sep"] if ids["eos"] is None else ids["eos"]
        if eod_id is None:
            raise RecipeError(
                f"`tokenizer` {self._files.name!r} has no end-of-document token. "
                "Name one as `eos_token` in a tokenizer_config.json beside its tokenizer.json."
            )
        unknown_id = self._id_of_role("unk")
        special_ids = set(self.special_tokens())
        special_ids.update(token_id for token_id in (*ids.values(), unknown_id) if token_id is not None)
        if unknown_id in ids.values():  # GPT-2 calls its end token unknown too.
            unknown_id = None
        return Vocabulary(
            size=self.engine.size,
            pad_id=eod_id if ids["pad"] is None else ids["pad"],
            special_ids=tuple(sorted(special_ids)),
            mask_id=ids["mask"],
            unknown_id=unknown_id,
            eod_id=eod_id,
            cls_id=ids["cls"],
            sep_id=eod_id if ids["sep"] is None else ids["sep"],
        )


def _load(files: ModelFiles) -> tuple[Engine, str]:
    """Returns the engine of the model's tokenizer.json, and the text of that file."""
    path = files.file or files.find("tokenizer.json")
    definition = ""
    try:
        definition = path.read_text("utf-8-sig") if path else _convert(files)
        return load_engine(definition), definition
    except Exception as error:  # `tokenizers` raises the base class.
        if MAJOR == 0 and re.search(r'"version"\s*:\s*"2\.', definition):
            raise RecipeError(
                f"`tokenizer`: {path} was saved by tokenizers 1.x, and 0.x is installed, which cannot read it. "
                "Use the file that it was made from, or `pip install 'tokenizers>=1'`."
            ) from error
        cause = f"{path} cannot be read" if path else f"{files.name!r} has no tokenizer.json, and none could be made"
        raise RecipeError(
            f"`tokenizer`: {cause} ({error}). Save one with `AutoTokenizer.from_pretrained(...).save_pretrained(...)`, "
            "or give the path of the model's SentencePiece file."
        ) from error


def _convert(files: ModelFiles) -> str:
    """Returns a tokenizer.json for a model that comes with only a vocab.txt, a SentencePiece file or Mistral's."""
    esm_tokens = esm_vocabulary(files)
    if esm_tokens:
        return esm_definition(esm_tokens)
    tekken = files.find(TEKKEN_FILE)
    if tekken:
        return str(_from_tekken(tekken).backend_tokenizer.to_str())
    from transformers import AutoTokenizer

    place = files.folder or files.repository
    converted = AutoTokenizer.from_pretrained(place, revision=files.revision, trust_remote_code=False)
    return converted.backend_tokenizer.to_str()


def _from_tekken(path: Path) -> Any:
    """Returns Mistral's tokenizer as one of Transformers. It has a chat template if mistral-common is installed."""
    from transformers.integrations.mistral import convert_tekken_tokenizer

    tokenizer = convert_tekken_tokenizer(str(path))
    tokenizer.add_bos_token = True  # Mistral's own tokenizer does, and the conversion forgets it.
    return tokenizer


def _digest(definition: str, declared: list[AddedToken], engine: Engine) -> str:
    """Returns a digest of all that shapes the ids of plain text. `engine` runs `definition` as it is."""
    # A special string in plain text is text, whatever its flags say.
    special_ids = engine.special_tokens().keys()
    in_plain_text = [token for token in declared if not (token["special"] and token["id"] in special_ids)]
    if in_plain_text:
        definition += json.dumps(in_plain_text)
    return hashlib.sha256(definition.encode()).hexdigest()


# Tokens that are declared outside tokenizer.json

_ROLE_KEYS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_NO_ID = -1


def _string_of(token: DeclaredToken) -> str:
    return token["content"] if isinstance(token, dict) else token


def _token_settings(files: ModelFiles) -> Json:
    """Returns the settings that declare tokens. Transformers reads special_tokens_map.json only in older folders."""
    settings = files.settings("tokenizer_config.json")
    if "added_tokens_decoder" in settings:
        return settings
    return {**settings, **files.settings("special_tokens_map.json")}


def _named_tokens(files: ModelFiles) -> dict[str, DeclaredToken]:
    """Returns the tokens that have a name, such as `eos_token`, in the order in which new ones get their ids."""
    settings = _token_settings(files)
    named = dict.fromkeys(_ROLE_KEYS)
    named.update((key, token) for key, token in settings.items() if key.endswith("_token"))
    if isinstance(settings.get("extra_special_tokens"), dict):
        named.update(settings["extra_special_tokens"])
    return {key: token for key, token in named.items() if isinstance(token, str | dict) and _string_of(token)}


def _changed_tokens(files: ModelFiles, engine: Engine) -> list[AddedToken]:
    """Returns the declared tokens that the engine lacks, or has with other flags. New ones get the next free ids."""
    present = {token["content"]: token for token in engine.added_tokens().values()}
    try:
        declared = _declared_tokens(files, present)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise RecipeError(
            f"`tokenizer`: the added or special tokens of {files.name!r} cannot be read ({error!r}). "
            "Save it again with `AutoTokenizer.from_pretrained(...).save_pretrained(...)`."
        ) from error

    changed = []
    new_count = 0
    for token in declared:
        token_id = engine.token_to_id(token["content"])
        if token_id is None:
            token_id = engine.size + new_count
            new_count += 1
        token["id"] = token_id
        if token != present.get(token["content"]):
            changed.append(token)
    return changed


def _declared_tokens(files: ModelFiles, present: Mapping[str, AddedToken]) -> list[AddedToken]:
    """Returns the added tokens of the files beside tokenizer.json, in Transformers' order, and as yet without ids."""
    settings = _token_settings(files)
    named = list(_named_tokens(files).values())
    listed = settings.get("extra_special_tokens")
    if not listed or not isinstance(listed, list):
        listed = settings.get("additional_special_tokens") or []
    special = [*named, *listed]

    numbered: dict[int, Json] = {}
    if "added_tokens_decoder" in settings:
        for token_id, token in settings["added_tokens_decoder"].items():
            numbered[int(token_id)] = token
    else:
        special_strings = set(map(_string_of, special))
        for string, token_id in files.settings("added_tokens.json").items():
            if string not in present:
                numbered[int(token_id)] = {"content": string, "special": string in special_strings}
    declared = {token["content"]: _entry(token) for _, token in sorted(numbered.items())}

    for string in map(_string_of, named):
        if string in declared:
            declared[string]["special"] = True
    for token in special:
        string = _string_of(token)
        if string not in present and string not in declared:
            flags = token if isinstance(token, dict) else {}
            declared[string] = _entry({**flags, "content": string, "special": True})
    return list(declared.values())


def _entry(token: Json) -> AddedToken:
    """Returns a declared token with the library's default for each flag that it lacks."""
    is_special = bool(token.get("special"))
    # The names of index files depend on the order of the keys.
    return AddedToken(
        content=token["content"],
        single_word=bool(token.get("single_word")),
        lstrip=bool(token.get("lstrip")),
        rstrip=bool(token.get("rstrip")),
        normalized=bool(token.get("normalized", not is_special)),
        special=is_special,
        id=_NO_ID,
    )


def _with_added_tokens(definition: str, changed: list[AddedToken]) -> str:
    """Returns the text of a tokenizer.json with these tokens added, or put in place of its own."""
    parsed = json.loads(definition)
    tokens = {token["content"]: token for token in [*(parsed.get("added_tokens") or []), *changed]}
    parsed["added_tokens"] = sorted(tokens.values(), key=lambda token: token["id"])
    return json.dumps(parsed)
