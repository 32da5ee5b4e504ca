"""What becomes of the states of sources that the first release read wrongly."""

import json

import pytest
from golden.corrected import ARCHIVE, IDS, recipe_of
from support import X, one_pass, segments, unpack

import megatron_mmdata as mm


def saved_by_the_first_release(name, folder):
    return json.loads((unpack(ARCHIVE, folder) / name / "saved.json").read_text())


@pytest.mark.parametrize("name", ["text", "bare ids", "masks of ones"])
def test_rows_that_were_right_go_on_without_a_warning(tmp_path, caplog, name):
    saved = saved_by_the_first_release(name, tmp_path)
    with mm.Loader(recipe_of(name, tmp_path), state=saved["state"]) as loader:
        assert next(loader).input_ids.tolist() == saved["next"]
    assert not caplog.records


@pytest.mark.parametrize("name", ["masks", "late masks", "masks and a long one", "padding", "prompts"])
def test_a_corrected_source_stops_a_resume(tmp_path, name):
    saved = saved_by_the_first_release(name, tmp_path)
    with pytest.raises(mm.RecipeError, match=r"(?s)source 'data\.jsonl'.*gives other documents.*pass `consumed="):
        mm.Loader(recipe_of(name, tmp_path), state=saved["state"])


@pytest.mark.parametrize("name", ["masks", "late masks"])
def test_the_switch_goes_on_with_the_same_ids_and_the_right_labels(tmp_path, name):
    saved = saved_by_the_first_release(name, tmp_path)
    recipe = recipe_of(name, tmp_path)
    with mm.Loader(recipe, state=saved["state"], allow_changed_stream=True) as loader:
        assert next(loader).input_ids.tolist() == saved["next"]
    labels = [each for batch in one_pass(recipe) for each in segments(batch, "labels", 257)]
    assert sorted(each for each in labels if each[0] == X) == [[X, *ids[2:], X] for ids in IDS]
