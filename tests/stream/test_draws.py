"""What is drawn anew in each epoch: crops, one of several texts, strands, and the user's own changes."""

import collections
import random

import numpy as np
import pytest
from media_support import flat, image_recipe
from support import (
    X,
    assert_same,
    documents_of,
    ids_recipe,
    numbered,
    recipe_for,
    segments,
    take,
    write_bin,
    write_parquet,
)

import megatron_mmdata as mm

OTHER_STRAND = str.maketrans("ACGTacgt", "TGCAtgca")


def bases(count, seed=0, letters="ACGT"):
    return "".join(random.Random(seed).choices(letters, k=count))


def fasta(folder, *sequences):
    lines = [
        f">chr{n}\n" + "\n".join(each[i : i + 60] for i in range(0, len(each), 60)) for n, each in enumerate(sequences)
    ]
    (path := folder / "genome.fasta").write_text("\n".join(lines) + "\n")
    return path


def drawn(recipe, rows, field="input_ids", pad=None, **options):
    return [each for batch in take(recipe, rows, **options) for each in segments(batch, field, pad)]


def test_crops_reach_every_place_and_keep_their_labels(tmp_path):
    [document] = numbered([24])
    recipe = ids_recipe(tmp_path, [document], overlong="crop")
    starts = collections.Counter()
    for batch in take(recipe, 450):
        [ids], [labels] = segments(batch), segments(batch, "labels")
        start = document.index(ids[0])
        assert ids == document[start : start + 16] and labels == [*document, X][start + 1 : start + 17]
        starts[start] += 1
    assert sorted(starts) == list(range(9)) and min(starts.values()) > 25


def test_a_cropped_protein_keeps_cls_and_sep_and_all_of_it_is_seen(tmp_path):
    protein = "ACDEFGHIKLMNPQRSTVWY"
    path = write_parquet(tmp_path / "p.parquet", [protein])
    [whole] = documents_of(recipe_for(path, "protein", objective="mlm"))
    recipe = recipe_for(path, "protein", objective="mlm", overlong="crop", seq_length=8, mlm={"probability": 0})
    assert set(map(tuple, drawn(recipe, 200, pad=1))) == {(0, *whole[i : i + 6], 2) for i in range(1, 16)}


def test_held_out_crops_do_not_move(tmp_path):
    recipe = ids_recipe(tmp_path, numbered([99]), overlong="crop", sources=[{"path": "ids", "split": "valid"}])
    assert len(set(map(tuple, drawn(recipe, 9, split="valid")))) == 1


def clusters(folder, count=40, **keys):
    rng = random.Random(0)
    members = [[f"{c}.{m}:" + "x" * rng.randrange(20) for m in range(1 + c % 4)] for c in range(count)]
    path = write_parquet(folder / "c.parquet", name=[f"cluster {c}" for c in range(count)], members=members)
    return members, recipe_for(path, source={"one_of": "members"}, **keys)


def test_each_epoch_has_one_member_of_each_cluster(tmp_path):
    members, recipe = clusters(tmp_path)
    texts = [bytes(each[:-1]).decode() for each in drawn(recipe, 700, pad=257)]
    epochs = [texts[first : first + 40] for first in range(0, len(texts) - 39, 40)]
    assert len(epochs) > 50 and all(sorted(int(text.split(".")[0]) for text in each) == [*range(40)] for each in epochs)
    assert set(texts) == {text for each in members for text in each}
    batches = take(recipe, 200)
    assert sum(each.tokens for each in batches) > 0.9 * sum(each.slots for each in batches)


def test_a_cluster_lies_in_one_split(tmp_path):
    _, recipe = clusters(tmp_path, split={"valid": 0.3})
    train, valid = (
        {bytes(each).split(b".")[0] for each in (e[:-1] for e in drawn(recipe, 99, pad=257, split=s))}
        for s in ("train", "valid")
    )
    assert valid and not train & valid and len(train | valid) == 40


def test_each_of_a_pictures_captions_gets_the_picture(tmp_path):
    pictures = [flat(level) for level in (10, 200)]
    write_parquet(path := tmp_path / "c.parquet", image=pictures, captions=[["a", "bb"], ["ccc", None, "dddd"]])
    recipe = image_recipe(path, source={"one_of": "captions"}, packing="none")
    seen = {}
    for batch in take(recipe, 40):
        ids = batch.input_ids[0].tolist()
        seen[bytes(each for each in ids if each < 256)] = batch.media["pixel_values"][0, 0].mean() > 0.5
        assert batch.media["image_mask"][0, 0]
    assert seen == {b"a": False, b"bb": False, b"ccc": True, b"dddd": True}


