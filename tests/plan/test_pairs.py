"""Records of several sequences: a pair shares a row, and a pack is packed anew."""

import random

import pytest
from media_support import IMAGE, IMAGE_ID, flat, levels_in
from record_support import TEMPLATE, assistant, user, write
from support import PAD, X, one_pass, recipe_for, segments, take

import megatron_mmdata as mm

TOKENIZER = {"vocab_size": 10**6, "pad_id": PAD}


def pair(number, prompt, chosen, rejected):
    """Its ids tell the record and the part."""
    sizes = {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}
    return {name: [10 * (number + 1) + part] * size for part, (name, size) in enumerate(sizes.items())}


def pairs_in(batches):
    found = []
    for batch in batches:
        ids = segments(batch)
        assert batch.pairs.flatten().tolist() == list(range(len(ids))) == list(range(len(batch.documents)))
        for chosen, rejected in batch.pairs.tolist():
            assert batch.documents[chosen] == batch.documents[rejected]
            found.append((ids[chosen], ids[rejected]))
    return sorted(found)


def joined(record):
    return record["prompt_ids"] + record["chosen_ids"], record["prompt_ids"] + record["rejected_ids"]


@pytest.mark.parametrize(("packing", "align"), [("best_fit", 1), ("best_fit", 4), ("none", 8)])
def test_every_pair_comes_once_whole_and_in_one_split(tmp_path, packing, align):
    rng = random.Random(0)
    records = [pair(n, *(rng.randint(1, 12) for _ in range(3))) for n in range(3000)]
    damaged = [{**records[0], "chosen_ids": [10**7]}, {**records[0], "chosen_ids": [], "rejected_ids": []}]
    path = write(tmp_path, [*damaged, *records[:1500], *damaged, *records[1500:]])
    recipe = recipe_for(path, TOKENIZER, packing=packing, align=align, split={"valid": 0.2})
    train, valid = (one_pass(recipe, split=split) for split in ("train", "valid"))
    assert sorted(pairs_in(train) + pairs_in(valid)) == sorted(map(joined, records))
    assert 500 < len(pairs_in(valid)) < 700
    if packing == "none":
        assert {len(batch.pairs) for batch in train} == {1}
    elif align == 1:
        assert sum(batch.tokens for batch in train) > 0.97 * 64 * len(train)
    for batch in train[:50]:
        assert not (batch.labels[batch.labels != X] % 10 == 0).any()  # no prompt is trained on
        assert segments(batch, "position_ids") == [list(range(len(ids))) for ids in segments(batch)]


@pytest.mark.parametrize(
    ("sizes", "align", "kept"),
    [
        ((2, 6, 6), 1, (8, 8)),
        ((2, 20, 3), 1, (11, 5)),
        ((2, 3, 20), 1, (5, 11)),
        ((2, 20, 30), 1, (8, 8)),
        ((2, 7, 3), 4, (8, 5)),
        ((2, 20, 1), 4, (12, 3)),
        ((8, 1, 1), 1, None),
    ],
)
def test_a_long_pair_is_cut_fairly_or_dropped_whole(tmp_path, caplog, sizes, align, kept):
    short, long = pair(0, 1, 1, 1), pair(1, *sizes)
    path, keys = write(tmp_path, [short, long]), {"seq_length": 16, "align": align}
    expected = [tuple(ids[:count] for ids, count in zip(joined(long), kept, strict=True))] if kept else []
    assert pairs_in(one_pass(recipe_for(path, TOKENIZER, overlong="truncate", **keys))) == [joined(short), *expected]
    fits = expected == [joined(long)]
    assert ("longer than `seq_length`" in caplog.text) != fits
    for overlong in ("drop", "auto"):
        assert len(pairs_in(one_pass(recipe_for(path, TOKENIZER, overlong=overlong, **keys)))) == 1 + fits


