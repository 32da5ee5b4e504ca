"""Pictures among plain text: marks, OBELICS and MMC4. And what Qwen's models expect with no Transformers at hand."""

import base64
import json
import logging
import random

import pytest
import torch
from media_support import IMAGE_ID, PAD, flat, image_recipe, levels_in, movie, write_tar
from support import X, documents_of, one_pass, recipe_for, segments, write_parquet

import megatron_mmdata as mm


def lines(folder, *records):
    for level in range(10, 250, 10):
        (folder / f"{level}.png").write_bytes(flat(level))
    (path := folder / "pages.jsonl").write_text("\n".join(map(json.dumps, records)))
    return path


def spelt(ids):
    return "".join({IMAGE_ID: "@", 256: "|", X: "_"}.get(each) or chr(each) for each in ids)


def read(path, **keys):
    [batch] = one_pass(image_recipe(path, max_bad=0, **keys))
    return [spelt(each) for each in segments(batch, pad=PAD)], levels_in(batch)


def test_marks_place_a_list_of_pictures(tmp_path):
    path = lines(tmp_path, {"text": "AB<image>CD<image>EF", "images": ["20.png", "10.png"]})
    assert read(path) == (["AB@@@CD@@@EF|"], [20, 10])
    [batch] = one_pass(image_recipe(path))
    assert spelt(*segments(batch, "labels", PAD)) == "B___CD___EF|_"


def test_marks_in_a_lone_pictures_caption_stay_text_and_a_page_may_have_no_picture(tmp_path):
    assert read(lines(tmp_path, {"text": "A<image>", "image": "10.png"})) == (["@@@A<image>|"], [10])
    path = lines(tmp_path, {"text": "A<image>", "images": ["10.png"]}, {"text": "B", "images": []})
    assert read(path) == (["A@@@|", "B|"], [10])


def test_marks_place_the_numbered_members_of_a_tar(tmp_path):
    members = [("a.10.png", flat(30)), ("a.2.png", flat(20)), ("a.txt", "x<image>y<image>")]
    assert read(write_tar(tmp_path / "a.tar", members)) == (["x@@@y@@@|"], [20, 30])


def test_marks_and_pictures_must_be_as_many(tmp_path):
    with pytest.raises(mm.DataError, match="2 <image> marks, but 1 image files"):
        read(lines(tmp_path, {"text": "<image><image>", "images": ["10.png"]}))


def test_marks_place_a_picture_in_a_prompt(tmp_path):
    [batch] = one_pass(image_recipe(lines(tmp_path, {"prompt": "Q<image>?", "completion": "A", "image": "10.png"})))
    assert [spelt(*segments(batch, field, PAD)) for field in ("input_ids", "labels")] == ["Q@@@?A|", "____A|_"]


@pytest.mark.parametrize(
    ("prompt", "ids", "labels"), [("Say:", "@@@Say:A|", "______A|_"), ("Q<image>", "Q@@@A|", "___A|_")]
)
def test_a_caption_may_have_a_prompt(tmp_path, prompt, ids, labels):
    path = write_tar(tmp_path / "a.tar", [("a.png", flat(10)), ("a.txt", "A")])
    [batch] = one_pass(image_recipe(path, source={"caption_prompt": prompt}))
    assert [spelt(*segments(batch, field, PAD)) for field in ("input_ids", "labels")] == [ids, labels]


OBELICS = {"texts": ["Top.", None, "One.", "Two."], "metadata": "[null, {}]", "general_metadata": '{"url": "x"}'}


def test_obelics(tmp_path):
    wanted = (["Top.@@@One.\n\nTwo.|"], [30])
    assert read(lines(tmp_path, OBELICS | {"images": [None, "30.png", None, None]})) == wanted
    columns = {key: [value] for key, value in OBELICS.items()}
    path = write_parquet(tmp_path / "a.parquet", **columns, images=[[None, {"bytes": flat(30)}, None, None]])
    assert read(path) == wanted
    record = json.dumps(OBELICS | {"images": [None, "0.png", None, None]})
    assert read(write_tar(tmp_path / "a.tar", [("a.0.png", flat(30)), ("a.json", record)])) == wanted
    assert [spelt(each) for each in documents_of(recipe_for(path))] == ["Top.\n\nOne.\n\nTwo.|"]


def test_the_urls_of_obelics_are_not_fetched(tmp_path):
    with pytest.raises(mm.DataError, match=r"is not fetched \(download it"):
        read(lines(tmp_path, OBELICS | {"images": [None, "http://127.0.0.1:9/a.png", None, None]}))


def test_mmc4(tmp_path):
    pictures = [{"image_name": "20.png", "matched_text_index": 2}, {"image_name": "10.png", "matched_text_index": 0}]
    pictures.append(
        {"image_name": "gone.png", "image_base64": base64.b64encode(flat(40)).decode(), "matched_text_index": 2}
    )
    record = {"url": "http://127.0.0.1:9/a", "text_list": ["A.", "B.", "C."], "image_info": pictures}
    assert read(lines(tmp_path, record)) == (["@@@A. B. @@@@@@C.|"], [10, 20, 40])
    with pytest.raises(mm.DataError, match="`matched_text_index` 7"):
        read(lines(tmp_path, record | {"image_info": [{"image_name": "10.png", "matched_text_index": 7}]}))


