"""What a state holds, what a resume needs besides it, and which changes of code and data it notices."""

import json
import threading

import pytest
from changing_support import Corpus, run, tokens_of
from plan_support import shrink_blocks
from support import assert_same, take

import megatron_mmdata as mm
from megatron_mmdata.index import shards as shards_module
from megatron_mmdata.loader.batcher import Prefetcher
from megatron_mmdata.plan.position import units_in_use
from megatron_mmdata.stream.resume import Resume

FILES = [f"web/{number}.jsonl" for number in range(6)]


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    shrink_blocks(monkeypatch, first_units=2, window_segments=8)
    corpus = Corpus(tmp_path)
    corpus.write(*FILES, "code/0.jsonl", "code/1.jsonl")
    return corpus


def known_units(loader):
    return sum(len(shards) - shards.missing for shards in loader.stream.shards.values())


def resumed_on_demand(recipe, state, **options):
    """Returns a Loader that indexes nothing ahead. Opening its Stream with the state spares the first block too."""
    resume = Resume(json.loads(state["fingerprint"]), state["consumed"])
    return mm.Loader(mm.Stream(recipe, indexing="on_demand", resume=resume), state=state, workers=0, **options)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"shuffle": "shards"},
        {"split": {"valid": 0.1}, "phases": [{"from_row": 20, "seq_length": 48}]},
        {"sources": [{"path": "web", "weight": 9}, {"path": "code", "weight": 1}], "weights_in": "tokens"},
        {"sources": ["web", "code"]},
    ],
)
def test_a_new_node_needs_no_consumed_block_and_saves_the_same_states(corpus, keys):
    recipe = corpus.recipe(**keys)
    _, state = run(recipe, rows=75)
    expected, later_state = run(recipe, state, rows=30)
    assert later_state == run(recipe, rows=105)[1]

    corpus.move_to_a_new_node()
    with resumed_on_demand(recipe, state) as loader:
        in_use = units_in_use(json.loads(state["fingerprint"])["position"])
        assert known_units(loader) == sum(map(len, in_use.values())) < len(loader.stream.shards["web"])
        assert json.loads(json.dumps(loader.state_dict())) == state
        assert [token for _ in range(30) for token in tokens_of(next(loader))] == expected
        assert json.loads(json.dumps(loader.state_dict())) == later_state


def test_all_ranks_save_the_same_state_whenever_they_started(corpus):
    def state_of(rank, indexing):
        stream = mm.Stream(corpus.recipe(), indexing=indexing)
        with mm.Loader(stream, topology=mm.Topology(dp_rank=rank, dp_size=2), workers=0) as loader:
            return [loader.state_dict() for _ in zip(range(20), loader, strict=False)]

    assert state_of(0, "on_demand") == state_of(1, "on_demand") == state_of(1, "all") == state_of(0, "ahead")


@pytest.mark.parametrize("rank", [0, 1])
def test_saving_a_state_never_waits_for_the_index(corpus, monkeypatch, rank):
    """The index stops after the start, and the threads that read ahead are left waiting for it."""
    loader = mm.Loader(
        mm.Stream(corpus.recipe(), indexing="on_demand"), topology=mm.Topology(dp_rank=rank, dp_size=2), workers=2
    )
    is_waiting, may_go_on, build = threading.Event(), threading.Event(), shards_module.build_missing

    def wait_and_build(tasks, **options):
        if tasks:
            assert threading.current_thread() is not threading.main_thread() or may_go_on.is_set()
            is_waiting.set()
            assert may_go_on.wait(30)
        build(tasks, **options)

    monkeypatch.setattr(shards_module, "build_missing", wait_and_build)
    monkeypatch.setattr(loader, "_prefetcher", Prefetcher(loader._prefetcher._make, 2, None, 1))
    with loader:
        while not is_waiting.wait(0.02):
            next(loader)
        assert loader.state_dict()["consumed"] == loader.consumed > 0
        may_go_on.set()


def test_a_state_does_not_grow_with_the_units(corpus):
    few, many = (run(corpus.recipe([{"path": "web", "unit_bytes": size}]), rows=1)[1] for size in (1500, 15))
    assert sum(json.loads(many["fingerprint"])["sources"]["web"]["units"]) > 2000
    assert len(json.dumps(many)) < len(json.dumps(few)) + 200


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_a_resume_notices_changed_files(corpus):
    recipe = corpus.recipe()
    _, state = run(recipe, rows=100)
    file = corpus.folder / FILES[0]
    original = file.read_text()

    file.write_text(original)
    run(recipe, state, rows=1)
    file.write_text(original + '{"input_ids": [5]}\n')
    with pytest.raises(mm.RecipeError, match=rf"shard 0\.jsonl had {len(original):,} bytes"):
        run(recipe, state, rows=1)
    file.write_text(original.replace("1,", "2,"))
    with pytest.raises(mm.RecipeError, match=r"shard 0\.jsonl gives other documents"):
        run(recipe, state, rows=1)

    for path in FILES[1:]:
        edit(corpus.folder / path, "1,", "2,")
    corpus.move_to_a_new_node()
    with pytest.raises(mm.RecipeError, match="gives other documents"):
        run(recipe, state, rows=1)


def test_a_resume_notices_other_transform_code_and_can_go_on_from_its_position(corpus):
    (corpus.folder / "shift.py").write_text("from amount import AMOUNT\ndef shift(ids, rng): return ids + AMOUNT")
    (corpus.folder / "amount.py").write_text("AMOUNT = 0")
    recipe = corpus.recipe([{"path": "web", "transform": "shift:shift"}])
    _, state = run(recipe, rows=100)
    expected, _ = run(recipe, state, rows=1)

    (corpus.folder / "amount.py").write_text("AMOUNT = 1000")
    with pytest.raises(mm.RecipeError, match="source 'web': the code of `transform` has changed"):
        run(recipe, state, rows=1)
    corpus.move_to_a_new_node()
    with resumed_on_demand(recipe, state, allow_changed_stream=True) as loader:
        assert tokens_of(next(loader)) == [token + 1000 for token in expected]
        assert loader.stream.shards["web"].missing


def test_a_resume_keeps_the_values_that_its_run_had(corpus):
    written = corpus.recipe(shuffle="shards", split={"valid": 0.2, "by": "position"}, overlong="truncate", seq_length=8)
    _, state = run(written, rows=10)
    unset = corpus.recipe(split={"valid": 0.2}, seq_length=8)
    assert run(unset, state, rows=20) == run(written, state, rows=20)
    with pytest.raises(mm.RecipeError, match="`shuffle` was shards, and is corpus"):
        run(corpus.recipe(split={"valid": 0.2}, seq_length=8, shuffle="corpus"), state, rows=1)


def test_the_held_out_splits_of_a_resumed_run_are_those_that_it_has_not_trained_on(corpus):
    written, unset = (corpus.recipe(split={"valid": 0.2, "by": by}) for by in ("position", None))
    _, state = run(written, rows=10)
    early = mm.Stream(unset, "valid")
    with pytest.raises(mm.RecipeError, match=r"Write `split: \{by: position\}`"):
        run(unset, state, rows=1)
    by_content = early[0]
    del early

    run(unset, state, rows=1)
    assert_same(*(take(recipe, 1, split="valid", micro_batch_size=9)[0] for recipe in (written, unset)))
    run(unset, rows=1)
    assert_same(mm.Stream(unset, "valid")[0], by_content)
