"""The token files of Dolma and OLMo are read where they lie."""

import csv
import gzip
from itertools import accumulate, pairwise

import numpy as np
import pytest
from support import documents_of, numbered, random_lengths, recipe_for

import megatron_mmdata as mm

DOCUMENTS = numbered(random_lengths(60, 50), first=100)
IDS = {"vocab_size": 100_000}


def write_tokens(path, documents, dtype, *, only_bounds=False):
    """Writes the pair as Dolma's `MemmapWriter` does or, with `only_bounds`, as OLMo's `write_document_indices`."""
    path.parent.mkdir(exist_ok=True)
    np.concatenate(documents).astype(dtype).tofile(path)
    with gzip.open(path.with_suffix(".csv.gz"), "wt") as file:
        for number, bounds in enumerate(pairwise(accumulate(map(len, documents), initial=0))):
            csv.writer(file).writerow(bounds if only_bounds else (*bounds, f"id,{number}", "s3://b/0.json.gz", number))
    return path


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32])
def test_a_pair_however_it_is_named(tmp_path, dtype):
    path = write_tokens(tmp_path / "d" / "part-0-00000.npy", DOCUMENTS, dtype)
    for given in (path, path.parent, path.parent / "*.npy", path.parent / "part-*"):
        assert documents_of(recipe_for(given, IDS)) == DOCUMENTS
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.index")) < 3000


def test_what_follows_the_last_bound_of_olmo_is_a_document(tmp_path):
    path = write_tokens(tmp_path / "a.npy", DOCUMENTS[:-1], np.uint32, only_bounds=True)
    path.write_bytes(path.read_bytes() + np.array(DOCUMENTS[-1], np.uint32).tobytes())
    assert documents_of(recipe_for(path, IDS)) == DOCUMENTS


@pytest.mark.parametrize("only_bounds", [False, True])
@pytest.mark.parametrize("share", [0.3, 0.5, 0.9])
def test_a_file_that_is_cut_short_is_not_read_as_narrower_ids(tmp_path, share, only_bounds):
    path = write_tokens(tmp_path / "a.npy", DOCUMENTS, np.uint32, only_bounds=only_bounds)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size) // 2 * 2])
    with pytest.raises(mm.DataError, match=r"a\.npy is damaged.*are not the [\d,]+ tokens"):
        mm.Stream(recipe_for(path, IDS))


def test_tokens_without_their_bounds(tmp_path):
    write_tokens(tmp_path / "a.npy", DOCUMENTS, np.uint16)
    write_tokens(tmp_path / "b.npy", DOCUMENTS, np.uint16).with_suffix(".csv.gz").unlink()
    for given in (tmp_path, tmp_path / "*.npy"):
        with pytest.raises(mm.DataError, match=r"b\.npy .*has no \.csv\.gz"):
            mm.Stream(recipe_for(given, IDS))