@pytest.mark.parametrize("seed", range(4))
def test_a_long_page_is_split_between_its_pictures_and_loses_nothing(tmp_path, seed):
    rng, letters = random.Random(seed), iter(map(chr, range(0x30, 0x7B)))
    texts = ["".join(next(letters) for _ in range(rng.choice([0, 1, 2, 9]))).replace("@", "!") for _ in range(8)]
    levels = rng.sample(range(10, 250, 10), 7)
    path = lines(tmp_path, {"text": "#" + "<image>".join(texts), "images": [f"{level}.png" for level in levels]})
    whole, seen, labels = "#" + "@@@".join(texts) + "|", [], ""
    for batch in one_pass(image_recipe(path, seq_length=7)):
        parts = [spelt(each) for each in segments(batch, pad=PAD)]
        assert all(part in whole and "@" not in part.replace("@@@", "") for part in parts)
        assert batch.media["image_mask"].sum() == 3 * len(levels_in(batch)) == "".join(parts).count("@")
        for part in parts:
            if part.strip("@"):  # then it is known where it lies
                before = whole[: whole.index(part)].count("@@@")
                own = levels[before : before + part.count("@@@")]
                assert all(level in levels_in(batch) for level in own)
        seen, labels = seen + levels_in(batch), labels + spelt(batch.labels[batch.labels != X].tolist())
    assert sorted(seen) == sorted(levels) and sorted(labels) == sorted(whole[1:].replace("@", ""))


@pytest.fixture
def qwen(tmp_path):
    """The files of a Qwen2.5-VL."""
    from families import QWEN_TOKENS, tokenizer

    tokenizer(**QWEN_TOKENS).save_pretrained(folder := tmp_path / "qwen")
    settings = {"image_processor_type": "Qwen2VLImageProcessor", "processor_class": "Qwen2_5_VLProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps({"vision_config": {"tokens_per_second": 2}}))
    return folder


def test_a_picture_that_no_row_holds_is_reported(tmp_path, qwen, caplog):
    (tmp_path / "big.png").write_bytes(flat(9, (280, 280)))
    path = lines(tmp_path, {"text": "A<image>B<image>", "images": ["big.png", "10.png"]})
    keys = {"image": {"processor": str(qwen)}, "seq_length": 16}
    with pytest.raises(mm.MMDataError, match="`seq_length`"):
        mm.Stream(recipe_for(path, str(qwen), **keys))
    with caplog.at_level(logging.WARNING):
        batches = one_pass(recipe_for(path, str(qwen), overlong="split", **keys))
    assert sum(len(each.media["image_grid_thw"]) for each in batches) == 1
    assert "longer than `seq_length` (16): 1 pictures" in caplog.text


def test_the_positions_of_a_video_are_never_guessed(tmp_path, qwen):
    pytest.importorskip("av")
    (qwen / "config.json").unlink()
    path = write_tar(tmp_path / "a.tar", [("a.mp4", movie(4)), ("a.txt", "Noise.")])
    with pytest.raises(mm.RecipeError, match=r"no config\.json with `vision_config\.tokens_per_second`"):
        mm.Stream(recipe_for(path, str(qwen), image={"processor": str(qwen)}, video={"fps": 2}))


@pytest.mark.parametrize("kind", ["tar", "jsonl"])
def test_a_qwen_caption_is_wrapped(tmp_path, qwen, kind):
    import transformers

    path = write_tar(tmp_path / "a.tar", [("a.png", flat(10)), ("a.txt", "Noise.")])
    path = path if kind == "tar" else lines(tmp_path, {"text": "Noise.", "image": "10.png"})
    [batch] = one_pass(recipe_for(path, str(qwen), image={"processor": str(qwen)}, pad="tight"))
    text = "<|vision_start|>" + "<|image_pad|>" * 4 + "<|vision_end|>Noise.<|im_end|>"
    assert batch.input_ids.tolist() == [transformers.AutoTokenizer.from_pretrained(qwen)(text).input_ids]
    assert batch.loss_mask[0, :6].tolist() == [0] * 5 + [1]
    assert batch.media["mrope_position_ids"][:, 0, :6].tolist() == [
        [0, 1, 1, 1, 1, 3],
        [0, 1, 1, 2, 2, 3],
        [0, 1, 2, 1, 2, 3],
    ]


@pytest.mark.parametrize("fps", [2, 0.7, 5])
def test_the_positions_of_a_qwen_2_5_video_count_its_time(tmp_path, qwen, fps):
    pytest.importorskip("av")
    import families
    import transformers

    path = write_tar(tmp_path / "a.tar", [("a.mp4", movie(65)), ("a.txt", "Noise.")])
    recipe = recipe_for(
        path, str(qwen), image={"processor": str(qwen)}, video={"fps": fps}, pad="tight", seq_length=512
    )
    [batch] = one_pass(recipe)
    inputs = mm.get_batch(style="hf", external_batch=batch, device="cpu")[0]
    frames = 2 * int(inputs["video_grid_thw"][0, 0])
    assert inputs["second_per_grid_ts"].tolist() == pytest.approx([2 / (frames / 6.5)])
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "tokens_per_second": 2}
    with torch.device("meta"):
        model = transformers.Qwen2_5_VLModel(
            transformers.Qwen2_5_VLConfig(text_config=families.TEXT | families.ROPE, vision_config=vision)
        )
    assert torch.equal(inputs["position_ids"][1:], model.get_rope_index(**inputs)[0])
