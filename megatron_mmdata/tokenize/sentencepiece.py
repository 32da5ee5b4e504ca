"""A bare SentencePiece model, such as Llama 2's tokenizer.model, with the ids of the `sentencepiece` library.

Those are the ids that Megatron's SentencePieceTokenizer gives. Transformers' conversion of the file gives others for
some texts, such as one that starts with a space.
"""

import copy
import hashlib
import itertools
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa

from ..errors import RecipeError
from ..storage.hub import ModelFiles
from .base import AddedToken, Alignment, Span, Tokens, Vocabulary, any_of, special_entry
from .engines import Engine, Merges
from .huggingface import TEKKEN_FILE, USUAL_TOKENS
from .offsets import Json, OffsetAlignment, Pipeline
from .patterns import Unsupported
from .subwords import Subwords

MODEL_FILE = "tokenizer.model"
SPACE = "\u2581"
"""SentencePiece writes a space as this character."""
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
"""These are the types of piece."""
MAX_MODEL_BYTES = 1 << 28
TIKTOKEN_LINE = re.compile(rb"(\xef\xbb\xbf)?[A-Za-z0-9+/]+=* \d+\r?\n")


def bare_model(files: ModelFiles) -> Path | None:
    """Returns the SentencePiece file, unless the tokenizer is one that Transformers defines."""
    if files.file is not None:
        with open(files.file, "rb") as file:
            start = file.read(1024)
        # A model starts with a line feed and the length of its first piece.
        is_json = files.file.suffix == ".json" or re.match(rb'(\xef\xbb\xbf)?\s*\{\s*"', start)
        return None if is_json else files.file
    if any(map(files.find, ("tokenizer.json", "tokenizer_config.json", "config.json", TEKKEN_FILE))):
        return None
    return files.find(MODEL_FILE)


class SentencePiece(Subwords):
    """SentencePiece is the tokenizer of a model file. As in Megatron, it puts no BOS before a text unless asked."""

    def __init__(self, name: str, path: Path) -> None:
        engine = _load(path)
        processor = engine.native
        if processor.eos_id() < 0:
            raise RecipeError(f"`tokenizer` {name!r} has no end-of-document token. Train one that has an `eos_id`.")
        symbols = {token["content"]: token_id for token_id, token in engine.added_tokens().items()}
        roles = {
            role: next((symbols[token] for token in USUAL_TOKENS[role] if token in symbols), None)
            for role in ("cls", "sep", "mask")
        }
        special_ids = {*engine.special_tokens(), processor.unk_id(), *roles.values()}
        vocabulary = Vocabulary(
            size=engine.size,
            pad_id=processor.pad_id() if processor.pad_id() >= 0 else processor.eos_id(),
            special_ids=tuple(sorted(token_id for token_id in special_ids if token_id is not None)),
            mask_id=roles["mask"],
            unknown_id=processor.unk_id(),
            eod_id=processor.eos_id(),
            cls_id=roles["cls"],
            sep_id=processor.eos_id() if roles["sep"] is None else roles["sep"],
        )
        super().__init__(name, vocabulary, engine, hashlib.sha256(engine.serialized).hexdigest())

    def bos_id(self) -> int | None:
        token_id = self.engine.native.bos_id()
        return token_id if token_id >= 0 else None

    def named_tokens(self) -> dict[str, str]:
        ids = {role: getattr(self.engine.native, f"{role}_id")() for role in ("bos", "eos", "unk", "pad")}
        return {f"{role}_token": str(self.engine.id_to_token(number)) for role, number in ids.items() if number >= 0}


def _load(path: Path) -> "_SentencePieceEngine":
    with open(path, "rb") as file:
        serialized = file.read(MAX_MODEL_BYTES)
    if TIKTOKEN_LINE.match(serialized):
        raise RecipeError(
            f"`tokenizer`: {path} is a tiktoken file, as Llama 3 has, and no SentencePiece model. It lacks the rule "
            "for splitting text and the special tokens. Give the model's tokenizer.json, or its name on the Hub, such "
            "as meta-llama/Llama-3.1-8B. With Megatron's flags, that is `--tokenizer-type HuggingFaceTokenizer`."
        )
    if serialized.startswith(b"version https://git-lfs"):
        raise RecipeError(f"`tokenizer`: {path} is only a pointer of Git LFS. Fetch the file with `git lfs pull`.")
    try:
        return _SentencePieceEngine(serialized)
    except (RuntimeError, OSError, ValueError) as error:
        raise RecipeError(
            f"`tokenizer`: {path} cannot be read as a tokenizer.json or as a SentencePiece model ({error}). "
            "Give one of those, or fetch the file again."
        ) from error


