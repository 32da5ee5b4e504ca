"""Each key that limits a processor's pixels or frames has its effect or is refused, in the recipe and in a source."""

import PIL.Image
import pytest
import torch
from media_support import noise, saved
from support import one_pass

import megatron_mmdata as mm
from megatron_mmdata.formats.records import Blob
from megatron_mmdata.media.base import StoredItem

pytest.importorskip("torchvision")
pytest.importorskip("av")
import every_family
import families
import transformers
from processor_support import alone, chat, inputs_of, noisy_movie, processor_output, recipe_of

pytestmark = [pytest.mark.processor, every_family.QUIET]


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")

    def saved_family(name):
        if name in families.FAMILIES:
            return families.saved_family(name, folder)
        if not (folder / name).exists():
            for part in every_family.build(*every_family.processor_types()[name]):
                part.save_pretrained(folder / name)
        return folder / name, transformers.AutoProcessor.from_pretrained(folder / name)

    return saved_family


@pytest.mark.parametrize(
    ("name", "keys", "frames"),
    [
        ("qwen3_vl", {}, 60),
        ("qwen3_vl", {"video": {"max_frames": 8}}, 8),
        ("qwen3_vl", {"processor_kwargs": {"max_frames": 8}}, 8),
        ("qwen3_vl", {"source": {"processor_kwargs": {"videos_kwargs": {"max_frames": 8}}}}, 8),
        ("qwen3_vl", {"video": {"fps": 1}, "source": {"processor_kwargs": {"num_frames": 6}}}, 6),
        ("qwen3_vl", {"video": {"frames": 48}}, 48),
        ("qwen2_5_vl", {"processor_kwargs": {"fps": 1}}, 30),
        ("qwen2_5_vl", {"video": {"fps": 2, "max_frames": 10}}, 10),
    ],
)
def test_a_limit_on_frames_has_its_effect(family, tmp_path, name, keys, frames):
    record = chat(("video", noisy_movie(120, (32, 32))))
    [batch] = alone(recipe_of(tmp_path, family(name)[0], [record], **keys))
    assert 2 * batch.media["video_grid_thw"][0, 0] == frames


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("glm4v", {"video": {"frames": 4}}, "`video.frames` or `num_frames` has no effect.*by `fps`"),
        ("qwen2_5_vl", {"video": {"max_frames": 8}}, "`max_frames` has no effect.*by `fps`"),
        ("gemma3", {"processor_kwargs": {"pan_and_scan_max_num_crops": 2}}, "`pan_and_scan_max_num_crops` has no"),
        ("qwen3_vl", {"source": {"processor_kwargs": {"max_pixel": 2}}}, "`max_pixel`, which .* does not take"),
        ("gemma3", {"source": {"processor_kwargs": {"size": families.square(28)}}}, "cannot share a micro-batch"),
    ],
)
def test_a_limit_that_would_have_no_effect_is_refused(family, tmp_path, name, keys, message):
    with pytest.raises(mm.RecipeError, match=message):
        mm.Stream(recipe_of(tmp_path, family(name)[0], [chat()], **keys))


@pytest.mark.parametrize(
    ("name", "budget", "theirs"),
    [
        ("qwen2_5_vl", {"max_pixels": 4000}, {"size": {"shortest_edge": 56 * 56, "longest_edge": 4000}}),
        ("internvl", {"max_patches": 2}, {"max_patches": 2}),
        ("minicpmv4_7", {"max_slice_nums": 1}, {"max_slice_nums": 1}),
    ],
)
def test_sources_with_budgets_of_their_own_share_a_micro_batch(family, tmp_path, name, budget, theirs):
    (model, processor), record = family(name), chat(("image", saved(noise(700, 500))))
    recipe_of(tmp_path, model, [record])
    (tmp_path / "small.jsonl").write_bytes((tmp_path / "data.jsonl").read_bytes())
    sources = ["data.jsonl", {"path": "small.jsonl", "processor_kwargs": budget}]
    [batch] = one_pass(recipe_of(tmp_path, model, [record], sources=sources, seq_length=4096), micro_batch_size=2)
    made = [processor_output(processor, [record], theirs if "small" in each else {}) for each in batch.documents]
    assert made[0]["input_ids"].numel() != made[1]["input_ids"].numel()

    for place, expected in enumerate(made):
        assert batch.input_ids[batch.document_index == place].tolist() == expected["input_ids"][0].tolist()
    expected = torch.cat([each["pixel_values"] for each in made], -1 if name == "minicpmv4_7" else 0)
    assert torch.equal(inputs_of(batch)["pixel_values"], expected)


def test_video_whose_tokens_depend_on_its_content_is_refused_with_the_remedy(family, tmp_path):
    (model, processor), record = family("video_llama_3"), chat(("video", noisy_movie(8, (64, 64))))
    with pytest.raises(mm.RecipeError, match=r"depends on the content.*use_token_compression: false"):
        mm.Stream(recipe_of(tmp_path, model, [record]))
    keywords = {"use_token_compression": False}
    [batch] = alone(recipe_of(tmp_path, model, [record], processor_kwargs=keywords))
    for name, value in processor_output(processor, [record], keywords).items():
        assert name == "attention_mask" or torch.equal(inputs_of(batch)[name], value)


def test_videos_that_the_processor_cannot_stack_stop_with_the_remedy(family, tmp_path):
    records = [chat(("video", noisy_movie(frames, (32, 32)))) for frames in (4, 6)]
    with pytest.raises(mm.DataError, match=r"cannot be one tensor.*`video.frames`"):
        one_pass(recipe_of(tmp_path, family("onevision")[0], records))


@pytest.mark.parametrize("name", ["llava", "janus", "aria", "pixtral", "gemma3"])
@pytest.mark.parametrize("size", [(330, 190), (150, 400)])
def test_a_preview_shows_the_picture_where_the_model_gets_it(family, tmp_path, name, size):
    picture = PIL.Image.new("RGB", size)
    picture.paste("white", (size[0] // 3, size[1] // 2, size[0] // 2, size[1] * 2 // 3))
    model, processor = family(name)
    black, marked = (
        processor_output(processor, [chat(("image", saved(each)))])["pixel_values"][0, 0]
        for each in (PIL.Image.new("RGB", size), picture)
    )
    theirs = PIL.Image.fromarray((marked - black > (marked - black).max() / 2).numpy())

    [images] = mm.Stream(recipe_of(tmp_path, model, [chat()])).modalities
    item = StoredItem(images.measure(Blob.of(saved(picture))), lambda: saved(picture))
    [[ours]] = images.previews({}, [item])
    assert ours.size == theirs.size
    assert ours.point(lambda level: level > 127).getbbox() == pytest.approx(theirs.getbbox(), abs=2)
