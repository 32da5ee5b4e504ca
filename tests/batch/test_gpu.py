"""The kernels on a real device, against the host. These need no network, and are a stage of `make gpu-check`.

Its rehearsal runs them on the CPU, with the host's code in the kernels' place.
"""

import contextlib
import io
import itertools
import os
import wave

import numpy as np
import pytest
import torch
from media_support import IMAGE, movie, noise, saved, write_tar
from support import assert_same, recipe_for, take, write_parquet
from torch.utils.data import DataLoader
from trainer_support import flags_for

import megatron_mmdata as mm
from megatron_mmdata import _native
from megatron_mmdata.batch import kernels
from megatron_mmdata.plugin.dataset import RowDataset
from megatron_mmdata.plugin.job import Job
from megatron_mmdata.plugin.rows import ScriptRows

IS_REHEARSAL = "MMDATA_REHEARSAL" in os.environ
DEVICE = "cpu" if IS_REHEARSAL else "cuda"

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
pytestmark = [pytest.mark.gpu] if IS_REHEARSAL else [pytest.mark.gpu, needs_gpu]


def codons(**keys):
    return recipe_for("synthetic:codon", "codon", **{"seq_length": 192, "objective": "mlm", **keys})


def device_path():
    if not IS_REHEARSAL:
        return contextlib.nullcontext()
    from gpu_check.rehearsal import kernels_on_host

    return kernels_on_host()


def take_on_device(recipe, count, **options):
    with device_path():
        batches = take(recipe, count, device=DEVICE, **options)
    for batch in batches:
        assert {tensor.device.type for tensor in (batch.input_ids, batch.cu_seqlens, *batch.media.values())} == {DEVICE}
    return batches


def both(recipe, count=3, **options):
    """Pairs each of the device's batches with the host's."""
    return zip(take_on_device(recipe, count, **options), take(recipe, count, **options), strict=True)


def last_cp_rank(cp_size):
    return mm.Topology(cp_rank=cp_size - 1, cp_size=cp_size)


@contextlib.contextmanager
def no_synchronising():
    if IS_REHEARSAL:
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_gpu
def test_the_kernels_are_in_use():
    assert _native.cuda_obstacle(torch.cuda.current_device()) == ""
    assert kernels.has_kernels(kernels.resolve_device("cuda"))


@pytest.mark.parametrize("count", [0, 1, 1023, 1024, 1025, 300_000])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_cu_seq_lens(count, dtype):
    lengths = torch.randint(0, 5000, (count,), dtype=dtype, generator=torch.Generator().manual_seed(count))
    on_device = lengths.to(DEVICE)
    with no_synchronising():
        sums = mm.ops.cu_seq_lens(on_device)
    assert sums.device.type == DEVICE
    assert sums.tolist() == [0, *itertools.accumulate(lengths.tolist())]


@pytest.mark.parametrize("count", [0, 1000, 17_000_000])  # the last is more than one launch has threads
def test_mlm_mask(count):
    ids = torch.randint(0, 69, (count,), generator=torch.Generator().manual_seed(count))
    options = {"vocab_size": 69, "mask_id": 4, "special_ids": [0, 1, 3, 68], "seed": 5}
    on_device, on_host = mm.ops.mlm_mask(ids.to(DEVICE), **options), mm.ops.mlm_mask(ids, **options)
    for ours, expected in zip(on_device, on_host, strict=True):
        assert ours.device.type == DEVICE and torch.equal(ours.cpu(), expected)


