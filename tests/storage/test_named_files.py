"""A dataset from the Hub or a URL cannot name a local file, and a user's own records can."""

import json

import numpy as np
import pytest
from media_support import IMAGE, flat
from record_support import read

OUTSIDE = "lies outside its dataset"


@pytest.fixture
def private(tmp_path):
    (folder := tmp_path / "private").mkdir()
    (folder / "a.png").write_bytes(flat(7))
    np.save(folder / "a.npy", np.ones(3))
    return folder


def dataset(folder, names, field="image"):
    (folder / "data").mkdir(parents=True, exist_ok=True)
    (folder / "own.png").write_bytes(flat(1))
    path = folder / "data/a.jsonl"
    path.write_text("".join(json.dumps({field: name, "text": "A cat."}) + "\n" for name in names))
    return path


def ways_to(private, folder):
    upwards = "../" * len(folder.parts) + f"..{private}/a.png"
    return [f"{private}/a.png", f"file://{private}/a.png", upwards, upwards.replace("/", "\\"), {"path": upwards}]


def test_a_users_own_records_may_name_any_local_file(tmp_path, private):
    (tmp_path / "own/.cache/huggingface/download").mkdir(parents=True)  # something else was downloaded here
    documents = read(dataset(tmp_path / "own", ["../own.png", *ways_to(private, tmp_path / "own")]), image=IMAGE)
    assert not documents.bad and len(documents.media) == 6


@pytest.mark.parametrize("origin", ["web", "hub/datasets--a--b/snapshots/0123", "downloaded"])
def test_a_dataset_from_elsewhere_names_only_its_own_files(tmp_path, serve, private, origin):
    folder = tmp_path / origin
    (notes := tmp_path / "downloaded/.cache/huggingface/download/data").mkdir(parents=True)
    (notes / "a.jsonl.metadata").touch()
    path = dataset(folder, ["../own.png", *ways_to(private, folder)])
    if origin == "web":
        path = f"{serve().url}/data/a.jsonl"
    documents = read(path, image=IMAGE)
    assert sorted(documents.bad) == [1, 2, 3, 4, 5] and all(OUTSIDE in cause for cause in documents.bad.values())

    dataset(folder, [f"{private}/a.npy", f"{private}/none.npy"], "latent")
    assert [OUTSIDE in cause for cause in read(path, {"keep": "latent"}).bad.values()] == [True, True]

    (tmp_path / "private2").mkdir()
    (tmp_path / "private2/a.png").write_bytes(flat(7))
    dataset(folder, ["a.png", f"{private}/a.png", "../private2/a.png"])
    assert list(read(path, {"media_root": str(private)}, image=IMAGE).bad) == [2]


@pytest.mark.parametrize("suffix", ["png", "wav", "mp4", "npy", "npz", "safetensors"])
@pytest.mark.parametrize("start", [b"", b"\x93NUMPY\1\0\x18\0", b"\x18\0\0\0\0\0\0\0"])
def test_no_cause_quotes_a_file_that_a_record_names(tmp_path, suffix, start):
    if suffix in ("wav", "mp4"):
        pytest.importorskip("av")
    (tmp_path / f"a.{suffix}").write_bytes(start + b'{"SECRET": "SECRET"}    ' * 9)
    kind = {"png": "image", "wav": "audio", "mp4": "video"}.get(suffix, "latent")
    sections = {"image": IMAGE, "audio": {}, "video": IMAGE | {"frames": 2}}
    keys = {kind: sections[kind]} if kind in sections else {}
    documents = read(dataset(tmp_path, [f"../a.{suffix}"], kind), {"keep": kind} if not keys else {}, **keys)
    assert documents.bad or suffix == "npz"
    assert "SECR" not in str(documents.bad)
