"""`processor:`, held against each family's own processor and model."""

import functools
import json
import logging
import pickle
import shutil

import numpy as np
import pytest
import torch
from media_support import movie, noise, saved, tone, write_tar
from support import X, assert_same, one_pass, take

import megatron_mmdata as mm
from megatron_mmdata.cli.main import main
from megatron_mmdata.media import tiler

pytest.importorskip("torchvision")
pytest.importorskip("av")
import families
from processor_support import alone, chat, inputs_of, opened, recipe_of
from transformers.video_utils import load_video

pytestmark = [
    pytest.mark.processor,
    # Transformers' own video loader, which gives the expected tensors, reads attributes that PyAV has deprecated.
    pytest.mark.filterwarnings("ignore:VideoStream.(height|width) is deprecated:DeprecationWarning"),
]

SIZES = [(130, 47), (60, 200), (57, 57), (333, 251), (20, 31)]
OF_PICTURES = [name for name in families.FAMILIES if name != "qwen2_audio"]
OF_VIDEO = {
    "internvl": {"frames": 3},
    "onevision": {"frames": 3},
    "smolvlm": {"fps": 1},
    "qwen2_5_vl": {"fps": 2},
    "qwen3_vl": {"fps": 2},
    "omni": {"fps": 2},
}
OF_AUDIO = ["qwen2_audio", "omni"]
MARKS = {"qwen2_5_vl": families.QWEN_MARKS["image"], "qwen3_vl": families.QWEN_MARKS["image"]}
MARKS["omni"] = "<|vision_bos|><|IMAGE|><|vision_eos|>"


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    return lambda name: families.saved_family(name, folder)


def picture(number, kind="JPEG"):
    return saved(noise(*SIZES[number % len(SIZES)], number), kind)


def theirs(processor, folder, record, text=None, video=None):
    """What the processor makes of a record, given the files as a user would give them."""
    given = {}
    for place, (kind, data) in enumerate(record["files"]):
        if kind == "image":
            given.setdefault("images", [[]])[0].append(opened(data))
        elif kind == "audio":
            given.setdefault("audio", []).append(np.frombuffer(data[44:], np.int16).astype(np.float32) / 32768)
        else:
            (path := folder / f"{place}.mp4").write_bytes(data)
            frames, metadata = load_video(str(path), backend="pyav")
            given.setdefault("videos", []).append(frames)
            given.setdefault("video_metadata", []).append(metadata)
            given |= {"do_sample_frames": True, "fps": video.get("fps")}
            given |= {"num_frames": video["frames"]} if "frames" in video else {}
    text = text or processor.apply_chat_template(record["messages"], processor.chat_template, tokenize=False)
    made = processor(text=[text], **given, add_special_tokens=not text.startswith("<s>"), return_tensors="pt")
    made.pop("video_metadata", None)
    return made


def assert_like(batch, made):
    inputs = inputs_of(batch)
    for name, value in made.items():
        if name != "attention_mask":
            torch.testing.assert_close(
                inputs[name], value, rtol=0, atol=0, msg=lambda text, name=name: f"{name}: {text}"
            )


def assert_same_loss(name, recipe, records, made):
    """Packed, as the model gives for each record by itself, with positions of its own making."""
    model, total, count = families.tiny_model(name), 0, 0
    with torch.no_grad():
        for batch, inputs in zip(alone(recipe), made, strict=True):
            logits = model(**inputs, use_cache=False).logits
            for owner in model.modules():
                if hasattr(owner, "rope_deltas"):
                    owner.rope_deltas = None
            total += torch.nn.functional.cross_entropy(logits[0], batch.labels[0], reduction="sum")
            count += (batch.labels != X).sum()
        [packed] = one_pass(recipe, micro_batch_size=4)
        assert len(packed.documents) == len(records)
        logits = model(**inputs_of(packed)).logits
    torch.testing.assert_close(torch.nn.functional.cross_entropy(logits[0], packed.labels[0]), total / count)


