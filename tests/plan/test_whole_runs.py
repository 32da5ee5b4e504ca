"""Filters, groups, limits, fill-in-the-middle and changes of length, all together.

No id comes twice in the data, so the oracle traces every token of the batches back to its record. It knows the rules
from the manual, and nothing of the plan.
"""

import itertools
import json
import random
from collections import Counter, defaultdict
from dataclasses import replace

import pytest
from plan_support import shrink_blocks
from support import X, assert_same, segments, take, write_parquet

import megatron_mmdata as mm
from megatron_mmdata.plan import stages

BOS, EOS, PREFIX, MIDDLE, SUFFIX = 5, 6, 7, 8, 9
FIM = {"prefix": PREFIX, "middle": MIDDLE, "suffix": SUFFIX}
ROWS = 600


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    shrink_blocks(monkeypatch)
    monkeypatch.setattr(stages, "FIRST_ESTIMATE_ROWS", 64)


def write_source(folder, name, rng, first):
    """Gives the documents without BOS and EOS, each with its score."""
    documents, ids = [], itertools.count(first)
    for shard in range(rng.choice([1, 2, 7])):
        own = [([*itertools.islice(ids, rng.choice([1, 3, 9, 14, 30, 90]))], n % 4) for n in range(rng.randint(8, 30))]
        records = [{"ids": [BOS, *body, EOS], "score": score} for body, score in own]
        path = write_parquet(
            folder / name / f"{shard}.parquet", **{key: [r[key] for r in records] for key in records[0]}
        )
        if rng.random() < 0.5:
            path.unlink()
            path.with_suffix(".jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        documents += own
    return documents


def draw_run(folder, seed):
    rng, data, sources = random.Random(seed), {}, {}
    for number, name in enumerate("abcd", 1):
        least = rng.randrange(3)
        data[name] = [body for body, score in write_source(folder, name, rng, number * 100_000) if score >= least]
        sources[name] = {"path": name, "text": "ids", "weight": rng.randint(1, 5), "where": [["score", ">=", least]]}
        sources[name] |= {"fim": FIM | {"rate": 0.6}} if rng.random() < 0.6 else {}
        sources[name] |= {"max_epochs": rng.randint(1, 2)} if name != "d" and rng.random() < 0.5 else {}
    inner = {"name": "inner", "weight": 2, "sources": [sources["b"], sources["c"]]}
    changes = [{"seq_length": rng.choice([16, 24, 48, 128])} for _ in range(3)] + [{"weights": {"outer": 1, "b": 7}}]
    starts = sorted({rng.choice([rng.randint(1, 12), rng.randint(1, 300)]) for _ in changes})
    settings = {
        "seq_length": rng.choice([16, 32]),
        "tokenizer": {"vocab_size": 2**20},
        "bos": BOS,
        "eos": EOS,
        "seed": seed,
        "shuffle": ["corpus", "corpus", "shards"][seed % 3],
        "packing": rng.choice(["best_fit", "concat", "none"]),
        "align": rng.choice([1, 4]),
        "max_documents": rng.choice([None, 2, 3]),
        "weights_in": rng.choice(["rows", "tokens"]),
        "sources": [{"name": "outer", "weight": 3, "sources": [sources["a"], inner]}, sources["d"]],
        "phases": [{"from_row": row, **each} for row, each in zip(starts, rng.sample(changes, 4), strict=False)],
    }
    return mm.Recipe.from_dict(settings, folder=folder), data


def restored(ids):
    """The tokens in their document's order, which is only right if the sentinels stand as in one of the two forms."""
    if PREFIX not in ids:
        return ids
    start, suffix, middle = map(ids.index, (PREFIX, SUFFIX, MIDDLE))
    assert start < suffix < middle and ids[:start] in ([], [BOS])
    end = len(ids) - (ids[-1] == EOS)
    return ids[:start] + ids[start + 1 : suffix] + ids[middle + 1 : end] + ids[suffix + 1 : middle] + ids[end:]


@pytest.mark.parametrize("seed", range(24))
def test_every_epoch_is_whole_whatever_the_keys(tmp_path, seed):
    recipe, data = draw_run(tmp_path, seed)
    rows, seen, trained = take(recipe, ROWS), defaultdict(list), defaultdict(Counter)
    length_of = {token: len(body) + 2 for bodies in data.values() for body in bodies for token in body}
    sizes = {name: sum(len(body) + 2 for body in bodies) for name, bodies in data.items()}
    by_name, begun_at = {source.name: source for source in recipe.sources}, {}
    for number, row in enumerate(rows):
        length = [recipe.seq_length, *(p.seq_length for p in recipe.phases if p.seq_length and p.from_row <= number)][
            -1
        ]
        [name] = {document.partition("/")[0] for document in row.documents}
        assert row.input_ids.shape == (1, length) and len(row.documents) <= (recipe.max_documents or length)
        for document, ids, labels in zip(row.documents, segments(row), segments(row, "labels"), strict=True):
            assert labels[:-1] == ids[1:] and (PREFIX not in ids or by_name[name].fim)
            tokens, epoch = restored(ids), len(seen[name]) // sizes[name]
            body = [token for token in tokens if token not in (BOS, EOS)]
            assert body == list(range(body[0], body[-1] + 1)) if body else tokens
            if PREFIX in ids:
                assert labels[-1] == (X if ids[-1] == EOS else EOS)
            is_new = begun_at.setdefault((epoch, document), number) == number
            if is_new and body and length_of[body[0]] <= length and recipe.packing != "concat":
                assert len(tokens) == length_of[body[0]]
            seen[name] += tokens
            trained[name, epoch].update(label for label in labels if label > SUFFIX)

    for name, bodies in data.items():
        whole = Counter(token for body in bodies for token in (BOS, *body, EOS))
        epochs, rest = divmod(len(seen[name]), sizes[name])
        for epoch in range(epochs):
            assert Counter(seen[name][epoch * sizes[name] :][: sizes[name]]) == whole
            assert trained[name, epoch] == Counter(itertools.chain(*bodies))
        assert not Counter(seen[name][epochs * sizes[name] :]) - whole
        assert (epochs, rest) <= (by_name[name].max_epochs or ROWS, 0)

    rng = random.Random(seed)
    with mm.Loader(recipe, consumed=rng.randrange(ROWS - 20), workers=0) as loader:
        next(loader)
        state, stats = json.loads(json.dumps(loader.state_dict())), loader.stats()
    assert stats["tokens"] == sum(row.tokens for row in rows[: state["consumed"]])
    elsewhere, dp = replace(recipe, index_dir=str(tmp_path / "new")), rng.randint(1, 5)
    for batch in take(elsewhere, 3, state=state, topology=mm.Topology(dp_rank=dp - 1, dp_size=dp)):
        assert_same(batch, rows[batch.rows[0]])


@pytest.mark.parametrize("packing", ["best_fit", "concat"])
@pytest.mark.parametrize("row", [1, 7, 40])
def test_each_token_of_long_proteins_can_be_masked_once_across_changes_of_length(tmp_path, packing, row):
    rng = random.Random(row)
    texts = ["".join(rng.choices("ACDEFGHIK", k=rng.randint(1, 150))) for _ in range(40)]
    write_parquet(tmp_path / "a.parquet", texts)
    settings = {"seq_length": 16, "tokenizer": "protein", "objective": "mlm", "mlm": {"probability": 0}}
    settings |= {"sources": [{"path": "a.parquet", "max_epochs": 1}], "packing": packing, "overlong": "split"}
    settings["phases"] = [{"from_row": row, "seq_length": 40}, {"from_row": row + 9, "seq_length": 12}]
    found, stream = Counter(), mm.Stream(mm.Recipe.from_dict(settings, folder=tmp_path))
    with pytest.raises(mm.RecipeError, match="The stream ends after"):
        for batch in stream:
            for name, ids in zip(batch.documents, segments(batch, pad=1), strict=True):
                found[name] += sum(token > 3 for token in ids)
    assert found == {f"a.parquet/a.parquet:{number}": len(text) for number, text in enumerate(texts)}
