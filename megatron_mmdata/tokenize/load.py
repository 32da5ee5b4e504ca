"""Loads the tokenizer that a recipe names. A new built-in tokenizer is one class in builtin.py and one line here."""

import os
import weakref
from collections.abc import Callable, Hashable

from ..errors import RecipeError
from ..recipe.schema import suggestion
from ..recipe.sections import Ids
from ..recipe.specs import IndexSpec
from ..storage.hub import ModelFiles
from .base import Tokenizer, Vocabulary
from .builtin import Bytes, Codons, Dna, Esm2, Protein, TokenIds
from .vocab_files import esm_vocabulary

BUILT_IN: dict[str, Callable[[], Tokenizer]] = {
    "codon": lambda: Codons(rna=False),
    "codon-rna": lambda: Codons(rna=True),
    "dna": Dna,
    "protein": Protein,
    "bytes": Bytes,
}

# The streams of train, valid and test share one tokenizer, which can take 100 MB.
_IN_USE: weakref.WeakValueDictionary[Hashable, Tokenizer] = weakref.WeakValueDictionary()


def load_tokenizer(spec: IndexSpec) -> Tokenizer:
    """Returns the tokenizer of a recipe, after checking that it suits the recipe's objective."""
    if isinstance(spec.tokenizer, Ids):
        tokenizer = tokenizer_of_ids(spec.tokenizer)
    elif spec.tokenizer.lower() in BUILT_IN:
        tokenizer = BUILT_IN[spec.tokenizer.lower()]()
    else:
        tokenizer = _from_files(spec.tokenizer, spec.locate(spec.tokenizer))
    if spec.objective == "mlm" and tokenizer.vocabulary.mask_id is None:
        raise RecipeError(
            f"`objective` is mlm, but `tokenizer` {tokenizer.name!r} has no mask token. Use one that has."
        )
    return tokenizer


def tokenizer_of_ids(ids: Ids) -> Tokenizer:
    """Returns the stand-in for the tokenizer of data that is already tokenized."""
    pad_id = ids.pad_id or 0
    special_ids = {pad_id, *ids.special_ids}
    if ids.mask_id is not None:
        special_ids.add(ids.mask_id)
    vocabulary = Vocabulary(
        size=ids.vocab_size, pad_id=pad_id, mask_id=ids.mask_id, special_ids=tuple(sorted(special_ids))
    )
    return TokenIds(vocabulary, declares_pad=ids.pad_id is not None)


def _from_files(name: str, path: str) -> Tokenizer:
    """Returns the tokenizer at `path`, or else that of the model called `name` on the Hub."""
    if not os.path.exists(path) and "/" not in name:
        hint = suggestion(name.lower(), BUILT_IN, cutoff=0.8)
        if hint:
            raise RecipeError(f"`tokenizer` is {name!r}.{hint} Built in: {', '.join(BUILT_IN)}.")
    files = ModelFiles("tokenizer", name, path)
    if esm_vocabulary(files) == list(Esm2.TOKENS):
        return Esm2(name)

    key = _cache_key(files, path)
    tokenizer = _IN_USE.get(key)
    if tokenizer is None:
        # These import `tokenizers`, which the built-in tokenizers do without.
        from .huggingface import HuggingFace
        from .sentencepiece import SentencePiece, bare_model

        model = bare_model(files)
        tokenizer = SentencePiece(name, model) if model else HuggingFace(files)
        _IN_USE[key] = tokenizer
    return tokenizer


def _cache_key(files: ModelFiles, path: str) -> Hashable:
    """Returns a key that changes when a local tokenizer is saved again."""
    if files.folder is None:
        return files.name
    saved = sorted(file for pattern in ("*token*", "*template*", "*templates/*") for file in files.folder.glob(pattern))
    change_times = tuple(file.stat().st_ctime_ns for file in saved)
    return path, files.name, change_times, os.stat(path).st_ctime_ns if files.file else None
