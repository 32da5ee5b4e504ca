"""Under a processor, video travels as uint8, and each pipeline stage decodes only what it needs."""

import collections
from argparse import Namespace

import numpy as np
import pytest
import torch
import yaml
from media_support import noise, saved, tone
from support import assert_same, one_pass

import megatron_mmdata as mm

pytest.importorskip("torchvision")
pytest.importorskip("av")
import every_family
import families
from processor_support import alone, chat, noisy_movie, processor_output, recipe_of
from transformers.video_utils import VideoMetadata
from video_support import RATE, filmed, plain_decode

from megatron_mmdata.formats.records import Bad
from megatron_mmdata.media import video as built_in_video
from megatron_mmdata.media.hf import videos
from megatron_mmdata.media.hf.video_paths import VideoPath
from megatron_mmdata.stream.media import _Item

pytestmark = [pytest.mark.processor, every_family.QUIET]

SAMPLED = {"videos_kwargs": {"fps": 2, "do_sample_frames": True}}
THREE_FRAMES = {"videos_kwargs": {"num_frames": 3, "fps": None, "do_sample_frames": True}}


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    return lambda name: families.saved_family(name, folder)


def compact_of(stream, rows):
    return stream.reader.read(stream.builder(mm.Topology()), rows)


@pytest.mark.parametrize(
    ("name", "keywords"), [("qwen3_vl", SAMPLED), ("qwen2_5_vl", SAMPLED), ("onevision", THREE_FRAMES)]
)
def test_video_of_any_size_and_length_travels_as_uint8(family, tmp_path, name, keywords):
    model, processor = family(name)
    rng = np.random.default_rng(0)
    shapes = [(int(rng.integers(6, 20)), tuple(rng.integers(8, 150, 2).tolist())) for _ in range(6)]
    records = [chat(("video", noisy_movie(*shape))) for shape in [*shapes, (14, (64, 32))]]  # The last keeps its size.
    stream = mm.Stream(recipe_of(tmp_path, model, records, processor_kwargs=keywords, seq_length=4096))
    extras = compact_of(stream, [0]).extras
    assert extras["video_tiles"].dtype == torch.uint8 and not extras["pixel_values_videos"].numel()

    batch = stream[0]
    order = [int(document.rpartition(" ")[2]) - 1 for document in batch.documents]
    assert sorted(order) == list(range(7))
    made = processor_output(processor, [records[number] for number in order], keywords)
    for key in made.keys() - {"input_ids", "attention_mask", "mm_token_type_ids"}:
        assert torch.equal(batch.media[key], made[key]), key
    assert extras["video_tiles"].numel() == made["pixel_values_videos"].numel()


@pytest.mark.parametrize(("name", "keywords"), [("smolvlm", {"videos_kwargs": {"fps": 1}}), ("internvl", THREE_FRAMES)])
def test_frames_that_lie_among_pictures_travel_as_uint8_with_them(family, tmp_path, name, keywords):
    model, processor = family(name)
    files = [
        ("video", noisy_movie(8, (96, 64))),
        ("image", saved(noise(130, 77))),
        ("video", noisy_movie(14, (30, 50))),
    ]
    records = [chat(file) for file in files]
    stream = mm.Stream(recipe_of(tmp_path, model, records, processor_kwargs=keywords, seq_length=4096))
    assert not compact_of(stream, [0]).extras["pixel_values"].numel()

    batch = stream[0]
    sampled = {"videos_kwargs": {**keywords["videos_kwargs"], "do_sample_frames": True}}
    order = [int(document.rpartition(" ")[2]) - 1 for document in batch.documents]
    apart = [processor_output(processor, [records[number]], sampled)["pixel_values"] for number in order]
    if name == "smolvlm":  # Each record has a row, padded to the longest.
        expected = torch.nn.utils.rnn.pad_sequence([each[0] for each in apart], batch_first=True)
        assert batch.media["pixel_attention_mask"][..., 0, 0].sum(1).tolist() == [each.shape[1] for each in apart]
    else:
        expected = torch.cat(apart)
    assert len(order) == 3 and torch.equal(batch.media["pixel_values"], expected)


def test_a_fast_path_that_differs_from_the_processor_is_not_used(family, tmp_path, monkeypatch):
    usual = VideoPath.paint
    monkeypatch.setattr(VideoPath, "paint", lambda self, resizing, frame: usual(self, resizing, frame[::-1]))
    model, processor = families.saved_family("qwen3_vl", tmp_path)
    record = chat(("video", noisy_movie(8, (96, 64))))
    stream = mm.Stream(recipe_of(tmp_path, model, [record], pad="tight"))
    assert "video_tiles" not in compact_of(stream, [0]).extras
    expected = processor_output(processor, [record])["pixel_values_videos"]
    assert torch.equal(stream[0].media["pixel_values_videos"], expected)


