"""Tokenizes conversations, and marks all but the assistant's turns as untrained."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from ..errors import RecipeError
from ..formats.records import Bad
from ..recipe import Recipe
from .messages import Turn
from .template import Template
from .tokenizer import UNTRAINED, Tokenizer

HIDDEN = 0xF0000
"""A special string in a user's text has its first character moved here, to a private plane, until it is tokenized."""


def template_source(recipe: Recipe, tokenizer: Tokenizer) -> str | None:
    """The recipe's, else the tokenizer's."""
    if (given := recipe.chat_template) is None or "{" in given:
        return given or tokenizer.chat_template()
    try:
        with open(recipe.locate(given), encoding="utf-8-sig") as file:
            return file.read()
    except (OSError, UnicodeError) as error:
        raise RecipeError(f"`chat_template` cannot be read ({error}). Give a file, or the Jinja itself.") from None


class ChatEncoder:
    def __init__(self, recipe: Recipe, tokenizer: Tokenizer, placeholders: Mapping[str, int]) -> None:
        """`placeholders` is each kind of media's id."""
        source = template_source(recipe, tokenizer)
        if recipe.objective != "causal" or not tokenizer.reads_text or tokenizer.always_framed:
            raise RecipeError("Conversations need `objective: causal` and a `tokenizer` for text. Change the recipe.")
        if source is None:
            raise RecipeError(
                f"`tokenizer` {tokenizer.name!r} has no chat template. Add `chat_template` to the recipe."
            )
        self._text_engine = tokenizer.text_engine()
        self._engine = tokenizers.Tokenizer.from_str(self._text_engine.to_str())
        self._engine.encode_special_tokens = False
        special = {n: token.content for n, token in self._engine.get_added_tokens_decoder().items() if token.special}
        marks = {kind: special.get(number, f"<{kind}>") for kind, number in placeholders.items()}
        self._engine.add_special_tokens([mark for mark in marks.values() if mark not in special.values()])
        self._mark_ids = {self._engine.token_to_id(marks[kind]): number for kind, number in placeholders.items()}
        strings = sorted({*special.values(), *marks.values()}, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, strings)))
        self._special_ids = {*special, *self._mark_ids}
        self._unhide = {HIDDEN + ord(string[0]) % 0xFFFE: string[0] for string in strings}
        self._hidden = re.compile(f"[{''.join(map(chr, self._unhide))}]")
        self._template = Template(source, tokenizer.named_tokens(), marks, self._special)

    def render(self, turns: Sequence[Turn], tools: Any) -> tuple[str, list[tuple[int, int]]]:
        hidden = [
            replace(turn, parts=self._hide(turn.parts), extras=self._hide(turn.extras), call=self._hide(turn.call))
            for turn in turns
        ]
        text, spans = self._template.render(hidden, self._hide(tools))
        try:
            text.encode()
        except UnicodeError as error:
            raise Bad(f"it is not valid UTF-8 ({error})") from None
        return text, spans

    def encode(self, rendered: Sequence[tuple[str, list[tuple[int, int]]]]) -> list[NDArray[np.uint32] | Bad]:
        """Media is one untrained placeholder each."""
        encodings = self._engine.encode_batch([text for text, _ in rendered], add_special_tokens=False)
        return [self._tokens(*each, encoding) for each, encoding in zip(rendered, encodings, strict=True)]

    def _tokens(self, text: str, spans: list[tuple[int, int]], encoding: Any) -> NDArray[np.uint32] | Bad:
        ids, offsets = encoding.ids, encoding.offsets
        if self._hidden.search(text):
            ids, offsets = self._revealed(text, ids, offsets)
        numbers, places = np.array(ids, np.uint32), np.array(offsets, np.int64).reshape(-1, 2)
        trained = np.zeros(len(numbers), bool)
        for start, end in spans:  # some tokenizers give a space no width
            trained |= (places[:, 0] < end) & ((places[:, 1] > start) | (places[:, 0] >= start))
        tokens = np.where(trained, numbers, numbers | UNTRAINED).astype(np.uint32)
        for mark, placeholder in self._mark_ids.items():
            if mark != placeholder and placeholder not in self._mark_ids and (numbers == placeholder).any():
                return Bad(f"its text has the id {placeholder}, which is kept for placeholders")
            tokens[numbers == mark] = placeholder | UNTRAINED
        return tokens if (tokens[1:] < UNTRAINED).any() else Bad("it has no turn by the assistant to train on")

    def _hide(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._special.sub(lambda found: chr(HIDDEN + ord(found[0][0]) % 0xFFFE) + found[0][1:], value)
        if isinstance(value, dict):
            return {self._hide(key): self._hide(item) for key, item in value.items()}
        return [self._hide(item) for item in value] if isinstance(value, list) else value

    def _revealed(self, text: str, ids: list[int], offsets: list[tuple[int, int]]) -> tuple[list[int], list[Any]]:
        """Tokenizes again, as plain text, each stretch between the template's special tokens that hides a string."""
        new_ids: list[int] = []
        new_offsets: list[Any] = []
        first = 0
        for stop in [*(n for n, number in enumerate(ids) if number in self._special_ids), len(ids)]:
            start, end = offsets[first - 1][1] if first else 0, offsets[stop][0] if stop < len(ids) else len(text)
            if self._hidden.search(text, start, end):
                plain = self._text_engine.encode(text[start:end].translate(self._unhide), add_special_tokens=False)
                new_ids += plain.ids
                new_offsets += [(start + left, start + right) for left, right in plain.offsets]
                first = stop
            new_ids += ids[first : stop + 1]
            new_offsets += offsets[first : stop + 1]
            first = stop + 1
        return new_ids, new_offsets
