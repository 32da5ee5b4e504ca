"""Omni models hear their videos, with their processor's interleaving and their model's positions."""

import numpy as np
import pytest
import torch
from media_support import noise, saved, tone, write_tar
from support import one_pass

pytest.importorskip("torchvision")
pytest.importorskip("av")
import every_family
import transformers
from processor_support import alone, chat, decoded_movie, inputs_of, noisy_movie, opened, recipe_of, samples_of

import megatron_mmdata as mm
from megatron_mmdata.formats.records import Bad
from megatron_mmdata.media.hf.videos import ProcessorVideos

pytestmark = [pytest.mark.processor, every_family.QUIET]
SOUNDS = {}
"""The samples of each video that has any."""


@pytest.fixture(scope="module", params=["qwen2_5_omni", "qwen3_omni_moe"])
def omni(request, tmp_path_factory):
    """Returns a family's folder, its processor, and its model without weights."""
    folder = tmp_path_factory.mktemp(request.param)
    processor, config = every_family.build(*every_family.processor_types()[request.param])
    for part in (processor, config):
        part.save_pretrained(folder)
    return folder, transformers.AutoProcessor.from_pretrained(folder), every_family.model_with_positions(config)


def video(frames, samples=0):
    sound = np.random.default_rng(samples).integers(-9000, 9000, samples, np.int16) if samples else None
    data = noisy_movie(frames, (64, 96), sound)
    if samples:
        SOUNDS[data] = sound.astype(np.float32) / 32768
    return "video", data


def theirs(processor, records, hears=True, fps=2):
    given = {"images": [], "videos": [], "video_metadata": [], "audio": []}
    owners = []
    for kind, data in (file for record in records for file in record["files"]):
        if kind == "image":
            given["images"].append(opened(data))
        elif kind == "audio":
            given["audio"].append(samples_of(data))
            owners.append(None)
        else:
            if hears and data in SOUNDS:
                given["audio"].append(SOUNDS[data])
                owners.append(len(given["videos"]))
            frames, metadata = decoded_movie(data)
            given["videos"].append(frames)
            given["video_metadata"].append(metadata)
    given = {name: value for name, value in given.items() if value}
    if set(owners) - {None} and hasattr(transformers.processing_utils, "OmniModalProcessorMixin"):
        given |= {"load_audio_from_video": True, "audio_from_video_indices": owners}
    elif set(owners) - {None}:
        given["use_audio_in_video"] = True
    texts = [processor.apply_chat_template(record["messages"]) for record in records]
    options = {"fps": fps, "do_sample_frames": True, "text_kwargs": {"padding": True}, "return_tensors": "pt"}
    return processor(text=texts, **given, **options)


def positions_of(model, made, hears=True):
    lengths = made["feature_attention_mask"].sum(-1) if "input_features" in made else None
    grids = made.get("image_grid_thw"), made["video_grid_thw"]
    arguments = made["attention_mask"], hears, lengths, made["video_second_per_grid"]
    return model.get_rope_index(made["input_ids"], *grids, *arguments)[0][:, 0]


def assert_like(batch, made):
    ours = inputs_of(batch)
    for name in made.keys() - {"attention_mask"}:
        assert torch.equal(ours[name], made[name]), name


def test_a_video_is_interleaved_with_its_sound(omni, tmp_path):
    folder, processor, model = omni
    picture, sound = ("image", saved(noise(90, 60))), ("audio", tone(16_000, 0.7)[0])
    records = [
        chat(video(20, 80_000)),
        chat(video(12)),
        chat(picture, video(16, 63_997), sound),
        chat(sound, video(8, 19_997), video(20, 80_000)),
    ]
    recipe = recipe_of(tmp_path, folder, records, video={"fps": 2}, seq_length=8192)
    made = [theirs(processor, [record]) for record in records]
    positions = [positions_of(model, each, hears=number != 1) for number, each in enumerate(made)]
    for batch, expected, wanted in zip(alone(recipe), made, positions, strict=True):
        assert_like(batch, expected)
        assert batch.media["mrope_position_ids"][:, 0].tolist() == wanted.tolist()
    changes = (made[0]["input_ids"][0] == processor.tokenizer.audio_token_id).int().diff().abs().sum()
    assert changes > 2

    [packed] = one_pass(recipe)
    order = [int(document.rpartition(" ")[2]) - 1 for document in packed.documents]
    for place, number in enumerate(order):
        is_own = packed.document_index[0] == place
        assert packed.input_ids[0, is_own].tolist() == made[number]["input_ids"][0].tolist()
        assert packed.media["mrope_position_ids"][:, 0, is_own].tolist() == positions[number].tolist()
    rows = [each for number in order for each in made[number].get("input_features", ())]
    for ours, mask, row in zip(*map(packed.media.get, ("input_features", "feature_attention_mask")), rows, strict=True):
        whole_frames = int(mask.sum()) - 2  # The last two see the padding, which depends on the longest sound.
        assert torch.equal(ours[:, :whole_frames], row[:, :whole_frames])
    is_sound = packed.input_ids == processor.tokenizer.audio_token_id
    assert packed.media["audio_token_index"][is_sound].tolist() == list(range(is_sound.sum()))