@pytest.mark.parametrize("keys", [{"packing": "concat"}, {"overlong": "split"}, {"layout": "bshd"}])
def test_what_would_part_or_mix_a_pair_is_refused(tmp_path, keys):
    with pytest.raises(mm.RecipeError, match="has preference pairs"):
        mm.Stream(recipe_for(write(tmp_path, [pair(0, 1, 1, 1)]), TOKENIZER, **keys))


def test_pairs_beside_other_documents_and_excluded_together(tmp_path):
    write(tmp_path / "a", [pair(n, 2, 3, 4) for n in range(5)]).rename(tmp_path / "a.jsonl")
    write(tmp_path / "b", [{"input_ids": [7] * 5}] * 5).rename(tmp_path / "b.jsonl")
    recipe = recipe_for(tmp_path / "*.jsonl", TOKENIZER, {"name": "s"}, seq_length=128, exclude=["s/a.jsonl:line 4"])
    [batch] = one_pass(recipe)
    ids, labels = segments(batch, pad=-1)[:15], segments(batch, "labels", pad=-1)[:15]
    expected = [(PAD, PAD), *((10 * n + 1, 10 * n + 2) for n in (1, 2, 3, 5))]
    assert sorted((ids[c][-1], ids[r][-1]) for c, r in batch.pairs) == expected
    assert [set(each) for each, own in zip(ids, labels, strict=True) if set(own) == {X}] == [{PAD}] * 2


def test_both_answers_see_the_same_picture_and_fail_together(tmp_path):
    (tmp_path / "noisy.py").write_text(
        "def f(picture, rng):\n    level = int(rng.random() * 255)\n    return picture.point(lambda _: level)\n"
    )
    (tmp_path / "a.png").write_bytes(flat(9))
    (tmp_path / "cut.png").write_bytes(flat(9)[:45])
    answers = {"chosen": [assistant("yes")], "rejected": [assistant("never")]}
    records = [{"prompt": [user("<image>q")], "images": [name], **answers} for name in ("a.png", "cut.png", "a.png")]
    settings = {
        "seq_length": 128,
        "tokenizer": "bytes",
        "chat_template": TEMPLATE,
        "image": IMAGE | {"augment": "noisy:f"},
    }
    recipe = mm.Recipe.from_dict(settings | {"sources": [str(write(tmp_path, records))]}, folder=tmp_path)
    with mm.Loader(recipe, workers=0) as loader:
        batch = next(loader)
        assert loader.stats()["bad"] == 1
    levels = levels_in(batch)
    assert levels[::2] == levels[1::2] and len(set(levels)) == 3
    assert (batch.media["image_mask"] == (batch.input_ids == IMAGE_ID)).all()
    for place, name in enumerate(batch.documents):
        trained = batch.loss_mask[batch.document_index == place].sum()
        assert trained == (0 if name.endswith("line 2") else 6 if place % 2 else 4)


def test_a_packs_sequences_are_documents_that_share_its_name_and_fields(tmp_path):
    sequences = [[5, 6, 7], [8, 9, 10, 11, 12], [13, 14], [15, 16, 17]]
    single = {"input_ids": [20, 21], "seq_lengths": [2], "v": -1}
    pack = {"input_ids": [token for each in sequences for token in each], "seq_lengths": [3, 5, 2, 3], "v": 1}
    path = write(tmp_path, [single] * 40_000 + [pack, single], "parquet")  # the pack is not in the first batch read
    recipe = recipe_for(path, TOKENIZER, {"name": "s", "keep": ["v"]}, seq_length=8, align=4)
    [batch] = take(recipe, 1, micro_batch_size=len(mm.Stream(recipe, once=True)), once=True)
    found = zip(segments(batch), batch.documents, batch.fields["v"].tolist(), strict=True)
    assert sorted(each for each in found if each[2] == 1) == [(ids, "s/data.parquet:40000", 1) for ids in sequences]
    assert len(batch.documents) == 40_005 and len(set(batch.documents)) == 40_002
