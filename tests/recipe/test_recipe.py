import codecs
import dataclasses
import pickle
import re

import pytest

import megatron_mmdata as mm
from megatron_mmdata.recipe.media import Audio, Bucket, Image, Video
from megatron_mmdata.recipe.sections import Ids, Mlm, Phase, Source, Split

BASE = {"seq_length": 64, "tokenizer": "bytes", "sources": [{"path": "a.parquet"}]}
YAML = "seq_length: 64\ntokenizer: bytes\nsources:\n  - {path: données.parquet}\nmax_bad: 0.001\n"


def test_defaults_are_those_documented():
    recipe = mm.Recipe.from_dict(BASE)
    assert (recipe.seed, recipe.objective, recipe.layout, recipe.pad) == (1234, "causal", "thd", "fixed")
    assert (recipe.settled_packing, recipe.overlong, recipe.index_spec().max_bad) == ("best_fit", "auto", 0.01)
    assert dataclasses.astuple(recipe.mlm) == (0.15, 0.8, 0.1)
    other = mm.Recipe.from_dict(BASE | {"layout": "bshd", "objective": "mlm"})
    assert other.settled_packing == "none"


def test_is_frozen_and_pickles():
    recipe = mm.Recipe.from_dict(BASE)
    assert pickle.loads(pickle.dumps(recipe)) == recipe
    with pytest.raises(dataclasses.FrozenInstanceError):
        recipe.seed = 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sources": [{"path": "a", "wieght": 1}]}, r"sources\[0\].wieght.*Did you mean `weight`"),
        ({"mlm": {"prob": 1}}, "Did you mean `probability`"),
        ({"seq_length": None}, "`seq_length` is missing"),
        ({"seq_length": 0}, "`seq_length` is 0"),
        ({"seq_length": True}, "`seq_length` is True"),
        ({"seq_length": "4,096"}, "no separators"),
        ({"seq_length": 64.5}, "whole number"),
        ({"packing": "bestfit"}, "Did you mean `best_fit`"),
        ({"sources": []}, "at least one"),
        ({"sources": [{"path": "a", "weight": -1}]}, "0 or more"),
        ({"sources": [{"path": "a", "weight": float("nan")}]}, "0 or more"),
        ({"sources": [{"path": "a", "weight": 0}]}, "`weight` 0"),
        ({"sources": [{"path": "a", "weight": 1}, {"path": "b"}]}, "'b' has no `weight`"),
        ({"sources": [{"path": "a", "name": "x"}, {"path": "b", "name": "x"}]}, "`name` 'x'"),
        ({"sources": [{"path": "a", "map": "clean"}]}, "package.module:function"),
        ({"align": 24}, "48 or 72"),
        ({"split": {"valid": 0.6, "test": 0.6}}, "exceed 1"),
        ({"mlm": {"mask": 0.95}}, "exceed 1"),
        ({"tokenizer": {"vocab_size": 10, "pad_id": 10}}, "tokenizer.pad_id"),
        ({"tokenizer": {"vocab_size": 10}, "objective": "mlm"}, "mask_id"),
    ],
)
def test_a_mistake_names_its_key_and_remedy(change, message):
    with pytest.raises(mm.RecipeError, match=message):
        mm.Recipe.from_dict(BASE | change)
    with pytest.raises(mm.RecipeError, match=message):
        dataclasses.replace(mm.Recipe.from_dict(BASE), **change)


def test_an_unknown_key_names_the_nearest():
    with pytest.raises(mm.RecipeError, match="Did you mean `seq_length`"):
        mm.Recipe.from_dict(BASE | {"seq_lenght": 3})


def test_a_recipe_is_the_same_however_it_was_made():
    keys = {
        "seq_length": "64",
        "layout": "THD",
        "seed": None,
        "tokenizer": {"vocab_size": 9, "special_ids": [1, 2]},
        "sources": [{"path": "x/a", "weight": "50%", "image": "jpg"}, {"path": ["y/a"], "weight": 1}],
        "phases": {"from_row": 64, "weights": {"a-2": "2"}, "exclude": 7},
        "image": {"size": 8, "tokens": 2, "mean": 0.5},
        "video": {"fps": 1e-6},
        "audio": {"max_seconds": 0.1},
    }
    recipe = mm.Recipe.from_dict(keys)
    assert (recipe.layout, recipe.seed, recipe.phases[0].weights) == ("thd", 1234, (("a-2", 2.0),))
    for other in (mm.Recipe(**keys, folder="."), dataclasses.replace(mm.Recipe.from_dict(BASE), **keys)):
        assert repr(other) == repr(recipe)
    for part in (recipe, recipe.tokenizer, *recipe.sources, *recipe.phases, recipe.image, recipe.video, recipe.audio):
        assert repr(dataclasses.replace(part)) == repr(part)


