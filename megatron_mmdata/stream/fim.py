"""Settles a source's fill-in-the-middle (FIM), and lends the native code a tokenizer for the words that it cuts."""

import functools
import itertools
from collections.abc import Sequence

from .. import _native
from ..encode.tokenize import delimiters_of, id_of
from ..errors import RecipeError
from ..index.catalog import Catalog
from ..plan.windows import FimRule
from ..recipe.sections import Source
from ..tokenize.base import Tokenizer, as_array
from ..tokenize.builtin import Bytes

TOKEN_FORMS = ("<fim_{}>", "<|fim_{}|>", "<fim-{}>")
SPARE_SLOTS = 6
"""The plan reserves so many slots for the tokens that two cuts inside words add. This shapes the stream."""
MIN_SEQ_LENGTH_WITH_SPARE = 16
LEAD = "\U000f0000"
"""No vocabulary merges this private-use character with what follows it."""


def cut_of(source: Source, tokenizer: Tokenizer) -> str:
    """Returns the `fim.cut` that applies to a source with `fim`. Only tokens that spell a text have characters."""
    assert source.fim
    if source.fim.cut == "characters" and not tokenizer.spells_text:
        raise RecipeError(
            f"Source {source.name!r}: `fim.cut` is characters, but the tokens of `tokenizer` {tokenizer.name!r} do not "
            "spell a text. Name the tokenizer that made the ids, or write `cut: tokens`."
        )
    return source.fim.cut or ("characters" if tokenizer.spells_text else "tokens")


def fim_rule(source: Source, catalog: Catalog) -> FimRule | None:
    """Returns a source's `fim` in ids, or None if it has none."""
    fim = source.fim
    if not fim or not fim.rate:
        return None
    tokenizer = catalog.tokenizer
    prefix = _sentinel(source, "prefix", fim.prefix, tokenizer)
    middle = _sentinel(source, "middle", fim.middle, tokenizer)
    suffix = _sentinel(source, "suffix", fim.suffix, tokenizer)
    delimiters = delimiters_of(catalog.spec, tokenizer)
    if len({prefix, middle, suffix} - {delimiters.head, delimiters.tail}) < 3:
        raise RecipeError(
            f"Source {source.name!r}: `fim` has the ids {[prefix, middle, suffix]}. Give its three tokens ids of their "
            "own, which neither begin nor end a document."
        )
    return FimRule(
        rate=round(fim.rate * 2**32),
        spm=round(fim.spm * 2**32),
        prefix=prefix,
        middle=middle,
        suffix=suffix,
        bos=-1 if delimiters.head is None else delimiters.head,
        eos=-1 if delimiters.tail is None else delimiters.tail,
        cuts_characters=cut_of(source, tokenizer) == "characters",
        spare=_spare_slots(source, tokenizer),
    )


def check_room(source: Source, tokenizer: Tokenizer, seq_length: int) -> None:
    """Raises if a source has `fim`, and rows of this length are too short for the slots that it reserves."""
    if source.fim and _spare_slots(source, tokenizer) and seq_length < MIN_SEQ_LENGTH_WITH_SPARE:
        raise RecipeError(
            f"Source {source.name!r}: `fim` needs a `seq_length` of {MIN_SEQ_LENGTH_WITH_SPARE} to cut between "
            "characters. Raise it, or write `cut: tokens`."
        )


def _spare_slots(source: Source, tokenizer: Tokenizer) -> int:
    can_grow = cut_of(source, tokenizer) == "characters" and not isinstance(tokenizer, Bytes)
    return SPARE_SLOTS if can_grow else 0


def speller_for(sources: Sequence[Source], catalog: Catalog) -> _native.Speller | None:
    """Returns what the native code needs to cut between characters, or None if none of the sources does that."""
    rules = [fim_rule(source, catalog) for source in sources]
    if not any(rule and rule.cuts_characters for rule in rules):
        return None
    tokenizer = catalog.tokenizer
    spellings = [tokenizer.bytes_of(token_id) for token_id in range(tokenizer.vocabulary.size)]
    # SentencePiece puts a space before every text, which a part that begins inside a word must not get.
    [ids] = _encode(tokenizer, ["a"])
    adds_space = b"".join(spellings[token_id] for token_id in ids) != b"a"
    return _native.Speller(spellings, functools.partial(_encode_after_lead if adds_space else _encode, tokenizer))


def _encode(tokenizer: Tokenizer, fragments: list[str]) -> list[list[int]]:
    ids, counts = tokenizer.encode(as_array(fragments))
    flat = ids.tolist()
    return [flat[start:end] for start, end in itertools.pairwise([0, *counts.cumsum().tolist()])]


def _encode_after_lead(tokenizer: Tokenizer, fragments: list[str]) -> list[list[int]]:
    """Returns the ids that the fragments have in the middle of a text."""
    lead, *led = _encode(tokenizer, [LEAD, *(LEAD + fragment for fragment in fragments)])
    return [ids[len(lead) :] for ids in led]


def _sentinel(source: Source, part: str, given: str | int | None, tokenizer: Tokenizer) -> int:
    """Returns the id that marks one part of FIM: the recipe's, or else that of the tokenizer's usual token."""
    if given is not None:
        return id_of(f"fim.{part}", given, tokenizer)
    for form in TOKEN_FORMS:
        token = form.format(part)
        if tokenizer.token_id(token) is not None:
            return id_of(f"fim.{part}", token, tokenizer)
    raise RecipeError(
        f"Source {source.name!r} has `fim`, but `tokenizer` {tokenizer.name!r} has no token such as "
        f"<fim_{part}>. Give `fim.{part}` a token or an id."
    )
