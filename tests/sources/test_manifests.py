"""A manifest is followed to the letter, but never out of its dataset."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from media_support import flat, image_recipe, levels_in, write_tar
from support import one_pass, recipe_for, texts_of

import megatron_mmdata as mm

SECRET = "the secret"


def manifests_naming(name):
    return {
        "state.json": {"_data_files": [{"filename": name}]},
        "index.json": {"shards": [{"format": "mds", "raw_data": {"basename": f"{name}.mds"}}]},
        ".nv-meta/split.yaml": {"split_parts": {"train": [name]}},
        "wdinfo.json": {"data_list": [name]},
        f"_delta_log/{0:020}.json": {"add": {"path": name}},
    }


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))
    return path


@pytest.mark.parametrize("manifest", manifests_naming(""))
@pytest.mark.parametrize("name", ["../private/a.tar", "x/../../private/a.tar", "%2e%2e/private/a.tar", "absolute"])
def test_a_manifest_names_no_file_outside_its_folder(tmp_path, manifest, name):
    private = write_tar(tmp_path / "private" / "a.tar", [("a.txt", SECRET)])
    write_json(tmp_path / "set" / manifest, manifests_naming(str(private) if name == "absolute" else name)[manifest])
    with pytest.raises(mm.DataError, match=r"outside its folder|files in other folders") as refusal:
        mm.Stream(recipe_for(tmp_path / "set"))
    assert SECRET not in str(refusal.value)


def test_the_root_of_a_wdinfo_is_followed_only_within_its_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("The manifest has chosen a host."))
    write_tar(tmp_path / "private" / "0.tar", [("a.txt", SECRET)])
    path = tmp_path / "set" / "wdinfo.json"
    for root in ("http://127.0.0.1/set", "../private", str(tmp_path / "private")):
        write_json(path, {"root": root, "data_list": ["0.tar"]})
        for given in (path, path.parent):
            with pytest.raises(mm.DataError, match="their root as `media_root`"):
                mm.Stream(recipe_for(given))
    assert texts_of(recipe_for(path, source={"media_root": str(tmp_path / "private")})) == [SECRET]
    write_tar(tmp_path / "set" / "tars" / "0.tar", [("a.txt", "its own")])
    for root in ("tars", "./tars/", str(tmp_path / "set" / "tars")):
        assert texts_of(recipe_for(write_json(path, {"root": root, "data_list": ["0.tar"]}))) == ["its own"]


def test_an_iceberg_tables_columns_have_their_present_names(tmp_path):
    fields = [pa.field(name, pa.string(), metadata={"PARQUET:field_id": str(n)}) for n, name in enumerate("ab", 1)]
    schema = pa.schema([fields[0].with_name("text"), fields[1].with_name("cleaned")])
    (tmp_path / "data").mkdir()
    pq.write_table(pa.table([["raw"], ["clean"]], schema=schema), tmp_path / "data" / "0.parquet")
    old = [{"id": 1, "name": "text", "type": "string"}, {"id": 2, "name": "cleaned", "type": "string"}]
    for now in ([old[0] | {"name": "before"}, old[1] | {"name": "text"}], [old[1] | {"name": "text"}]):
        table = {
            "current-snapshot-id": 1,
            "snapshots": [{"snapshot-id": 1, "summary": {"total-data-files": "1"}}],
            "current-schema-id": 1,
            "schemas": [{"schema-id": 1, "fields": now}, {"schema-id": 0, "fields": old}],
        }
        write_json(tmp_path / "metadata" / "v2.metadata.json", table)
        assert texts_of(recipe_for(tmp_path)) == ["clean"]


def test_energons_field_map_chooses_the_fields(tmp_path):
    turns = [{"value": "Why?"}, {"value": "So."}]
    members = [("a.txt", "alt text"), ("a.json", json.dumps({"better": "new", "turns": turns}))]
    write_tar(tmp_path / "0.tar", [*members, ("a.mask.png", flat(1)), ("a.png", flat(9))])
    write_json(tmp_path / ".nv-meta" / "split.yaml", {"split_parts": {"train": ["0.tar"]}})
    description = tmp_path / ".nv-meta" / "dataset.yaml"
    write_json(description, {"field_map": {"image": "jpg,png", "caption": "json[better]"}})
    assert texts_of(recipe_for(tmp_path)) == ["new"]
    assert levels_in(one_pass(image_recipe(tmp_path))[0]) == [9]
    assert texts_of(recipe_for(tmp_path, source={"text": "txt"})) == ["alt text"]
    write_tar(tmp_path / "0.tar", members)
    write_json(description, {"field_map": {"context": "json[turns][0][value]", "answers": "json[turns][1][value]"}})
    assert texts_of(recipe_for(tmp_path)) == ["Why?So."]
    for unknown in ({"sample_loader": "sample_loader.py:sample_loader"}, {"field_map": {"sequence": "json"}}):
        write_json(description, unknown)
        with pytest.raises(mm.RecipeError, match=r"dataset\.yaml cannot be followed.*`text: "):
            mm.Stream(recipe_for(tmp_path))
        assert texts_of(recipe_for(tmp_path, source={"text": "txt"})) == ["alt text"]