class _SentencePieceEngine(Engine):
    """This Engine runs the `sentencepiece` library. Its special tokens are the control pieces, such as </s>."""

    normalizes_tokens = False

    def __init__(self, serialized: bytes) -> None:
        from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

        self.serialized = serialized
        self.native = SentencePieceProcessor()
        self.native.LoadFromSerializedProto(serialized)
        self._proto = sentencepiece_model_pb2.ModelProto.FromString(self.native.serialized_model_proto())
        self.size = len(self._proto.pieces)
        self._added: dict[int, AddedToken] = {}
        for token_id, piece in enumerate(self._proto.pieces):
            if piece.type in (CONTROL, USER_DEFINED):
                is_control = piece.type == CONTROL
                self._added[token_id] = special_entry(piece.piece, token_id)
                self._added[token_id].update({"special": is_control, "normalized": not is_control})

    def pipeline(self) -> Pipeline:
        spec = self._proto.normalizer_spec
        steps: list[Json] = []
        if spec.precompiled_charsmap or spec.remove_extra_whitespaces or not spec.escape_whitespaces:
            steps.append({"type": spec.name if spec.precompiled_charsmap else "remove_extra_whitespaces"})
        if spec.add_dummy_prefix:
            at_end = self._proto.trainer_spec.treat_whitespace_as_suffix
            steps.append({"type": "treat_whitespace_as_suffix"} if at_end else {"type": "Prepend", "prepend": SPACE})
        steps.append({"type": "Replace", "pattern": {"String": " "}, "content": SPACE})
        return Pipeline({"type": "Sequence", "normalizers": steps}, None, None)

    def settings(self) -> Json:
        trainer = self._proto.trainer_spec
        kind = "BPE" if trainer.model_type == trainer.BPE else trainer.ModelType.Name(trainer.model_type).title()
        model = {"type": kind, "byte_fallback": trainer.byte_fallback}
        return {"normalizer": self.pipeline().normalizer, "model": model}

    def merges(self) -> Merges:
        """Returns every way to make a piece of two others. The library merges by the score of the result."""
        pieces = self._proto.pieces
        ids = {piece.piece: token_id for token_id, piece in enumerate(pieces)}
        scores = {piece.piece: piece.score for piece in pieces if piece.type == NORMAL}
        if any(piece.type == UNUSED for piece in pieces) or not ids.keys() >= set("".join(scores)):
            raise Unsupported("its merges go through pieces that it does not use")
        rank_of_score = {score: rank for rank, score in enumerate(sorted(set(scores.values()), reverse=True))}
        pairs = []
        ranks = []
        for token, score in scores.items():
            for cut in range(1, len(token)):
                if token[:cut] in scores and token[cut:] in scores:
                    pairs.append((token[:cut], token[cut:]))
                    ranks.append(rank_of_score[score])
        return Merges(ids, pairs, ranks)

    def added_tokens(self) -> dict[int, AddedToken]:
        return self._added

    def matching_special(self, extra: Sequence[str]) -> Engine:
        matching = copy.copy(self)
        matching.special_as_text = False
        matching._added = dict(self._added)
        for cached in ("_special", "byte_length_aligner"):
            vars(matching).pop(cached, None)
        for string in extra:
            token_id = matching.token_to_id(string)
            if token_id is None:
                token_id = matching.size
                matching.size += 1
            matching._added[token_id] = special_entry(string, token_id)
        return matching

    def token_to_id(self, token: str) -> int | None:
        token_id = self.native.piece_to_id(token)
        if self.native.id_to_piece(token_id) == token:
            return token_id
        return next((number for number, added in self._added.items() if added["content"] == token), None)

    def id_to_token(self, token_id: int) -> str | None:
        if token_id in self._added:
            return self._added[token_id]["content"]
        return self.native.id_to_piece(token_id) if 0 <= token_id < self.size else None

    def decode(self, ids: Sequence[int]) -> str:
        special = self.special_tokens()
        known = (int(token_id) for token_id in ids if token_id < self.size)
        parts = []
        for is_special, group in itertools.groupby(known, special.__contains__):
            run = list(group)
            parts.append("".join(map(special.__getitem__, run)) if is_special else self.native.decode(run))
        return "".join(parts)

    def encode_whole(self, strings: pa.LargeStringArray) -> Tokens:
        rows = []
        for text in strings.to_pylist():
            row: list[int] = []
            for (start, end), special_id in self._stretches(text):
                row += self.native.encode(text[start:end]) if special_id is None else [special_id]
            rows.append(row)
        counts = np.fromiter(map(len, rows), np.int64, len(rows))
        return np.fromiter(itertools.chain.from_iterable(rows), np.uint32, int(counts.sum())), counts

    def align_whole(self, texts: Sequence[str]) -> list[Alignment]:
        return [self._align(text) for text in texts]

    def _align(self, text: str) -> Alignment:
        from sentencepiece.sentencepiece_pb2 import SentencePieceText

        ids = []
        spans = []
        for (start, end), special_id in self._stretches(text):
            if special_id is not None:
                ids.append(special_id)
                spans.append((start, end))
                continue
            data = text[start:end].encode()
            is_character_start = np.frombuffer(data + b" ", np.uint8) & 0xC0 != 0x80
            position_of_byte = (start - 1 + is_character_start.cumsum()).tolist()
            for piece in SentencePieceText.FromString(self.native.encode(data, out_type="serialized_proto")).pieces:
                ids.append(piece.id)
                spans.append((position_of_byte[piece.begin], position_of_byte[piece.end]))
        return OffsetAlignment(ids, spans, list(self._special[1].values()))

    def _stretches(self, text: str) -> Iterator[tuple[Span, int | None]]:
        """Yields the special tokens of a text with their ids, and the stretches between, each a text of its own."""
        pattern, ids = self._special
        position = 0
        for match in pattern.finditer(text) if ids else ():
            yield (position, match.start()), None
            yield match.span(), ids[match[0]]
            position = match.end()
        yield (position, len(text)), None

    @cached_property
    def _special(self) -> tuple[re.Pattern[str], dict[str, int]]:
        """Returns the pattern of the special strings that are tokens in a text, and their ids."""
        ids = {} if self.special_as_text else {string: number for number, string in self.special_tokens().items()}
        return any_of(ids), ids
