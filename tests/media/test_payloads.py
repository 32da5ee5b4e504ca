"""Samples that are arrays, with or without text; and video for models that make it."""

import io
import json
import pickle
import types

import numpy as np
import pyarrow as pa
import pytest
import safetensors.torch
import torch
from media_support import flat, movie, write_tar
from support import one_pass, recipe_for, take, write_parquet

import megatron_mmdata as mm
from megatron_mmdata.batch import broadcast
from megatron_mmdata.cli.main import main


def npy(array, **options):
    np.save(buffer := io.BytesIO(), array, **options)
    return buffer.getvalue()


def latent(number, shape=(4, 8, 8)):
    return np.random.default_rng(number).standard_normal(shape).astype(np.float16)


def batches_of(path, *keep, source=None, **keys):
    return one_pass(recipe_for(path, source={"keep": keep, **(source or {})}, **{"max_bad": 0} | keys))


def numbers_in(batch):
    return [int(name.rpartition(":")[2].removeprefix("line ")) for name in batch.documents]


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_latents_and_labels_need_no_text(tmp_path, mode):
    members = [
        each for n in range(50) for each in ((f"{n}.npy", npy(latent(n))), (f"{n}.json", json.dumps({"label": n})))
    ]
    path = write_tar(tmp_path / ("a.tar" if mode == "w" else "a.tar.gz"), members, mode)
    batches = batches_of(path, "npy", "json.label", max_documents=8)
    assert sorted(n for batch in batches for n in numbers_in(batch)) == [*range(50)]
    for batch in batches:
        assert batch.fields["json.label"].tolist() == numbers_in(batch) and not batch.loss_mask.any()
        assert torch.equal(batch.fields["npy"], torch.from_numpy(np.stack(list(map(latent, numbers_in(batch))))))
    if mode == "w":  # they stay where they are
        [shard] = mm.Stream(recipe_for(path, source={"keep": ["npy", "json.label"]})).shards["a.tar"]
        assert shard.index.stat().st_size < 50 * latent(0).nbytes / 3


def test_arrays_come_as_numpy_reads_them(tmp_path):
    arrays = [np.asfortranarray(latent(0)), latent(1).astype(">f4"), np.arange(3, dtype=np.uint16), np.float64(2.5)]
    arrays += [np.zeros((0, 3), bool), latent(2, (900,)).astype(np.complex64)]
    [batch] = batches_of(
        write_tar(tmp_path / "a.tar", [(f"{n}.npy", npy(each)) for n, each in enumerate(arrays)]), "npy"
    )
    for number, found in zip(numbers_in(batch), batch.fields["npy"], strict=True):
        assert (
            np.array_equal(found.numpy(), arrays[number])
            and found.numpy().dtype.str[1:] == arrays[number].dtype.str[1:]
        )
    received = broadcast.decode(*broadcast.encode(batch.fields))
    assert all(torch.equal(one, other) for one, other in zip(received["npy"], batch.fields["npy"], strict=True))


def test_safetensors_whole_and_by_name(tmp_path):
    tensors = [{"vae.z": torch.randn(9, 40).bfloat16(), "mask": torch.rand(5) > 0.5} for _ in range(3)]
    members = [(f"{n}.safetensors", safetensors.torch.save(each, {"by": "a test"})) for n, each in enumerate(tensors)]
    [batch] = batches_of(path := write_tar(tmp_path / "a.tar", members), "safetensors", "safetensors.vae.z")
    wanted = [tensors[number] for number in numbers_in(batch)]
    torch.testing.assert_close(batch.fields["safetensors"], wanted, rtol=0, atol=0)
    assert torch.equal(batch.fields["safetensors.vae.z"], torch.stack([each["vae.z"] for each in wanted]))
    with pytest.raises(mm.DataError, match="has no array 'z', only"):
        batches_of(path, "safetensors.z")


def test_npz_other_bytes_and_files_beside_a_table(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", z=latent(0))
    np.save(tmp_path / "b.npy", latent(1))
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"text": "a", "packed": "a.npz", "plain": "b.npy"}))
    [batch] = batches_of(path, "packed.z", "plain")
    assert np.array_equal(batch.fields["packed.z"][0], latent(0)) and np.array_equal(
        batch.fields["plain"][0], latent(1)
    )
    [batch] = batches_of(write_tar(tmp_path / "a.tar", [("a.png", flat(7)), ("a.txt", "b")]), "png")
    assert batch.fields["png"][0].numpy().tobytes() == flat(7)


def test_parquet_arrays_keep_their_type(tmp_path):
    cubes = np.stack([latent(n).astype(np.float32) for n in range(6)])
    columns = {
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(cubes),
        "nested": pa.array(cubes.tolist(), pa.list_(pa.list_(pa.list_(pa.float32(), 8)))),
        "ragged": pa.array([[n] * n for n in range(6)], pa.list_(pa.int16())),
        "stored": [npy(each) for each in cubes],
        "label": list("abcdef"),
    }
    [batch] = batches_of(write_parquet(tmp_path / "a.parquet", **columns), *columns)
    order = numbers_in(batch)
    for name in ("tensor", "nested", "stored"):
        torch.testing.assert_close(batch.fields[name], torch.from_numpy(cubes[order]), rtol=0, atol=0)
    assert [(each.dtype, each.tolist()) for each in batch.fields["ragged"]] == [(torch.int16, [n] * n) for n in order]
    assert batch.fields["label"] == ["abcdef"[n] for n in order]


