"""Which tokenizer a recipe names. A new built-in one is one class and one line here."""

import os
import weakref
from collections.abc import Callable

from ..errors import RecipeError
from ..recipe.schema import suggestion
from ..recipe.sections import Ids
from ..recipe.specs import IndexSpec
from ..storage.hub import ModelFiles
from .base import Tokenizer, Vocabulary
from .builtin import Bytes, Codons, Dna, Protein
from .esm import Esm2, esm_vocabulary

BUILT_IN: dict[str, Callable[[], Tokenizer]] = {
    "codon": lambda: Codons(rna=False),
    "codon-rna": lambda: Codons(rna=True),
    "dna": Dna,
    "protein": Protein,
    "bytes": Bytes,
}

# The streams of train, valid and test share one tokenizer, which can take 100 MB.
_IN_USE: weakref.WeakValueDictionary[tuple[object, ...], Tokenizer] = weakref.WeakValueDictionary()


def load_tokenizer(spec: IndexSpec) -> Tokenizer:
    tokenizer = _load(spec)
    if spec.objective == "mlm" and tokenizer.vocabulary.mask_id is None:
        raise RecipeError(
            f"`objective` is mlm, but `tokenizer` {tokenizer.name!r} has no mask token. Use one that has."
        )
    return tokenizer


def _load(spec: IndexSpec) -> Tokenizer:
    name = spec.tokenizer
    if isinstance(name, Ids):
        special = {name.pad_id, *name.special_ids} | ({name.mask_id} if name.mask_id is not None else set())
        return Tokenizer(
            "ids",
            Vocabulary(
                size=name.vocab_size, pad_id=name.pad_id, mask_id=name.mask_id, special_ids=tuple(sorted(special))
            ),
        )
    if name.lower() in BUILT_IN:
        return BUILT_IN[name.lower()]()
    path = spec.locate(name)
    if not os.path.exists(path) and "/" not in name and (near := suggestion(name.lower(), BUILT_IN, cutoff=0.8)):
        raise RecipeError(f"`tokenizer` is {name!r}.{near} Built in: {', '.join(BUILT_IN)}.")
    from .huggingface import HuggingFace

    files = ModelFiles("tokenizer", name, path)
    if tuple(esm_vocabulary(files) or ()) == Esm2.TOKENS:
        return Esm2(name)
    saved = (
        sorted(file for kind in ("*token*", "*template*") for file in files.folder.glob(kind)) if files.folder else []
    )
    key = (files.folder and path, name, *(file.stat().st_ctime_ns for file in saved), files.file and os.stat(path))
    if (tokenizer := _IN_USE.get(key)) is None:
        tokenizer = _IN_USE[key] = HuggingFace(files)
    return tokenizer
