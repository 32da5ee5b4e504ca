"""A child that is forked while its parent tokenizes, as a DataLoader's worker may be, can tokenize too."""

import sys

import pytest
from support import run
from tokenizer_support import SMOL, under_the_other_major

pytestmark = pytest.mark.launch

FORKS = """
import os, random, signal, sys, threading
import numpy as np, tokenizers
from huggingface_hub import hf_hub_download
from megatron_mmdata import Recipe
from megatron_mmdata.tokenize import fast
from megatron_mmdata.tokenize.load import load_tokenizer
from megatron_mmdata.tokenize.base import as_array

os.environ["TOKENIZERS_PARALLELISM"], fast.WORTH_LOADING_BYTES = "true", 0
rng = random.Random(0)
texts = ["".join(rng.choices("etaoin  1", k=200)) for _ in range(100)]
library = tokenizers.Tokenizer.from_file(hf_hub_download(sys.argv[1], "tokenizer.json"))
library = library.compile() if hasattr(library, "compile") else library
expected = [number for text in texts for number in library.encode(text, add_special_tokens=False).ids]
recipe = Recipe.from_dict({"seq_length": 8, "tokenizer": sys.argv[1], "sources": "unread"})
tokenizer, strings, done, results = load_tokenizer(recipe.index_spec()).for_indexing(), as_array(texts), False, []

def is_right():
    return np.array_equal(tokenizer.encode(strings)[0], expected)

def keep_encoding():
    while not done:
        results.append(is_right())

threads = [threading.Thread(target=keep_encoding, daemon=True) for _ in range(3)]
for thread in threads:
    thread.start()
for _ in range(8):  # the first comes while the fast engine is being loaded
    if not (child := os.fork()):
        signal.alarm(30)
        os._exit(0 if is_right() else 1)
    assert os.waitpid(child, 0)[1] == 0, "the child hung, or gave other ids"
done = True
for thread in threads:
    thread.join()
assert results and all(results)
"""


@pytest.mark.parametrize("fast", "01")
def test_the_installed_engines(fast):
    run([sys.executable, "-c", FORKS, SMOL], env={"MMDATA_FAST_TOKENIZER": fast}, timeout=120)


def test_the_other_major():
    under_the_other_major(FORKS, SMOL)