def npz_with_a_flipped_byte():
    np.savez_compressed(buffer := io.BytesIO(), z=np.arange(999))
    data = bytearray(buffer.getvalue())
    data[70] ^= 0xFF
    return bytes(data)


def tensors_of(arrays):
    """A safetensors file with four bytes of data, whatever shapes and offsets its header gives."""
    entries = {name: {"dtype": "U8", "shape": shape, "data_offsets": ends} for name, (shape, *ends) in arrays.items()}
    header = json.dumps(entries).encode()
    return len(header).to_bytes(8, "little") + header + bytes(4)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


@pytest.mark.parametrize(
    ("suffix", "data", "cause"),
    [
        ("npy", npy(np.array([Trap()]), allow_pickle=True), "would have to be unpickled"),
        ("pickle", pickle.dumps(Trap()), "is a pickle, which is never opened"),
        ("bin", pickle.dumps(Trap()), "is a pickle"),
        ("npy", npy(latent(0))[:-1], "too few for the shape"),
        ("safetensors", safetensors.torch.save({"z": torch.ones(9)})[:-1], "too few for the shape"),
        ("npy", b"text", "not a whole array"),
        ("npy", npy(latent(0)).replace(b"), }", b"    "), "it is damaged"),
        ("npy", npy(latent(0)).replace(b"(4, 8, 8)", b"(4,-8,-8)"), "not a whole array"),
        ("npy", npy(np.array(["ab"])).replace(b"(1,), }     ", b"(999999,), }"), "too few for the shape"),
        ("npz", npz_with_a_flipped_byte(), "it is damaged"),
        ("safetensors", tensors_of({"a": ([3], 0, 2), "b": ([2], 2, 4)}), "offsets span 2 bytes, and its shape 3"),
        ("safetensors", tensors_of({"a": ([1], 0, 4)}), "offsets span 4 bytes"),
        ("safetensors", tensors_of({"a": ([4], 0, 4), "b": ([2], 2, 4)}), "overlap"),
        ("safetensors", tensors_of({"a": ([8], -4, 4)}), "overlap"),
        ("safetensors", tensors_of({"a": ([4.0], 0, 4)}), "impossible"),
        ("safetensors", tensors_of({"a": ([4], 0, 4), "b": ([0, 2**61, 2**61], 4, 4)}), "impossible"),
    ],
    ids=range(16),
)
def test_what_is_no_whole_array_is_a_bad_sample(tmp_path, suffix, data, cause):
    with pytest.raises(mm.DataError, match=cause):
        batches_of(write_tar(tmp_path / "a.tar", [(f"a.{suffix}", data)]), suffix)


def test_a_text_is_not_passed_over_unasked(tmp_path):
    def sample(note):
        about = json.dumps({"label": 1, "note": note, "other": note})
        return write_tar(tmp_path / f"{len(note)}.tar", [("a.npy", npy(latent(0))), ("a.json", about)])

    assert batches_of(sample("a/b.jpg"), "npy", "json.label")
    path = sample("A cat sits on a mat.")
    assert batches_of(path, "npy", "json.label", source={"text": "none"})
    with pytest.raises(mm.RecipeError, match=r"`json\.note`, `json\.other` \(name the `text`, or write `text: none`\)"):
        batches_of(path, "npy", "json.label")


def test_pictures_need_no_caption(tmp_path):
    path = write_tar(tmp_path / "a.tar", [("a.png", flat(0)), ("a.cls", "7")])
    [batch] = batches_of(path, "cls", image={"size": 8, "tokens": 2}, pad="tight")
    assert (batch.input_ids.tolist(), len(batch.media["pixel_values"]), batch.fields["cls"]) == (
        [[261, 261, 256]],
        1,
        ["7"],
    )


CLIPS = [(12, (64, 48)), (40, (64, 48)), (40, (48, 96)), (13, (96, 64)), (33, (32, 64)), (50, (64, 48))]
BUCKETS = [{"size": [24, 32], "frames": 4}, {"size": [24, 32], "frames": 16}, {"size": [32, 16], "frames": 16}]


@pytest.fixture
def cosmos(tmp_path):
    pytest.importorskip("av")
    for name, numbers in {"part/0.tar": range(3), "part/1.tar": range(3, 6)}.items():
        write_tar(tmp_path / "set/video" / name, [(f"{n}.mp4", movie(CLIPS[n][0], size=CLIPS[n][1])) for n in numbers])
        write_tar(tmp_path / "set/t5_xxl" / name, [(f"{n}.npy", npy(latent(n, (7, 32)))) for n in reversed(numbers)])
        write_tar(
            tmp_path / "set/metas" / name, [(f"{n}.json", json.dumps({"caption": f"Clip {n}."})) for n in numbers]
        )
    description = {"data_keys": ["video", "t5_xxl", "metas"], "root": ".", "data_list": ["part/0.tar", "part/1.tar"]}
    (tmp_path / "set/wdinfo.json").write_text(json.dumps(description))
    return tmp_path / "set"