def test_a_bad_member_is_reported_with_its_record(tmp_path):
    (path := tmp_path / "c.jsonl").write_text('{"m": ["a", 5]}\n{"m": "lone"}\n{"m": 7}\n{"m": []}\n')
    recipe = recipe_for(path, source={"one_of": "m"}, max_bad=1)
    assert documents_of(recipe) == [[*b"lone", 256]]
    [shard] = mm.Stream(recipe).shards["c.jsonl"]
    assert [key for key, _ in shard.bad_samples()] == ["line 1", "line 3"]


def test_dna_has_evo_2s_ids_and_leaves_repeats_and_n_out_of_the_loss(tmp_path):
    path = fasta(tmp_path, "ACgtNAnC")
    [batch] = take(recipe_for(path, "dna", source={"untrained": ["lowercase", "N"]}, seq_length=9), 1)
    assert batch.input_ids.tolist() == [[*b"ACGTNANC", 0]]
    assert batch.labels.tolist() == [[67, X, X, X, 65, X, 67, 0, X]]
    [batch] = take(recipe_for(path, "dna", source={"untrained": "N"}, seq_length=9), 1)
    assert batch.labels.tolist() == [[*b"CGT", X, 65, X, 67, 0, X]]


def test_map_sees_the_case_of_dna(tmp_path):
    (tmp_path / "repeats.py").write_text("def cut(r): return {'text': r['sequence'].strip('acgt')}")
    settings = {
        "seq_length": 8,
        "tokenizer": "dna",
        "sources": [{"path": fasta(tmp_path, "acGGTt").name, "map": "repeats:cut"}],
    }
    assert documents_of(mm.Recipe.from_dict(settings, folder=tmp_path)) == [[*b"GGT", 0]]


@pytest.mark.parametrize("packing", ["best_fit", "concat"])
def test_all_parts_of_a_sequence_are_of_one_strand(tmp_path, packing):
    sequence = bases(199, letters="ACGTacgtN")
    source = {"reverse_complement": 0.5, "untrained": ["lowercase", "N"]}
    recipe = recipe_for(fasta(tmp_path, sequence), "dna", source=source, seq_length=40, packing=packing)

    def pairs(strand):
        labels = [ord(base) if base in "ACGT" else X for base in strand[1:]]
        return sorted(zip([*strand.upper().encode(), 0], [*labels, 0, X], strict=True))

    strands, batches, seen = [sequence, sequence.translate(OTHER_STRAND)[::-1]], take(recipe, 100), set()
    for first in range(0, 100, 5):
        rows = [(each.input_ids[0].tolist(), each.labels[0].tolist()) for each in batches[first : first + 5]]
        seen.add(
            which := list(map(pairs, strands)).index(sorted(pair for row in rows for pair in zip(*row, strict=True)))
        )
        assert all(bytes(ids).rstrip(b"\0").decode() in strands[which].upper() for ids, _ in rows)
    assert seen == {0, 1}


@pytest.mark.parametrize("overlong", ["split", "crop", "truncate"])
def test_the_other_strand_of_codons_is_as_if_it_had_been_stored(tmp_path, overlong):
    sequences = [bases(3 * count, count) for count in (4, 31, 70)]
    keys = {"objective": "mlm", "overlong": overlong, "seq_length": 16}
    ours = write_parquet(tmp_path / "a" / "s.parquet", sequences)
    turned = write_parquet(tmp_path / "b" / "s.parquet", [each.translate(OTHER_STRAND)[::-1] for each in sequences])
    recipes = recipe_for(ours, "codon", source={"reverse_complement": 1}, **keys), recipe_for(turned, "codon", **keys)
    for one, other in zip(*(take(recipe, 30) for recipe in recipes), strict=True):
        assert_same(one, other)


def test_what_is_no_base_is_not_turned_around(tmp_path):
    recipe = recipe_for(fasta(tmp_path, "|tag|ACGT"), "dna", source={"reverse_complement": 1})
    with pytest.raises(mm.DataError, match=r"genome.fasta:chr0 has the id 124, which is no base"):
        take(recipe, 1)
    with pytest.raises(mm.RecipeError, match="'protein' has no tokens for bases"):
        take(recipe_for(fasta(tmp_path, "ACGT"), "protein", source={"reverse_complement": 1}), 1)


