"""Settles a source's fill-in-the-middle (FIM): its tokens, and where it cuts."""

from ..encode.tokenize import delimiters_of, id_of
from ..errors import RecipeError
from ..index.catalog import Catalog
from ..plan.windows import FimRule
from ..recipe.sections import Source
from ..tokenize.base import Tokenizer

TOKEN_FORMS = ("<fim_{}>", "<|fim_{}|>", "<fim-{}>")
SPARE_SLOTS = 6
"""The plan reserves so many slots for the tokens that two cuts inside words add. This shapes the stream."""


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
    )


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