def check_chats(name, family, folder, records, **keys):
    model, processor = family(name)
    recipe = recipe_of(folder, model, records, **keys)
    made = [theirs(processor, folder, record, video=keys.get("video")) for record in records]
    for batch, inputs in zip(alone(recipe), made, strict=True):
        assert_like(batch, inputs)
        assert processor.decode(batch.labels[batch.labels != X]).strip() == "Noise.<|im_end|>"
    assert_same_loss(name, recipe, records, made)


@pytest.mark.parametrize("name", OF_PICTURES)
def test_chats_with_pictures(family, tmp_path, name):
    records = [chat(("image", picture(number, "PNG" if number == 2 else "JPEG"))) for number in range(5)]
    check_chats(name, family, tmp_path, [*records, chat(), chat(("image", picture(5)), ("image", picture(6)))])


@pytest.mark.parametrize("name", OF_VIDEO)
def test_chats_with_video(family, tmp_path, name):
    records = [chat(("video", movie(41))), chat(("video", movie(70, size=(80, 128)))), chat(("image", picture(1)))]
    check_chats(name, family, tmp_path, records, video=OF_VIDEO[name])


@pytest.mark.parametrize("name", OF_AUDIO)
def test_chats_with_audio(family, tmp_path, name):
    sounds = [("audio", tone(16_000, seconds)[0]) for seconds in (0.51, 2, 1.3, 1.301, 1.31)]
    mixed = [chat(("image", picture(0)), sounds[1], ("video", movie(30)))] if name == "omni" else []
    records = [*(chat(each) for each in sounds), chat(*sounds[:2]), *mixed]
    check_chats(name, family, tmp_path, records, **({"video": {"fps": 2}} if mixed else {}))


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "omni"])
def test_positions_are_the_models_on_every_cp_rank_and_stage(family, tmp_path, name):
    (model, processor), record = family(name), chat(("image", picture(0)), ("video", movie(60)), ("image", picture(1)))
    recipe = recipe_of(tmp_path, model, [record], video={"fps": 2}, align=4, pad="tight")
    made, tiny = theirs(processor, tmp_path, record, video={"fps": 2}), families.tiny_model(name)
    if name == "omni":
        grids = made["image_grid_thw"], made["video_grid_thw"], made["attention_mask"]
        wanted = tiny.get_rope_index(made["input_ids"], *grids, second_per_grids=made["video_second_per_grid"])[0]
    else:
        wanted = tiny.model.get_rope_index(**made)[0]
    topology = mm.Topology(cp_rank=1, cp_size=2, pp_rank=1, pp_size=3)
    [batch] = take(recipe, 1, topology=topology, stage_only=True)
    assert "pixel_values" not in batch.media
    assert batch.media["whole_mrope_position_ids"][..., : wanted.shape[-1]].tolist() == wanted.tolist()


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize("is_usual", [True, False])
def test_the_model_is_asked_for_positions_unless_ours_are_the_same(name, is_usual, tmp_path, monkeypatch):
    (model, processor), tiny, calls = families.saved_family(name, tmp_path), families.tiny_model(name).model, []
    usual = type(tiny).get_rope_index

    @functools.wraps(usual)
    def get_rope_index(*arguments, **keywords):
        calls.append(1)
        positions, rest = usual(*arguments, **keywords)
        return positions if is_usual else positions.flip(0), rest

    monkeypatch.setattr(type(tiny), "get_rope_index", get_rope_index)
    records = [chat(*(("image", picture(first + more)) for more in range(first))) for first in range(4)]
    recipe = recipe_of(tmp_path, model, records)
    with mm.Loader(recipe, micro_batch_size=2, once=True, workers=0) as loader:
        calls.clear()
        [batch] = loader
    assert len(calls) == (0 if is_usual else 3)
    for place, document in enumerate(batch.documents):
        made = theirs(processor, tmp_path, records[int(document.rpartition(" ")[2]) - 1])
        wanted = tiny.get_rope_index(**{"image_grid_thw": None, **made})[0][:, 0]
        found = batch.media["mrope_position_ids"].flatten(1)[:, batch.document_index.flatten() == place]
        assert found.tolist() == wanted.tolist()