@pytest.mark.parametrize(
    ("objective", "layout", "pad", "cp_size"),
    list(itertools.product(["causal", "mlm"], ["thd", "bshd"], ["fixed", "tight"], [1, 2, 3])),
)
def test_the_loader_equals_the_host(objective, layout, pad, cp_size):
    recipe = codons(objective=objective, layout=layout, pad=pad)
    topology = mm.Topology(cp_rank=cp_size // 2, cp_size=cp_size)
    for on_device, on_host in both(recipe, micro_batch_size=900, topology=topology, workers=2):
        assert_same(on_device, on_host)


@pytest.mark.parametrize("keys", [{"packing": "concat"}, {"overlong": "split", "align": 8}, {"packing": "none"}])
@pytest.mark.parametrize("cp_size", [1, 2])
def test_text_that_is_cut_equals_the_hosts(keys, cp_size):
    recipe = recipe_for("synthetic:text", seq_length=256, **keys)
    for on_device, on_host in both(recipe, micro_batch_size=5, topology=last_cp_rank(cp_size)):
        assert_same(on_device, on_host)


@pytest.mark.parametrize(("reset_position_ids", "eod_mask_loss"), [(False, False), (False, True), (True, False)])
@pytest.mark.parametrize("cp_size", [1, 2])
def test_megatrons_positions_and_end_labels_equal_the_hosts(reset_position_ids, eod_mask_loss, cp_size):
    keys = {"reset_position_ids": reset_position_ids, "eod_mask_loss": eod_mask_loss}
    recipe = codons(objective="causal", layout="bshd", packing="concat", seq_length=2048, **keys)
    for on_device, on_host in both(recipe, micro_batch_size=5, topology=last_cp_rank(cp_size)):
        assert len(on_host.documents) > 10  # so documents end inside the rows
        assert_same(on_device, on_host)


def test_a_middle_pipeline_stage_equals_the_hosts():
    topology = mm.Topology(cp_size=2, pp_rank=1, pp_size=3)
    for on_device, on_host in both(codons(), micro_batch_size=5, topology=topology, stage_only=True):
        assert on_device.input_ids.numel() == 0
        assert_same(on_device, on_host)


@pytest.mark.parametrize("layout", ["thd", "bshd"])
def test_the_rows_for_megatrons_own_script_equal_the_hosts(tmp_path, layout):
    recipe = codons(objective="causal", layout=layout)
    convert = ScriptRows("gpt", Job.from_args(flags_for(tmp_path, create_attention_mask_in_dataloader=True)), recipe)
    for on_device, on_host in both(recipe, micro_batch_size=5):
        torch.testing.assert_close(convert(on_device), convert(on_host), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("cp_size", [1, 2])
def test_pairs_fields_and_weights_equal_the_hosts(tmp_path, cp_size):
    columns = {"prompt": ["ab"] * 9, "chosen": ["c" * n for n in range(1, 10)], "rejected": ["dd"] * 9}
    path = write_parquet(tmp_path / "a.parquet", **columns, w=[n / 4 for n in range(9)])
    recipe, topology = recipe_for(path, source={"keep": ["w"], "loss_weight": "w"}), mm.Topology(cp_size=cp_size)
    [on_host] = take(recipe, 1, topology=topology, consumed=1)
    with device_path(), mm.Loader(recipe, topology=topology, device=DEVICE) as loader:
        next(loader)  # the first is compared with the host's, which waits
        with no_synchronising():
            on_device = next(loader)
            tensors = (on_device.document_index, on_device.pairs, on_device.fields["w"])
    assert {tensor.device.type for tensor in tensors} == {DEVICE}
    assert_same(on_device, on_host)
    assert on_device.documents == on_host.documents
    assert torch.equal(on_device.fields["w"].cpu(), on_host.fields["w"])


def captioned_tar(folder, suffix, media):
    members = []
    for number, data in enumerate(media):
        members += [(f"{number}.{suffix}", data), (f"{number}.txt", "word " * (number + 1))]
    return write_tar(folder / "a.tar", members)


def pictures_in(folder):
    return captioned_tar(folder, "png", [saved(noise(60 + 9 * n, 90 - 4 * n, seed=n)) for n in range(8)])


COLOURS = {"mean": [0.48, 0.46, 0.41], "std": [0.27, 0.26, 0.28]}


@pytest.mark.parametrize("cp_size", [1, 2])
@pytest.mark.parametrize("layout", ["thd", "bshd"])
def test_pictures_equal_the_hosts(tmp_path, layout, cp_size):
    recipe = recipe_for(pictures_in(tmp_path), image=IMAGE | COLOURS | {"size": 32}, layout=layout, max_bad=0)
    for on_device, on_host in both(recipe, micro_batch_size=2, topology=last_cp_rank(cp_size), workers=2):
        assert on_host.media["pixel_values"].std() > 0.1
        assert_same(on_device, on_host)


@pytest.mark.parametrize("cp_size", [1, 2])
def test_patches_and_three_axis_positions_equal_the_hosts(tmp_path, cp_size):
    (tmp_path / "preprocessor_config.json").write_text(
        '{"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 14, "merge_size": 2, "temporal_patch_size": 2,'
        ' "min_pixels": 3136, "max_pixels": 12544}'
    )
    image = {"processor": str(tmp_path), "token_id": 300}
    recipe = recipe_for(pictures_in(tmp_path), image=image, seq_length=128, max_bad=0)
    for on_device, on_host in both(recipe, topology=last_cp_rank(cp_size)):
        assert len(on_host.media["image_grid_thw"]) and "mrope_position_ids" in on_host.media
        assert_same(on_device, on_host)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("as_dict", [False, True])
def test_large_pictures_from_a_dataloaders_workers_equal_the_hosts(tmp_path, as_dict):
    """This is the way of `--dataloader-type single`: shared memory, torch's pin-memory thread, and then the device."""

    def tensors_of(batch):
        return {"tokens": batch.input_ids, "pixels": batch.media["pixel_values"]}

    recipe = recipe_for(pictures_in(tmp_path), image=IMAGE | COLOURS | {"size": 512}, packing="none", max_bad=0)
    dataset = RowDataset(mm.Stream(recipe), 24, mm.Topology(), tensors_of if as_dict else None, True, False)
    loader = DataLoader(dataset, 2, num_workers=2, pin_memory=not IS_REHEARSAL, timeout=120)
    with device_path():
        on_device = [dict(each) if as_dict else tensors_of(each) for each in loader]
    for tensors, on_host in zip(on_device, take(recipe, 12, micro_batch_size=2), strict=True):
        assert {tensor.device.type for tensor in tensors.values()} == {DEVICE}
        torch.testing.assert_close(tensors, tensors_of(on_host), rtol=0, atol=0, check_device=False)


def test_a_processors_pictures_equal_the_hosts(tmp_path):
    pytest.importorskip("torchvision")
    pytest.importorskip("transformers").CLIPImageProcessor(size=28, crop_size=28).save_pretrained(tmp_path / "clip")
    recipe = recipe_for(pictures_in(tmp_path), processor=str(tmp_path / "clip"), image={"tokens": 4}, max_bad=0)
    for on_device, on_host in both(recipe, micro_batch_size=2):
        assert on_host.media["pixel_values"].shape[1:] == (3, 28, 28)
        assert_same(on_device, on_host)


@pytest.mark.parametrize("cp_size", [1, 2])
def test_video_equals_the_hosts(tmp_path, cp_size):
    pytest.importorskip("av")
    path = captioned_tar(tmp_path, "mp4", [movie(10 + 7 * n) for n in range(4)])
    recipe = recipe_for(path, image=IMAGE | COLOURS, video={"frames": 4, "token_id": 301}, max_bad=0)
    for on_device, on_host in both(recipe, micro_batch_size=2, topology=last_cp_rank(cp_size)):
        assert on_host.media["pixel_values_videos"].std() > 0.01
        assert_same(on_device, on_host)


def chirp(seconds):
    """A rising tone over faint noise, so that the features take their whole range."""
    times = np.arange(int(16_000 * seconds)) / 16_000
    samples = 9000 * np.sin(2 * np.pi * 3000 * times**2) + np.random.default_rng(0).normal(0, 2, len(times))
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(samples.astype(np.int16).tobytes())
    return buffer.getvalue()


@pytest.mark.parametrize("cp_size", [1, 2])
def test_sound_is_close_to_the_hosts_under_autocast(tmp_path, cp_size):
    pytest.importorskip("av")
    path = captioned_tar(tmp_path, "wav", [chirp(0.3 + 0.2 * n) for n in range(4)])
    recipe = recipe_for(path, audio={"max_seconds": 1, "token_id": 302}, seq_length=128, max_bad=0)
    options = {"micro_batch_size": 2, "topology": last_cp_rank(cp_size)}
    with torch.autocast(DEVICE, torch.bfloat16):
        batches = take_on_device(recipe, 3, **options)
    for on_device, on_host in zip(batches, take(recipe, 3, **options), strict=True):
        features, expected = on_device.media.pop("input_features"), on_host.media.pop("input_features")
        assert expected.std() > 0.1
        torch.testing.assert_close(features.cpu(), expected, rtol=0, atol=kernels.FEATURE_TOLERANCE)
        assert_same(on_device, on_host)


@needs_gpu
def test_work_queues_behind_the_callers_stream_without_waiting():
    with mm.Loader(codons(), micro_batch_size=8, device="cuda") as loader, torch.cuda.stream(torch.cuda.Stream()):
        warm = [next(loader) for _ in range(24)]  # so that no allocation below has to ask the driver
        del warm
        lengths = torch.zeros(9, dtype=torch.int32, device="cuda")
        mm.ops.cu_seq_lens(lengths.add(1))
        torch.cuda.synchronize()
        torch.cuda._sleep(4_000_000_000)
        with no_synchronising():
            sums, batches = mm.ops.cu_seq_lens(lengths.add(1)), [next(loader) for _ in range(4)]
        assert not torch.cuda.current_stream().query()
        assert sums.tolist() == list(range(10))
        for on_gpu, on_host in zip(batches, take(codons(), 4, micro_batch_size=8, consumed=192), strict=True):
            assert_same(on_gpu, on_host)


@needs_gpu
def test_without_kernels_the_host_path_gives_the_same(monkeypatch):
    monkeypatch.setattr(_native, "cuda_obstacle", lambda _: "this installation was built without them")
    kernels.has_kernels.cache_clear()
    try:
        with pytest.warns(UserWarning, match="cannot run") as caught:
            batches = take(codons(), 3, device="cuda")
    finally:
        kernels.has_kernels.cache_clear()
    assert sum("cannot run" in str(warning.message) for warning in caught) == 1
    assert batches[2].labels.is_cuda
    assert_same(batches[2], take(codons(), 3)[2])