def test_a_record_may_have_a_silent_video_beside_one_with_sound(omni, tmp_path):
    folder, processor, model = omni
    files = [video(12), video(16, 64_000)]
    recipe = recipe_of(tmp_path, folder, [chat(*files), *map(chat, files)], video={"fps": 2}, seq_length=8192)
    both, *apart = alone(recipe)
    assert_like(both, theirs(processor, [chat(*files)]))
    # Each video has the positions that it has alone, and text counts on from the token before it.
    positions = both.media["mrope_position_ids"][:, 0]
    starts = (both.input_ids[0] == processor.tokenizer.vision_bos_token_id).nonzero()[:, 0]
    ends = (both.input_ids[0] == processor.tokenizer.vision_eos_token_id).nonzero()[:, 0]
    for start, end, single, file in zip(starts, ends, apart, files, strict=True):
        wanted = positions_of(model, theirs(processor, [chat(file)]), hears=file[1] in SOUNDS)
        assert single.input_ids[0, starts[0]] == both.input_ids[0, start]
        wanted = wanted[:, starts[0] - 1 : starts[0] + end - start + 2]
        ours = positions[:, start - 1 : end + 2]
        assert (ours - ours[0, 0]).tolist() == (wanted - wanted[0, 0]).tolist()
    assert (positions[:, ends[0] : starts[1]].diff() == 1).all()


def test_frames_are_taken_at_the_rate_that_the_positions_assume(omni, tmp_path):
    [batch] = alone(recipe_of(tmp_path, omni[0], [chat(video(32, 128_000))], seq_length=8192))
    assert batch.media["video_grid_thw"][0, 0] * batch.media["video_second_per_grid"][0] == 8


def test_hearing_can_be_turned_off(omni, tmp_path):
    record = chat(video(12, 48_000))
    keys = {"video": {"fps": 2}, "source": {"processor_kwargs": {"use_audio_in_video": False}}, "seq_length": 8192}
    [batch] = alone(recipe_of(tmp_path, omni[0], [record], **keys))
    assert_like(batch, theirs(omni[1], [record], hears=False))
    assert not len(batch.media["input_features"])


def test_a_heard_video_that_fails_to_decode_keeps_its_shapes(omni, tmp_path, monkeypatch):
    recipe = recipe_of(tmp_path, omni[0], [chat(video(12, 48_000))], video={"fps": 2}, seq_length=8192, max_bad=1)
    [sound] = alone(recipe)

    def fail(*_, **__):
        raise Bad("its video cannot be decoded")

    monkeypatch.setattr(ProcessorVideos, "decode", fail)
    [broken] = alone(recipe)
    assert not broken.loss_mask.any()
    assert torch.equal(broken.media["mrope_position_ids"], sound.media["mrope_position_ids"])


def test_sounds_of_every_length_have_positions_though_the_processor_cuts_its_probes(omni, tmp_path):
    members = []
    for samples in range(1200, 6401, 400):
        members += [(f"{samples}.wav", tone(16000, samples / 16000)[0]), (f"{samples}.txt", "hi")]
    settings = {"seq_length": 256, "packing": "none", "processor": str(omni[0]), "max_bad": 0}
    settings["processor_kwargs"] = {"audio_kwargs": {"max_length": 6400, "truncation": True}}
    recipe = mm.Recipe.from_dict(settings | {"sources": str(write_tar(tmp_path / "a.tar", members))})
    batches = one_pass(recipe)
    assert len({int(batch.media["audio_mask"].sum()) for batch in batches}) >= 4
    for batch in batches:  # With sound alone, every axis simply counts.
        positions = batch.media["mrope_position_ids"].flatten(1)[:, : batch.tokens]
        assert torch.equal(positions.long(), torch.arange(batch.tokens).expand(3, -1))