@pytest.mark.parametrize("name", OF_PICTURES)
def test_captions_prompts_and_interleaved_text(family, tmp_path, name):
    model, processor = family(name)
    mark, one, two = MARKS.get(name, processor.image_token), ("image", picture(0)), ("image", picture(3))
    shapes = [
        ({"text": "\nNoise.", "files": [one]}, f"{mark}\nNoise.", "Noise."),
        ({"prompt": "What is it?", "completion": " Noise.", "files": [two]}, f"{mark}What is it? Noise.", "Noise."),
        ({"prompt": "And <image> it?", "completion": " More", "files": [two]}, f"And {mark} it? More", "More"),
        ({"text": "is<image>it?\n<image>", "files": [one, two]}, f"is{mark}it?\n{mark}", "it?"),
    ]
    for record, text, trained in shapes[: 3 if name == "onevision" else 4]:
        [batch] = alone(recipe_of(tmp_path, model, [record]))
        assert_like(batch, theirs(processor, tmp_path, record, text + "<|im_end|>"))
        labels = processor.decode(batch.labels[batch.labels != X]).removesuffix("<|im_end|>").strip()
        assert labels == trained or (labels.endswith(trained) and labels.startswith(("is", "s")))


@pytest.mark.parametrize("name", [name for name in OF_PICTURES if name != "pixtral"])
def test_the_fast_path_is_the_processor_at_any_size(family, tmp_path, name):
    model, processor = family(name)
    [images, *_] = mm.Stream(recipe_of(tmp_path, model, [chat()])).modalities
    rng, mark = np.random.default_rng(0), MARKS.get(name, processor.image_token)
    for _ in range(12):
        pictures = [noise(*rng.integers(8, 300, 2).tolist()) for _ in range(3)]
        made = processor(text=[mark] * 3, images=[[each] for each in pictures], padding=True, return_tensors="pt")
        measured = [images.examine(mm.formats.records.Blob.of(saved(each))) for each in pictures]
        media = [[images.decode(saved(each), found[0], None)] for each, found in zip(pictures, measured, strict=True)]
        compact = images.fast_path.load(media)
        for key, value in (finished := images.finish(compact)).items():
            assert torch.equal(value, made[key]), key
        tiles, groups = compact["tiles"], compact.get("tile_groups", [])
        on_any_device = images.fast_path.normalization.apply_with_torch(tiles, images.fast_path.repeats, groups)
        assert torch.equal(on_any_device.flatten(), finished["pixel_values"].flatten())
        counts = (made["input_ids"] == images.token_id).sum(1).tolist()
        assert [(pattern.ids == images.token_id).sum() for _, pattern in measured] == counts


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen2_audio"])
def test_media_does_not_follow_the_trainers_precision(family, tmp_path, name):
    item = ("audio", tone(16_000, 1)[0]) if name in OF_AUDIO else ("image", picture(0))
    stream = mm.Stream(recipe_of(tmp_path, family(name)[0], [chat(item)]))
    expected = stream[0]
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(stream[0], expected)
    if name in OF_PICTURES:
        fast_path, tiles = stream.modalities[0].fast_path, torch.arange(255, dtype=torch.uint8).view(1, -1, 3)
        normalised = fast_path.normalization.apply_with_torch(tiles)
        torch.set_default_dtype(torch.bfloat16)
        try:
            tiler._constants_on.cache_clear()  # so that the constants are made under this default too
            assert torch.equal(fast_path.normalization.apply_with_torch(tiles), normalised)
            made_now = type(fast_path)(stream.modalities[0].processor, False)
            assert torch.equal(made_now.normalization.apply_with_torch(tiles), normalised)
        finally:
            torch.set_default_dtype(torch.float32)


def test_the_released_smolvlm(tmp_path):
    import transformers

    name, record = "HuggingFaceTB/SmolVLM-256M-Instruct", chat(("image", saved(noise(640, 480), "JPEG")))
    [batch] = alone(recipe_of(tmp_path, None, [record], image={"processor": name}))
    assert_like(batch, theirs(transformers.AutoProcessor.from_pretrained(name), tmp_path, record))
    assert batch.media["pixel_values"].shape[:2] == (1, 13)


