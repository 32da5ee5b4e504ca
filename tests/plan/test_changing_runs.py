"""Units, both shuffles, content splits, files that join and leave, and a second stage, all together.

No id comes twice in the data. The oracle keeps the set of tokens that each source's epoch still owes, as the manual
describes it, and knows nothing of the plan.
"""

import itertools
import json
import os
import random
from dataclasses import replace

import pytest
from plan_support import shrink_blocks
from support import assert_same, documents_of, segments, take

import megatron_mmdata as mm
from megatron_mmdata.plan import stages

ROWS = 150
SEEDS = range(40 if os.environ.get("MMDATA_THOROUGH") else 6)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    shrink_blocks(monkeypatch)
    monkeypatch.setattr(stages, "FIRST_ESTIMATE_ROWS", 16)


def write_files(folder, rng):
    """Returns the tokens of each file. The sources `a` and `b` have a folder each, and `later` has files to add."""
    ids = itertools.count(10)
    tokens = {}
    for name, count in {"a": 7, "b": 3, "later": 3}.items():
        (folder / name).mkdir()
        for number in range(count):
            documents = [list(itertools.islice(ids, rng.choice([2, 3, 9, 14, 40]))) for _ in range(rng.randint(3, 9))]
            path = f"{name}/{name}{number}.jsonl"
            (folder / path).write_text("".join(json.dumps({"ids": document}) + "\n" for document in documents))
            tokens[path] = set(itertools.chain(*documents))
    return tokens


def draw_rules(rng):
    return {
        "seed": rng.randrange(2),
        "seq_length": rng.choice([16, 32]),
        "packing": rng.choice(["best_fit", "concat", "none"]),
        "align": rng.choice([1, 4]),
        "weights_in": rng.choice(["rows", "tokens"]),
    }


class Ledger:
    """A Ledger knows each source's files, and which of their tokens its present epoch has not given yet."""

    def __init__(self, tokens):
        self.tokens = tokens
        self.files = {name: {path for path in tokens if path.startswith(f"{name}/")} for name in "ab"}
        self.owed = {name: self.whole(name) for name in "ab"}

    def whole(self, name):
        return set().union(*(self.tokens[path] for path in self.files[name]))

    def add(self, name, path):
        self.files[name].add(path)
        self.owed[name] |= self.tokens[path]

    def exclude(self, name, path):
        self.files[name].remove(path)
        self.owed[name] -= self.tokens[path]

    def check(self, row):
        [name] = {document.partition("/")[0] for document in row.documents}
        self.owed[name] = self.owed[name] or self.whole(name)
        for token in itertools.chain(*segments(row)):
            self.owed[name].remove(token)


def state_after(recipe, rows, **start):
    with mm.Loader(recipe, workers=0, **start) as loader:
        taken = list(itertools.islice(loader, rows))
        return taken, json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("seed", SEEDS)
def test_no_token_is_repeated_or_lost_while_the_files_change(tmp_path, seed):
    rng = random.Random(seed)
    tokens = write_files(tmp_path, rng)
    shuffle = ["corpus", "corpus", "shards"][seed % 3]
    shared = {"tokenizer": {"vocab_size": 2**16}, "split": {"valid": 0.1}, "shuffle": shuffle, "index_dir": "index"}
    own = {"text": "ids"} | ({"unit_bytes": 250} if shuffle == "corpus" else {})

    def recipe_of(**keys):
        return mm.Recipe.from_dict(shared | keys, folder=tmp_path)

    trained = set(itertools.chain(*documents_of(recipe_of(seq_length=64, sources=[{"path": list(tokens), **own}]))))
    ledger = Ledger({path: ids & trained for path, ids in tokens.items()})
    weights = [None, None] if seed % 4 == 3 else [3, 1]
    sources = [{"path": name, "weight": weight, **own} for name, weight in zip("ab", weights, strict=True)]
    takedown, *others = rng.sample(range(1, 60), 4)
    gone = f"a/a{rng.randrange(7)}.jsonl"
    changes = {
        others[0]: {"add": {"a": ["later/later0.jsonl", "later/later1.jsonl"]}},
        others[1]: {"add": {"b": ["later/later2.jsonl"]}},
        others[2]: {"seq_length": rng.choice([8, 24, 48])},
    }
    rules = draw_rules(rng)

    def first_stage(changes):
        return recipe_of(
            **rules, sources=sources, phases=[{"from_row": row, **changes[row]} for row in sorted(changes)]
        )

    # The state is saved before anyone knows of the takedown.
    before, state = state_after(first_stage(changes), takedown)
    changes[takedown] = {"exclude": [gone]}
    recipe = first_stage(changes)
    rows, last_state = state_after(mm.Stream(recipe, indexing="all"), ROWS)
    for row, earlier in zip(rows, before, strict=False):
        assert_same(row, earlier)
    for number, row in enumerate(rows):
        for name, paths in changes.get(number, {}).get("add", {}).items():
            for path in paths:
                ledger.add(name, path)
        if number == takedown:
            ledger.exclude("a", gone)
        ledger.check(row)

    lazy = mm.Stream(replace(recipe, index_dir=str(tmp_path / "lazy")), indexing="on_demand")
    for number in sorted(rng.sample(range(ROWS), 8), key=lambda number: number * rng.random()):
        assert_same(lazy[number], rows[number])

    # A new node has neither the excluded file nor any index, and each job stops at a random row.
    (tmp_path / gone).unlink()
    recipe = replace(recipe, index_dir=str(tmp_path / "new"))
    for end in (takedown + rng.randint(1, 9), ROWS):
        ranks = rng.randint(2, 5)
        for batch in take(recipe, 2, state=state, topology=mm.Topology(dp_rank=ranks - 1, dp_size=ranks)):
            assert_same(batch, rows[batch.rows[0]])
        resumed, state = state_after(recipe, end - state["consumed"], state=state)
        for batch in resumed:
            assert_same(batch, rows[batch.rows[0]])
    assert json.loads(state["fingerprint"])["position"] == json.loads(last_state["fingerprint"])["position"]

    (tmp_path / "stage1.json").write_text(json.dumps(state))
    sources = [{"name": name, "path": sorted(ledger.files[name]), "weight": rng.randint(1, 3), **own} for name in "ab"]
    second_stage = recipe_of(**draw_rules(rng), sources=sources, start_after="stage1.json", exclude=[gone])
    begun, state = state_after(second_stage, rng.randint(1, 5))
    for row in (*begun, *take(second_stage, ROWS, state=state)):
        ledger.check(row)


def test_a_resume_works_out_no_earlier_stage_of_the_blend(tmp_path, monkeypatch):
    """Each source that makes its `max_epochs` begins a stage, so going through them again would take quadratic time."""
    paths = list(write_files(tmp_path, random.Random(0)))
    sources = [{"path": path, "text": "ids", "max_epochs": 1 if number else 999} for number, path in enumerate(paths)]
    recipe = mm.Recipe.from_dict(
        {"seq_length": 16, "tokenizer": {"vocab_size": 2**16}, "sources": sources}, folder=tmp_path
    )
    _, state = state_after(recipe, 1, consumed=500)
    [expected] = take(recipe, 1, consumed=501)
    subsets = json.loads(state["fingerprint"])["position"]["subsets"]
    assert sum(entry["is_exhausted"] for entry in subsets) == len(paths) - 1
    monkeypatch.delattr(stages.PhasedOrder, "_begin_stage")
    assert_same(take(recipe, 1, state=state)[0], expected)
