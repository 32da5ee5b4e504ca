"""Which token stands for the same bases on the other strand."""

import numpy as np
from numpy.typing import NDArray

from ..errors import RecipeError
from .base import Tokenizer

NO_COMPLEMENT = 2**32 - 1
BASES, OTHERS = "ACGTRYKMBVDHSWN", "TGCAYRMKVBHDSWN"  # with IUPAC's codes for uncertain ones


def complements_of(tokenizer: Tokenizer) -> NDArray[np.uint32]:
    """By id. A special token is its own complement."""
    ids = tokenizer.letters()
    is_rna = not any("T" in token for token in ids)
    bases, others = (each.replace("T", "U") if is_rna else each for each in (BASES, OTHERS))
    pairs = str.maketrans(bases + bases.lower(), others + others.lower())
    plain = [token for token in ids if set(token) <= set(bases[:4])]
    lacking = next((token for token in plain if token.translate(pairs)[::-1] not in ids), None)
    if not plain or lacking:
        cause = f"has a token for {lacking} and none for its reverse complement" if plain else "has no tokens for bases"
        raise RecipeError(
            f"A source has `reverse_complement`, but `tokenizer` {tokenizer.name!r} {cause}. Use `dna`, `codon` or "
            "another of single bases or k-mers, or write a `transform`."
        )
    table = np.full(tokenizer.vocabulary.size, NO_COMPLEMENT, np.uint32)
    for token, number in ids.items():
        if set(map(ord, token)) <= pairs.keys():
            table[number] = ids.get(token.translate(pairs)[::-1], NO_COMPLEMENT)
    table[list(tokenizer.vocabulary.special_ids)] = tokenizer.vocabulary.special_ids
    return table