def test_keywords_reach_the_processor(family, tmp_path):
    (model, processor), record = family("gemma3"), chat(("image", saved(noise(900, 260))))
    options = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 256}
    options |= {"pan_and_scan_max_num_crops": 4, "pan_and_scan_min_ratio_to_activate": 1.2}
    [batch] = alone(recipe_of(tmp_path, model, [record], processor_kwargs=options))
    text = processor.apply_chat_template(record["messages"], tokenize=False)
    given = {"text": text, "images": opened(record["files"][0][1]), "add_special_tokens": False}
    assert_like(batch, processor(**given, **options, return_tensors="pt"))
    assert len(batch.media["pixel_values"]) == 4


def test_keywords_may_be_grouped_by_kind(family, tmp_path):
    (model, processor), record = family("internvl"), chat(("image", saved(noise(333, 251))))
    options = {"images_kwargs": {"max_patches": 6}}
    [batch] = alone(recipe_of(tmp_path, model, [record], processor_kwargs=options))
    text = processor.apply_chat_template(record["messages"], tokenize=False)
    given = {"text": text, "images": opened(record["files"][0][1]), "add_special_tokens": False, "return_tensors": "pt"}
    assert_like(batch, processor(**given, **options))
    assert (len(batch.media["pixel_values"]), len(processor(**given)["pixel_values"])) == (7, 13)


def test_video_has_a_pixel_limit_of_its_own(family, tmp_path):
    record = chat(("image", saved(noise(112, 84))), ("video", movie(20, size=(160, 160))))
    [batch] = alone(recipe_of(tmp_path, family("qwen2_5_vl")[0], [record], video={"fps": 2, "max_pixels": 56 * 56}))
    assert (batch.media["image_grid_thw"].tolist(), batch.media["video_grid_thw"].tolist()) == (
        [[1, 6, 8]],
        [[2, 4, 4]],
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"processor_kwargs": {"max_patchs": 2}}, "`max_patchs`, which .* does not take.*`max_patches`"),
        ({"image": {"decode": "fast"}}, "`image.decode` has no effect"),
        ({"image": {"max_pixels": 9999}}, "no limits on the pixels"),
        ({"tokenizer": "bytes"}, "Leave `tokenizer` out"),
    ],
)
def test_what_would_have_no_effect_is_refused(family, tmp_path, keys, message):
    with pytest.raises(mm.RecipeError, match=message):
        mm.Stream(recipe_of(tmp_path, family("internvl")[0], [chat()], **keys))


@pytest.mark.parametrize(
    ("name", "files", "cause"),
    [
        ("qwen2_audio", lambda: [("audio", tone(16_000, 31)[0])], "longer than the 30 seconds"),
        ("qwen2_audio", lambda: [("audio", tone(16_000, 0.01)[0])], "too short"),
        ("qwen2_5_vl", lambda: [("image", saved(noise(2500, 10)))], "processor refuses its image.*aspect ratio"),
        ("smolvlm", lambda: [("image", picture(0)), ("video", movie(20))], "both pictures and video"),
    ],
)
def test_what_the_processor_cannot_take_is_a_bad_sample(family, tmp_path, name, files, cause):
    with pytest.raises(mm.DataError, match=cause):
        mm.Stream(recipe_of(tmp_path, family(name)[0], [chat(*files())]))


