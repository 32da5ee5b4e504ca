"""An index that moves with its data reads media and arrays from the new place."""

import io
import json

import numpy as np
import pytest
from media_support import write_tar
from support import take

import megatron_mmdata as mm


def write_cosmos_folder(folder, value):
    """Writes captions, and for each an array that is too large to be copied into the index, in a companion tar."""
    array = io.BytesIO()
    np.save(array, np.full((8, 32), value, np.float32))
    write_tar(folder / "metas/0.tar", [(f"{n}.json", json.dumps({"caption": f"Clip {n}."})) for n in range(3)])
    write_tar(folder / "t5_xxl/0.tar", [(f"{n}.npy", array.getvalue()) for n in range(3)])
    description = {"data_keys": ["metas", "t5_xxl"], "root": ".", "data_list": ["0.tar"]}
    (folder / "wdinfo.json").write_text(json.dumps(description))


def kept_values(folder):
    source = {"path": str(folder), "keep": "t5_xxl", "text": "metas.caption"}
    recipe = mm.Recipe.from_dict({"seq_length": 16, "tokenizer": "bytes", "packing": "none", "sources": [source]})
    return {value for batch in take(recipe, 3) for value in batch.fields["t5_xxl"].flatten().tolist()}


@pytest.mark.parametrize("old_place_is_reused", [False, True])
def test_arrays_in_a_companion_tar_move_with_the_data(tmp_path, old_place_is_reused):
    old, new = tmp_path / "old", tmp_path / "new"
    write_cosmos_folder(old, 1.0)
    assert kept_values(old) == {1.0}
    [index] = old.rglob("*.index")
    inode = index.stat().st_ino

    old.rename(new)
    if old_place_is_reused:
        write_cosmos_folder(old, 2.0)
    assert kept_values(new) == {1.0}
    assert [file.stat().st_ino for file in new.rglob("*.index")] == [inode]
