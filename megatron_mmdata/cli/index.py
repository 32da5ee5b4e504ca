"""mmdata index"""

from argparse import Namespace

from ..encode.modalities import load_modalities
from ..encode.table import load_tokenizer
from ..index.sources import open_sources
from ..recipe import Recipe


def run(options: Namespace) -> int:
    recipe = Recipe.load(options.recipe)
    tokenizer = load_tokenizer(recipe)
    for name, shards in open_sources(recipe, recipe.sources, tokenizer, load_modalities(recipe, tokenizer)).items():
        documents, tokens = sum(s.summary.documents for s in shards), sum(s.summary.tokens for s in shards)
        print(f"{name}: {len(shards):,} shards, {documents:,} documents, {tokens:,} tokens")
    return 0