def levels_of(videos):
    return (videos.mean((-3, -2, -1)) * 255 / 2).round().long().tolist()


def test_a_cosmos_folder_trains_through_the_loader(cosmos, capsys):
    video = {"buckets": BUCKETS, "bucket_run": 2, "tokens": 1, "fps": 5, "mean": 0, "std": 1}
    settings = {"seq_length": 64, "tokenizer": "bytes", "packing": "none", "video": video}
    (path := cosmos.parent / "r.json").write_text(
        json.dumps(settings | {"sources": [{"path": "set", "keep": "t5_xxl"}]})
    )
    model, shapes = torch.nn.Linear(32, 3), {}
    for batch in take(mm.Recipe.load(path), 20, micro_batch_size=2):
        videos, embeddings = batch.media["pixel_values_videos"], batch.fields["t5_xxl"]
        torch.nn.functional.mse_loss(model(embeddings.float()).mean(1), videos.mean((1, 3, 4))).backward()
        assert np.array_equal(embeddings, [latent(n, (7, 32)) for n in numbers_in(batch)])
        assert np.abs(np.array(levels_of(videos)) - np.arange(0, 2 * videos.shape[1], 2)).max() <= 1
        assert all(
            f"Clip {n}.".encode() in bytes(batch.input_ids.clamp(max=255)[0].tolist()) for n in numbers_in(batch)
        )
        shapes |= dict.fromkeys(numbers_in(batch), (videos.shape[1], *videos.shape[3:]))
    short, long, tall = (4, 24, 32), (16, 24, 32), (16, 32, 16)
    assert [shapes[n] for n in range(6)] == [short, long, tall, short, tall, long] and model.weight.grad.any()
    assert main(["check", str(path)]) == 0 == main(["info", str(path)]), capsys.readouterr()


def test_a_cosmos_folder_comes_through_the_distributor(cosmos):
    keys = ["video", "t5_xxl", "metas"]
    entries = [types.SimpleNamespace(root=str(cosmos), keys=keys, path=f"part/{n}.tar") for n in range(2)]
    mappings = [{key: cosmos / key / f"part/{n}.tar" for key in keys} for n in range(2)]
    for shards in (cosmos, cosmos / "wdinfo.json", entries, list(map(vars, entries)), {"16:9": mappings}):
        ranks = [mm.ShardDistributor(shards, mm.Topology(dp_rank=rank, dp_size=2)) for rank in range(2)]
        samples = [sample for each in ranks for sample in each.samples(each)]
        assert sorted(int(sample["__key__"]) for sample in samples) == [*range(6)]
        for sample in samples:
            assert np.array_equal(np.load(io.BytesIO(sample["t5_xxl.npy"])), latent(int(sample["__key__"]), (7, 32)))
            assert sample["video.mp4"][4:8] == b"ftyp" and b"Clip" in sample["metas.json"]
    assert [item["url"] for item in mm.ShardDistributor(entries, shuffle=False)] == entries
    with pytest.raises(mm.RecipeError, match="got the shard 7"):
        mm.ShardDistributor([7])


def test_another_frame_rate_makes_another_index(tmp_path):
    for number in range(8):
        (tmp_path / f"{number}.png").write_bytes(flat(number))
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "a", "video": [f"{number}.png" for number in range(8)]}))
    for frame_rate, frames in ((4, 4), (2, 8)):
        video = {"size": 4, "tokens": 2, "fps": 2, "frame_rate": frame_rate}
        settings = {"seq_length": 32, "tokenizer": "bytes", "sources": ["a.jsonl"], "video": video}
        [batch] = take(mm.Recipe.from_dict(settings, folder=tmp_path), 1, once=True)
        assert batch.media["video_mask"].sum() == 2 * frames


def test_a_list_of_frames_is_a_video_and_all_its_frames_get_one_augmentation(tmp_path):
    for number in range(8):
        (tmp_path / f"{number}.png").write_bytes(flat(2 * number))
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "a", "video": [f"{number}.png" for number in range(8)]}))
    (tmp_path / "lights.py").write_text("def up(frames, rng): return frames[:, 1:] + 2 * int(rng.integers(50))")
    video = {"size": 4, "tokens": 2, "frames": 4, "frame_rate": 4, "mean": 0, "std": 1, "augment": "lights:up"}
    settings = {"seq_length": 16, "tokenizer": "bytes", "sources": ["a.jsonl"], "video": video}
    batches = take(mm.Recipe.from_dict(settings, folder=tmp_path), 9)
    levels = [levels_of(batch.media["pixel_values_videos"])[0] for batch in batches]
    assert all(np.diff(each).tolist() == [2, 2, 2] for each in levels) and len({each[0] for each in levels}) > 4
    assert batches[0].media["video_timestamp"].tolist() == [0, 0.5, 1, 1.5]
