"""A sequence that the tokenizer cannot read is a bad sample, whatever the rest of its source is."""

import pytest
from support import documents_of, recipe_for, write_parquet
from tokenizer_support import T5

import megatron_mmdata as mm


@pytest.mark.parametrize(
    ("tokenizer", "readable", "unreadable", "advice"),
    [
        ("codon", "ATGNNNGCCTAA", "GCCGCAGGGAUG", "codon-rna"),
        ("codon-rna", "AUGGCCUAA", "gccgcagggatg", "`tokenizer: codon`"),
        ("codon", "ATGGCC", "MKVLAAGIVLLLAA", "`tokenizer: protein`"),
        ("protein", "MKVLAAGIV*", "12345678", "not protein"),
        (T5, "A word, 猫.", "猫在垫子上坐着而狗在门外等着主人回家", "made for this text"),
    ],
)
def test_sequences_are_judged_one_by_one(tmp_path, tokenizer, readable, unreadable, advice):
    path = write_parquet(tmp_path / "a.parquet", [readable] * 60 + [unreadable] * 40)
    with pytest.raises(mm.DataError, match=f"40 of its 100 samples(?s:.*)UNK.*{advice}"):
        mm.Stream(recipe_for(path, tokenizer))
    documents = documents_of(recipe_for(path, tokenizer, max_bad=0.5))
    assert documents == [documents[0]] * 60
