"""Turns a source's `fim` into ids."""

from ..encode.tokenize import delimiters_of, id_of
from ..errors import RecipeError
from ..index.catalog import Catalog
from ..plan.windows import FimRule
from ..recipe.sections import Source

PARTS = ("prefix", "middle", "suffix")
USUAL_SENTINELS = ("<fim_{}>", "<|fim_{}|>", "<fim-{}>")


def fim_rule(source: Source, catalog: Catalog) -> FimRule | None:
    if not (fim := source.fim) or not fim.rate:
        return None
    tokenizer, ids = catalog.tokenizer, []
    for part in PARTS:
        usual = (name for form in USUAL_SENTINELS if tokenizer.token_id(name := form.format(part)) is not None)
        if (given := getattr(fim, part)) is None and (given := next(usual, None)) is None:
            raise RecipeError(
                f"Source {source.name!r} has `fim`, but `tokenizer` {tokenizer.name!r} has no token such as "
                f"<fim_{part}>. Give `fim.{part}` a token or an id."
            )
        ids.append(id_of(f"fim.{part}", given, tokenizer))
    head, tail, _ = delimiters_of(catalog.spec, tokenizer)
    if len({*ids} - {head, tail}) < len(PARTS):
        raise RecipeError(
            f"Source {source.name!r}: `fim` has the ids {ids}. Give its three tokens ids of their own, which neither "
            "begin nor end a document."
        )
    rate, spm = round(fim.rate * 2**32), round(fim.spm * 2**32)
    return FimRule(rate, spm, ids[0], ids[1], ids[2], -1 if head is None else head, -1 if tail is None else tail)
