"""The ids that go before and after a document's text."""

from typing import NamedTuple

from ..errors import RecipeError, shown
from ..recipe.specs import IndexSpec
from ..tokenize.base import Tokenizer


class Frame(NamedTuple):
    head: int | None
    tail: int | None
    is_kept: bool
    """Whether they are CLS and SEP, which a document keeps if it is cut."""


def frame_of(spec: IndexSpec, tokenizer: Tokenizer) -> Frame:
    vocabulary, has_cls = tokenizer.vocabulary, spec.objective == "mlm" or tokenizer.always_adds_cls_sep
    usual = head, tail = (vocabulary.cls_id, vocabulary.sep_id) if has_cls else (None, vocabulary.eod_id)
    if spec.bos is None and spec.processor_adds_bos and head is None:
        head = tokenizer.bos_id()
    if spec.bos is not None and spec.objective == "causal":
        head = _chosen("bos", spec.bos, tokenizer.bos_id() if spec.bos is True else None, tokenizer)
    if spec.eos is not None:
        tail = _chosen("eos", spec.eos, tail, tokenizer)
    return Frame(head, tail, has_cls and head is not None and (head, tail) == usual)


def id_of(key: str, token: str | int, tokenizer: Tokenizer) -> int:
    """Of the token or the id that a recipe's `key` gives."""
    if (found := tokenizer.token_id(token) if isinstance(token, str) else token) is None:
        raise RecipeError(
            f"`{key}` is {shown(token)}, which is no single token of `tokenizer` {tokenizer.name!r}. "
            "Give one of its tokens, or an id."
        )
    if found >= (size := tokenizer.vocabulary.size):
        raise RecipeError(
            f"`{key}` is {found}, outside the vocabulary (0 to {size - 1}). Use an id that the model has."
        )
    return found


def _chosen(key: str, given: bool | str | int, own: int | None, tokenizer: Tokenizer) -> int | None:
    if not isinstance(given, bool):
        return id_of(key, given, tokenizer)
    if given and own is None:
        raise RecipeError(
            f"`{key}` is true, but `tokenizer` {tokenizer.name!r} names no {key.upper()} token. Give a token or an id."
        )
    return own if given else None