def test_keyframes_come_with_their_own_times(family, tmp_path):
    model, processor = family("qwen3_vl")
    data = filmed(tmp_path, "h264").read_bytes()
    record = chat(("video", data))
    [batch] = alone(recipe_of(tmp_path, model, [record], video={"frames": 4, "decode": "keyframes"}))

    frames = plain_decode(data)
    numbers = [0, 20, 40, 60]  # The processor chooses 0, 23, 46 and 69.
    assert all(frames[number][2] for number in numbers)
    made = processor(
        text=[processor.apply_chat_template(record["messages"])],
        videos=[np.stack([frames[number][1] for number in numbers])],
        video_metadata=[VideoMetadata(len(frames), fps=RATE, frames_indices=numbers)],
        do_sample_frames=False,
        return_tensors="pt",
    )
    assert torch.equal(batch.input_ids, made["input_ids"])
    assert torch.equal(batch.media["pixel_values_videos"], made["pixel_values_videos"])


# Pipeline stages


@pytest.fixture
def work(monkeypatch):
    """Counts the items whose bytes are asked for, the clips that are decoded, and the frames that are resized."""
    counts = collections.Counter()

    def count(owner, name, key):
        usual = getattr(owner, name)

        def counted(*arguments):
            counts[key] += 1
            return usual(*arguments)

        monkeypatch.setattr(owner, name, counted)

    count(_Item, "read", "reads")
    count(_Item, "local_range", "reads")
    count(videos, "decode_frames", "clips")
    count(built_in_video, "decode_frames", "clips")
    count(VideoPath, "paint", "frames")
    return counts


def mixed_recipe(folder, name, model):
    picture, small = (("image", saved(noise(*size, 0))) for size in [(130, 77), (5, 60)])
    clips = [("video", noisy_movie(frames, size)) for frames, size in [(13, (96, 64)), (22, (64, 112))]]
    records = [chat(picture, clips[0], small), chat(clips[1]), chat(picture), chat()]
    keys = {"video": {"fps": 2}, "seq_length": 4096, "max_bad": 1}
    if name == "omni":
        heard = ("video", noisy_movie(12, (64, 96), np.random.default_rng(0).integers(-999, 999, 47_777, np.int16)))
        records += [chat(("audio", tone(16_000, 1.3)[0]), heard), chat(heard, clips[0])]
    if name == "built in":
        keys |= {"image": {"processor": str(model)}, "tokenizer": str(model)}
    return recipe_of(folder, model, records, **keys)


def on_stage(stream, stage, **options):
    [batch] = one_pass(stream, topology=mm.Topology(pp_rank=stage, pp_size=3), **options)
    return batch


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "omni", "built in"])
def test_each_stage_decodes_only_what_it_needs_and_all_agree(family, tmp_path, name, work, monkeypatch):
    recipe = mixed_recipe(tmp_path, name, family("qwen2_5_vl" if name == "built in" else name)[0])
    stream = mm.Stream(recipe, once=True, indexing="all")
    work.clear()

    middle, lean = on_stage(stream, 1), on_stage(stream, 1, stage_only=True)
    assert not work
    last = on_stage(stream, 2, stage_only=True)
    assert work["clips"] and not work["frames"]
    first = on_stage(stream, 0)
    assert work["frames"] or name == "built in"

    positions = first.media["mrope_position_ids"]
    assert (positions[0] != positions[1]).any()
    assert all(torch.equal(each.media["mrope_position_ids"], positions) for each in (middle, lean, last))
    assert torch.equal(middle.input_ids, first.input_ids) and not len(middle.media["pixel_values_videos"])
    for key in first.media.keys() & {"image_grid_thw", "video_grid_thw", "second_per_grid_ts", "video_second_per_grid"}:
        assert torch.equal(middle.media[key], first.media[key]), key
    assert_same(on_stage(stream, 1, stage_only=False), first)

    def fail(*_):
        raise Bad("its video cannot be decoded")

    monkeypatch.setattr(videos, "decode_frames", fail)
    monkeypatch.setattr(built_in_video, "decode_frames", fail)
    broken, last = on_stage(stream, 0), on_stage(stream, 2, stage_only=True)
    assert 0 < broken.loss_mask.sum() < first.loss_mask.sum() and torch.equal(last.loss_mask, broken.loss_mask)
    for key, value in first.media.items():
        is_blank = key in ("pixel_values_videos", "input_features", "feature_attention_mask", "video_timestamp")
        assert broken.media[key].shape == value.shape if is_blank else torch.equal(broken.media[key], value), key


@pytest.mark.parametrize("kind", ["external", "single"])
@pytest.mark.parametrize("mtp_layers", [0, 1])
def test_the_providers_middle_stage_decodes_nothing(family, tmp_path, work, monkeypatch, kind, mtp_layers):
    recipe = mixed_recipe(tmp_path, "qwen2_5_vl", family("qwen2_5_vl")[0])
    stream = mm.Stream(recipe)
    path = tmp_path / "recipe.yaml"
    settings = {"seq_length": 4096, "processor": str(recipe.processor), "video": {"fps": 2}, "sources": "data.jsonl"}
    path.write_text(yaml.safe_dump(settings))
    flags = Namespace(mmdata_recipe=str(path), mmdata_style="batch", dataloader_type=kind, micro_batch_size=1)
    flags.mtp_num_layers, flags.mmdata_workers = mtp_layers, 0 if kind == "external" else None
    expected = stream[0].media["mrope_position_ids"]
    work.clear()
    data = mm.provider([4, 0, 0], args=flags, topology=mm.Topology(pp_rank=1, pp_size=3))[0]
    batch = next(data) if kind == "external" else data[0]
    assert torch.equal(batch.media["mrope_position_ids"], expected) and not work
