"""A Loader is a Stateful of `torch.distributed.checkpoint`."""

import json
from dataclasses import replace
from itertools import islice

import pytest
import torch.distributed.checkpoint as dcp
from support import TESTS, assert_same, ids_recipe, ids_settings, numbered, random_lengths, take, torchrun
from torch.distributed.checkpoint.stateful import Stateful

import megatron_mmdata as mm


@pytest.mark.launch
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_what_two_ranks_save_loads_on_one_and_on_three(tmp_path):
    settings = ids_settings(tmp_path, numbered(random_lengths(300, 16)), shards=3)
    # The second source is retired before the save, so the saved fingerprint has keys that a new one lacks.
    settings["sources"] = [{"path": "ids", "name": name, "weight": 1} for name in "ab"]
    settings["phases"] = [{"from_row": 12, "weights": {"a": 1, "b": 0}}]
    (tmp_path / "recipe.json").write_text(json.dumps(settings))
    recipe = mm.Recipe.load(tmp_path / "recipe.json")
    stream = mm.Stream(recipe)

    def rows_of(action, ranks, when, name):
        files = [json.loads((tmp_path / f"{action}{rank}.json").read_text()) for rank in range(ranks)]
        found = [pair for rows in files for pair in rows[when][name]]
        assert all(ids == stream[row].input_ids.tolist() for row, ids in found)
        return sorted(row for row, _ in found)

    torchrun(2, TESTS / "ranks/stateful.py", "save", tmp_path, fork=True, timeout=200)
    torchrun(3, TESTS / "ranks/stateful.py", "load", tmp_path, fork=True, timeout=200)
    for name, options in {"plain": {}, "dealt": {"global_batch_size": 12}}.items():
        before = rows_of("save", 2, "start", name) + rows_of("save", 2, "between", name)
        left = sorted(set(range(48)) - set(before))
        assert len(left) == 18 and (left == list(range(30, 48))) == (name == "plain")
        assert rows_of("load", 3, "within", name) == left

        with mm.Loader(recipe, micro_batch_size=2, **options) as loader:
            assert isinstance(loader, Stateful)
            dcp.load({name: loader}, checkpoint_id=tmp_path / "within")
            assert sorted(row for batch in islice(loader, 9) for row in batch.rows) == left
            next(loader)  # which is within a step, while the older checkpoint is not
            dcp.load({name: loader}, checkpoint_id=tmp_path / "between")
            assert sorted(row for batch in islice(loader, 6) for row in batch.rows) == list(range(24, 36))

    state = {"consumed": 0, "fingerprint": "", "rest_of_step": []}
    dcp.load({"plain": state}, checkpoint_id=tmp_path / "between")
    assert take(recipe, 1, state=state)[0].rows == (24,)


@pytest.mark.parametrize("opened", [False, True])
def test_loading_a_state_is_making_a_loader_with_it(tmp_path, opened):
    recipe = ids_recipe(tmp_path, numbered(random_lengths(40, 16)))
    with mm.Loader(recipe, once=True, topology=mm.Topology(cp_size=2)) as loader:  # which settles `align` at 4
        next(loader), next(loader)
        state = json.loads(json.dumps(loader.state_dict()))
    expected = take(recipe, None, once=True, state=state)

    with mm.Loader(mm.Stream(recipe, once=True, align=4) if opened else recipe, once=True, workers=2) as loader:
        list(loader)
        loader.load_state_dict(state)
        assert loader.state_dict() == state and len(loader) == len(expected)
        for batch, wanted in zip(loader, expected, strict=True):
            assert_same(batch, wanted)
    with pytest.raises(mm.MMDataError, match="closed"):
        loader.load_state_dict(state)


def test_a_refused_state_leaves_the_loader_as_it_was(tmp_path):
    recipe = ids_recipe(tmp_path, numbered(random_lengths(40, 16)))
    with mm.Loader(replace(recipe, seed=1), consumed=5) as other:
        state = other.state_dict()
    with mm.Loader(recipe) as loader:
        next(loader)
        damaged = state | {"fingerprint": "{"}
        for refused, message in [(state, "`seed` was 1"), (damaged, "not a loader's"), (None, "not a loader's")]:
            with pytest.raises(mm.RecipeError, match=message):
                loader.load_state_dict(refused)
        assert next(loader).rows == (1,)
    with mm.Loader(recipe, allow_changed_stream=True) as loader:
        loader.load_state_dict(state)
        assert next(loader).rows == (5,)