def test_chunks_let_a_chromosome_be_held_out_in_parts(tmp_path):
    path, keys = fasta(tmp_path, sequence := bases(20_000)), {"split": {"valid": 0.1}, "seq_length": 128}
    with pytest.raises(mm.DataError, match="give the source a `chunk_length`"):
        take(recipe_for(path, "dna", split={"valid": 1e-6}, seq_length=128), 1, split="valid")
    recipe = recipe_for(path, "dna", source={"chunk_length": 100}, **keys)
    train, valid = documents_of(recipe), documents_of(recipe, "valid")
    whole = [*sequence.encode(), 0]
    assert 10 < len(valid) < 35 and sorted(train + valid) == sorted(whole[i : i + 100] for i in range(0, 20_001, 100))


def test_each_chunk_has_cls_and_sep(tmp_path):
    path = write_parquet(tmp_path / "p.parquet", ["LAGVSERT", "LA", "LAGVSE"])
    found = documents_of(recipe_for(path, "protein", source={"chunk_length": 5}, objective="mlm"))
    assert found == sorted([0, *each, 2] for each in ([4, 5, 6], [7, 8, 9], [10, 11], [4, 5], [4, 5, 6], [7, 8, 9]))


def transformed(folder, body, documents=None, source=None, **keys):
    (folder / "changes.py").write_text(f"import numpy as np\ndef change(ids, rng): return {body}")
    sources = [{"path": "ids", "transform": "changes:change", **(source or {})}]
    return ids_recipe(folder, documents or numbered([40]), sources=sources, **keys)


def test_transform_gets_the_whole_document_and_a_new_generator_each_epoch(tmp_path):
    recipe = transformed(tmp_path, "(ids[::-1] + 1000 * rng.integers(1, 999), ids % 2 == 0)", packing="none")
    batches, shifts = take(recipe, 30), set()
    for first in range(0, 30, 3):
        epoch = batches[first : first + 3]
        pairs = [zip(*segments(each), *segments(each, "labels"), strict=True) for each in epoch]
        ids, labels = zip(*sorted((pair for each in pairs for pair in each), reverse=True), strict=True)
        shifts.add(shift := ids[0] - 49)
        assert list(ids) == [shift + each for each in range(49, 9, -1)]
        assert list(labels) == [ids[n + 1] if n % 2 and n < 39 else X for n in range(40)]
    assert len(shifts) > 8


def test_held_out_documents_are_not_transformed(tmp_path):
    recipe = transformed(tmp_path, "ids + 1", numbered([5]), source={"split": "valid"})
    assert documents_of(recipe, "valid") == numbered([5])


def test_an_excluded_document_stays_blank_and_a_bin_is_transformed(tmp_path):
    write_bin(tmp_path / "tokens", numbered([8, 8]), np.uint16)
    recipe = transformed(tmp_path, "ids + 1", source={"path": "tokens.bin", "name": "t"}, exclude=["t/tokens.bin:0"])
    [batch] = take(recipe, 1)
    assert segments(batch) == [list(range(19, 27))] and segments(batch, "labels") == [[*range(20, 27), X]]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ids[1:]", "Return 40 ids"),
        ("ids * 0.5", "Return 40 ids"),
        ("ids - 99", "outside the vocabulary"),
        ("(ids, ids)", "true or false"),
        ("1 / 0", "raised ZeroDivisionError for ids/0000.parquet:0"),
    ],
)
def test_a_wrong_transform_is_named(tmp_path, body, message):
    with pytest.raises(mm.RecipeError, match=message):
        take(transformed(tmp_path, body), 1)


def test_draws_resume_exactly_on_another_number_of_ranks(tmp_path):
    members = [[bases(10 + 7 * m + c, c + m) for m in range(3)] for c in range(12)]
    (tmp_path / "changes.py").write_text("def change(ids, rng): return ids, rng.random(len(ids)) < 0.5")
    write_parquet(tmp_path / "c.parquet", members=members)
    source = {"path": "c.parquet", "one_of": "members", "reverse_complement": 0.5, "transform": "changes:change"}
    settings = {"seq_length": 24, "tokenizer": "dna", "overlong": "crop", "sources": [source]}
    recipe = mm.Recipe.from_dict(settings, folder=tmp_path)
    whole = take(recipe, 80)
    for rank in range(2):
        resumed = take(recipe, 10, consumed=60, topology=mm.Topology(dp_rank=rank, dp_size=2), workers=2)
        for one, other in zip(resumed, whole[60 + rank :: 2], strict=True):
            assert_same(one, other)
    with mm.Loader(recipe, consumed=5) as loader:
        state = loader.state_dict()
    changed = mm.Recipe.from_dict(settings | {"sources": [source | {"reverse_complement": 0.1}]}, folder=tmp_path)
    with pytest.raises(mm.RecipeError, match=r"`reverse_complement` was 0.5"):
        mm.Loader(changed, state=state)