@pytest.mark.parametrize("name", ["smolvlm", "pixtral"])
def test_a_picture_that_fails_to_decode_is_not_trained_on(family, tmp_path, name):
    whole = picture(3)
    records = [chat(("image", whole[: len(whole) // 2])), chat(("image", whole))]
    broken, sound = alone(recipe_of(tmp_path, family(name)[0], records, max_bad=1))
    assert not broken.loss_mask.any() and sound.loss_mask.any()
    assert broken.media["pixel_values"].shape == sound.media["pixel_values"].shape


def test_pictures_whose_tokens_depend_on_each_other_are_never_parted(family, tmp_path, caplog):
    record = chat(("image", picture(0)))
    record["messages"] += chat(("image", picture(1)))["messages"]
    record["files"] *= 2
    model = family("onevision")[0]
    [whole] = alone(recipe_of(tmp_path, model, [record]))
    last = int(whole.media["image_mask"][0].nonzero()[-1])
    with caplog.at_level(logging.WARNING):
        [batch] = alone(recipe_of(tmp_path, model, [record, chat()], seq_length=last, max_bad=0.5))
    assert not batch.media["image_mask"].any() and "1 left out" in caplog.text


def test_a_processor_that_cannot_be_used_is_refused_unless_the_recipe_names_the_placeholder(tmp_path):
    settings = {"image_processor_type": "Qwen2VLImageProcessor", "processor_class": "LlavaNextProcessor"}
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "preprocessor_config.json").write_text(json.dumps(settings))
    record, image = {"text": "ab", "files": [("image", saved(noise(56, 56)))]}, {"processor": "broken"}
    with pytest.raises(mm.RecipeError, match="cannot be loaded by Transformers"):
        mm.Stream(recipe_of(tmp_path, None, [record], tokenizer="bytes", image=image))
    [batch] = alone(recipe_of(tmp_path, None, [record], tokenizer="bytes", image=image | {"token_id": 300}))
    assert batch.input_ids.tolist() == [[300, 300, 300, 300, 97, 98, 256]]


def test_a_bare_image_processor_needs_tokens(tmp_path):
    import transformers

    (processor := transformers.Siglip2ImageProcessor(max_num_patches=16)).save_pretrained(tmp_path / "bare")
    record, image = {"text": "ab", "files": [("image", picture(0))]}, {"processor": "bare"}
    with pytest.raises(mm.RecipeError, match=r"add `image\.tokens`"):
        mm.Stream(recipe_of(tmp_path, None, [record], tokenizer="bytes", image=image))
    [batch] = alone(recipe_of(tmp_path, None, [record], tokenizer="bytes", image=image | {"tokens": 2}))
    assert batch.input_ids.tolist() == [[261, 261, 97, 98, 256]]
    assert_like(batch, processor(opened(picture(0)), return_tensors="pt"))


def test_tars_threads_resumes_and_the_command_line(family, tmp_path, capsys):
    members = [each for n in range(30) for each in ((f"{n}.jpg", picture(n)), (f"{n}.txt", "Noise. " * (n + 1)))]
    write_tar(tmp_path / "a.tar", members)
    (tmp_path / "flips.py").write_text("def flip(image, rng): return image.rotate(90 * rng.integers(4), expand=True)")
    settings = {"seq_length": 256, "processor": str(family("llava_next")[0]), "sources": ["a.tar"]}
    (path := tmp_path / "recipe.json").write_text(json.dumps(settings | {"image": {"augment": "flips:flip"}}))
    recipe = mm.Recipe.load(path)
    with mm.Loader(recipe, workers=3) as loader:
        batches = [next(loader) for _ in range(5)]
        state, batches = loader.state_dict(), [*batches, next(loader)]
    assert_same(take(recipe, 1, state=json.loads(json.dumps(state)))[0], batches[5])
    assert_same(pickle.loads(pickle.dumps(mm.Stream(recipe)))[3], batches[3])
    for command in (["check"], ["info"], ["show", "--html", str(tmp_path / "row.html")]):
        assert main([command[0], str(path), *command[1:]]) == 0, capsys.readouterr()
    assert "data:image" in (tmp_path / "row.html").read_text()


def test_the_style_hf_passes_on_all_that_a_processor_made(family, tmp_path):
    made = theirs(family("qwen2_audio")[1], tmp_path, chat(("audio", tone(16_000, 1)[0])))
    made |= {"labels": made["input_ids"], "unheard_of": torch.ones(1)}
    assert inputs_of(made).keys() == made.keys()
    assert inputs_of(dict(made)).keys() == made.keys() - {"unheard_of"}


def test_without_a_config_pictures_keep_their_positions_and_video_is_refused(tmp_path, family):
    model, _ = family("qwen2_5_vl")
    bare = shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("config.json"))
    records = [chat(("image", picture(0)))]
    [expected], [found] = (one_pass(recipe_of(tmp_path, each, records)) for each in (model, bare))
    assert torch.equal(found.media["mrope_position_ids"], expected.media["mrope_position_ids"])
    with pytest.raises(mm.RecipeError, match=r"no config\.json, on which the positions of a video depend"):
        mm.Stream(recipe_of(tmp_path, bare, [chat(("video", movie(8)))]))