@pytest.mark.parametrize(
    ("section", "values", "key"),
    [
        (Mlm, {"probability": 2}, "mlm.probability"),
        (Split, {"valid": -1}, "split.valid"),
        (Ids, {"vocab_size": None}, "tokenizer.vocab_size"),
        (Source, {"path": "a", "split": "dev"}, "sources[].split"),
        (Phase, {"from_row": 1, "weights": (("a", -1),)}, "phases[].weights.a"),
        (Image, {"size": 8, "tokens": 1, "resize": "zoom"}, "image.resize"),
        (Bucket, {"size": 0}, "image.buckets[].size"),
        (Video, {"frames": 0}, "video.frames"),
        (Audio, {"mels": 0}, "audio.mels"),
    ],
)
def test_a_section_checks_itself(section, values, key):
    with pytest.raises(mm.RecipeError, match=re.escape(f"`{key}` is")):
        section(**values)


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + YAML.encode(),
        YAML.replace("\n", "\r\n").encode("utf-16"),
        YAML.replace("0.001", "1e-3").replace("64", "064").encode(),
        YAML.replace("0.001", "0.1%").replace("64", '" 64.0"').replace("tokenizer", "Tokenizer").encode(),
        '{"seq_length": 64, "tokenizer": "bytes", "sources": ["données.parquet"], "max_bad": 1e-3}'.encode(),
    ],
)
def test_however_it_was_saved(tmp_path, saved):
    (tmp_path / "plain.yaml").write_text(YAML, "utf-8")
    (tmp_path / "saved.yaml").write_bytes(saved)
    recipe = mm.Recipe.load(tmp_path / "saved.yaml")
    assert recipe == mm.Recipe.load(tmp_path / "plain.yaml")
    assert (recipe.seq_length, recipe.max_bad, recipe.folder) == (64, 0.001, str(tmp_path))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (YAML + "seq_length: 8\n", "twice .line 6"),
        ("a: [", "not valid YAML"),
        ("", "no mapping"),
        (None, "cannot be read"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    if text is not None:
        (tmp_path / "r.yaml").write_text(text, "utf-8")
    with pytest.raises(mm.RecipeError, match=f"r.yaml.*{message}"):
        mm.Recipe.load(tmp_path / "r.yaml")


def test_source_names():
    paths = ["/x/web/*.parquet", "y/web/", "cc/s-{00..09}.tar", "*.parquet", "synthetic:text", "z/code.parquet"]
    sources = [{"path": path} for path in paths] + [{"path": "q", "name": "web-2"}]
    names = [source.name for source in mm.Recipe.from_dict(BASE | {"sources": sources}).sources]
    assert names == ["web", "web-3", "cc", "data", "synthetic:text", "code.parquet", "web-2"]


def test_the_repr_of_a_recipe_shows_no_credentials():
    source = {
        "path": "https://ann:hunter2@127.0.0.1/a.jsonl?token=hunter2",
        "map": "a:b",
        "map_args": {"key": "hunter2"},
    }
    recipe = mm.Recipe.from_dict(
        {
            "seq_length": 8,
            "tokenizer": "bytes",
            "index_dir": "s3://ann:hunter2@index/run",
            "sources": [{**source, "name": "web"}],
            "phases": [{"from_row": 8, "add": {"web": "https://ann:hunter2@127.0.0.1/b.jsonl"}}],
        }
    )
    for copy in (recipe, pickle.loads(pickle.dumps(recipe)), recipe.with_align(2)):
        assert "hunter2" not in f"{copy!r} {copy} {copy.sources[0].path} {copy.index_spec()}"
        assert "127.0.0.1/a.jsonl" in repr(copy)
        assert copy.sources[0].path == (source["path"],)


@pytest.mark.parametrize("content", ["hunter2", "- hunter2", "password: hunter2", "a: b: hunter2", "a: *hunter2"])
def test_a_file_that_is_no_recipe_is_not_quoted(tmp_path, content):
    (tmp_path / "secrets").write_text(content)
    with pytest.raises(mm.RecipeError) as refusal:
        mm.Recipe.load(tmp_path / "secrets")
    assert "hunter2" not in str(refusal.value)
