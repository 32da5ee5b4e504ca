"""Renders and tokenizes conversations, and marks the tokens that are no labels."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..chat.renderer import ChatRenderer, RenderedChat
from ..formats.records import Bad
from ..media.base import Modality
from ..recipe.specs import IndexSpec
from ..tokenize.base import UNTRAINED, Tokenizer
from .marked import MarkedText, Rendered


class ChatEncoder:
    def __init__(self, spec: IndexSpec, tokenizer: Tokenizer, media: Sequence[Modality]) -> None:
        if not tokenizer.reads_special_strings:
            ChatRenderer(spec, tokenizer, {})  # It says why not.
        self.marked = MarkedText(tokenizer, media)
        self.render = ChatRenderer(spec, tokenizer, self.marked.marks).render
        self._bos = tokenizer.bos_id() if spec.processor_adds_bos else None

    def encode(self, rendered: Sequence[Rendered | RenderedChat]) -> list[NDArray[np.uint32] | Bad]:
        """Media is one untrained placeholder each."""
        plain = [Rendered(each.text, each.spans) for each in rendered]
        return [each if isinstance(each, Bad) else self._checked(each) for each in self.marked.encode(plain)]

    def _checked(self, tokens: NDArray[np.uint32]) -> NDArray[np.uint32] | Bad:
        if self._bos is not None and len(tokens) and tokens[0] & (UNTRAINED - 1) != self._bos:
            tokens = np.insert(tokens, 0, self._bos | UNTRAINED)
        return tokens if (tokens[1:] < UNTRAINED).any() else Bad("it has no turn by the assistant to train on")
