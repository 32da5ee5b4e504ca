import io
import json
import struct
import tarfile
import zlib

import numpy as np
import pytest
import torch
from media_support import (
    IMAGE_ID,
    PAD,
    captioned,
    captions_in,
    decibels,
    flat,
    image_recipe,
    levels_in,
    noise,
    pillow_fit,
    saved,
    write_tar,
)
from PIL import Image, ImageOps
from support import X, assert_same, one_pass, recipe_for, take, write_parquet, zigzag

import megatron_mmdata as mm
from megatron_mmdata.formats.records import Blob
from megatron_mmdata.media.decode import decode_picture, upright_size
from megatron_mmdata.media.images import Images


def values_of(folder, data, **image):
    path = write_tar(folder / "a.tar", [("a.jpg", data), ("a.txt", "a")])
    return one_pass(image_recipe(path, image, max_bad=0))[0].media["pixel_values"][0]


def test_a_captioned_picture(tmp_path):
    path = write_tar(tmp_path / "a.tar", [("a.png", flat(51)), ("a.txt", "hi")])
    [batch] = one_pass(image_recipe(path, {"mean": [0.1, 0.2, 0.3], "std": [0.5, 0.5, 0.1]}, seq_length=7))
    assert batch.input_ids.tolist() == [[IMAGE_ID] * 3 + [104, 105, 256, PAD]]
    assert batch.labels.tolist() == [[X, X, 104, 105, 256, X, X]]
    assert batch.media["pixel_values"].shape == (1, 3, 8, 8)
    assert batch.media["pixel_values"][0, :, 0, 0].tolist() == pytest.approx([0.2, 0, -1], abs=1e-6)


@pytest.mark.parametrize("resize", ["crop", "pad", "stretch"])
def test_real_pictures_are_pillows(real_data, resize):
    with tarfile.open(real_data / "cc12m.tar") as archive:
        files = {member.name: archive.extractfile(member).read() for member in archive}
    by_caption = {data: files[name.replace("txt", "jpg")] for name, data in files.items() if name.endswith("txt")}
    batches = one_pass(
        image_recipe(real_data / "cc12m.tar", {"size": 224, "resize": resize}, seq_length=2048, packing="none")
    )
    assert len(batches) == 32
    for batch in batches:
        picture = Image.open(io.BytesIO(by_caption[bytes(n for n in batch.input_ids[0].tolist() if n < 256)]))
        assert decibels(batch.media["pixel_values"][0], pillow_fit(picture.convert("RGB"), (224, 224), resize)) > 100


def test_fast_decoding_is_near(tmp_path, real_data):
    data = (real_data / "exif_upright.jpg").read_bytes()
    exact = pillow_fit(Image.open(io.BytesIO(data)), (224, 224), "crop")
    assert 35 < decibels(values_of(tmp_path, data, size=224, decode="fast"), exact) < 50


def test_a_strip_is_cropped_as_any_other(tmp_path):
    picture = noise(900, 5)
    assert decibels(values_of(tmp_path, saved(picture), size=16), pillow_fit(picture, (16, 16), "crop")) > 100


def scene():
    picture = Image.new("RGB", (32, 32), (200, 30, 30))
    picture.paste((30, 30, 200), (0, 0, 16, 16))
    return picture


SAVED_AS = {
    "CMYK": lambda: saved(scene().convert("CMYK"), "JPEG", quality=100),
    "palette": lambda: saved(scene().quantize()),
    "progressive": lambda: saved(scene(), "JPEG", quality=100, subsampling=0, progressive=True),
    "WebP": lambda: saved(scene(), "WEBP", lossless=True),
    "animated GIF": lambda: saved(scene(), "GIF", save_all=True, append_images=[scene().rotate(90)]),
    "PNG": lambda: saved(scene()),
}


@pytest.mark.parametrize("kind", SAVED_AS)
def test_any_kind_named_jpg_gives_rgb(tmp_path, kind):
    assert decibels(values_of(tmp_path, SAVED_AS[kind](), size=32), scene()) > 40


@pytest.mark.parametrize(
    ("picture", "kind", "expected"),
    [
        (Image.new("L", (9, 9), 77), "JPEG", [77] * 3),
        (Image.new("RGBA", (9, 9), (255, 0, 0, 51)), "PNG", [255, 204, 204]),
        (Image.new("LA", (9, 9), (0, 0)), "PNG", [255] * 3),
        (Image.fromarray(np.full((9, 9), 100 * 257, np.uint16)), "PNG", [100] * 3),
        (Image.new("RGB", (1, 1), (1, 2, 3)), "PNG", [1, 2, 3]),
    ],
)
def test_grey_alpha_16_bits_and_one_pixel(tmp_path, picture, kind, expected):
    assert (values_of(tmp_path, saved(picture, kind)) * 255).round().flatten(1).unique(
        dim=1
    ).flatten().tolist() == expected


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_every_exif_orientation(kind):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = saved(noise(6, 4), kind, exif=exif)
        upright = np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
        assert upright_size(Blob.of(data)) == upright.shape[:2]
        assert np.abs(decode_picture(data).astype(int) - upright).max() <= 1


def test_real_exif_pictures(tmp_path, real_data):
    turned, upright = (
        values_of(tmp_path, (real_data / f"exif_{name}.jpg").read_bytes(), size=64) for name in ("rotated", "upright")
    )
    assert (turned - upright).abs().mean() < 0.02 < (turned.transpose(1, 2) - upright).abs().mean()


def huge_png():
    header = b"IHDR" + struct.pack(">IIBBBBB", 20000, 20000, 8, 2, 0, 0, 0)
    return flat(0)[:12] + header + struct.pack(">I", zlib.crc32(header)) + flat(0)[33:]


def half_jpeg():
    data = saved(noise(64, 64), "JPEG")
    return data[: len(data) // 2]


def test_what_is_no_picture_is_left_out(tmp_path, caplog):
    members = [("html.jpg", "<html>404</html>"), ("html.txt", "a"), ("huge.jpg", huge_png()), ("huge.txt", "b")]
    [batch] = one_pass(image_recipe(write_tar(tmp_path / "a.tar", members + captioned([5])), max_bad=0.7))
    assert captions_in(batch) == ["5"]
    assert (
        "html: its picture is in no known format" in caplog.text and "20000x20000, more than the limit" in caplog.text
    )


@pytest.mark.parametrize("stage_only", [False, True])
def test_a_picture_that_fails_in_training_is_not_trained_on(tmp_path, caplog, stage_only):
    path = write_tar(tmp_path / "a.tar", [("half.jpg", half_jpeg()), ("half.txt", "broken"), *captioned([55])])
    for stage in range(2):
        [batch] = one_pass(image_recipe(path), topology=mm.Topology(pp_rank=stage, pp_size=2), stage_only=stage_only)
        assert captions_in(batch) == ["broken", "55"]
        assert batch.labels[batch.labels != X].tolist() == [*b"55", 256] and batch.loss_mask.sum() == 3
        assert ("pixel_values" not in batch.media) if stage and stage_only else levels_in(batch) == [0, 55]
    assert "a.tar, half: its picture is cut short" in caplog.text
    with pytest.raises(mm.DataError, match=r"max_bad.*a\.tar, half"):
        one_pass(image_recipe(path, max_bad=0), workers=2)


def test_planning_and_middle_stages_never_decode(tmp_path, monkeypatch):
    monkeypatch.setattr(Images, "load", None)
    recipe = image_recipe(write_tar(tmp_path / "a.tar", captioned([1, 2])))
    [batch] = one_pass(recipe, topology=mm.Topology(pp_rank=1, pp_size=3), stage_only=True)
    assert batch.media == {} and batch.cu_seqlens.tolist() == [0, 5, 10, 64]


def test_text_and_pictures_blend_and_pixels_follow_their_placeholders(tmp_path):
    write_tar(tmp_path / "a.tar", captioned(range(1, 120)))
    write_parquet(tmp_path / "a.parquet", ["x" * 40] * 9)
    sources = [{"path": str(tmp_path / name), "weight": 1} for name in ("a.tar", "a.parquet")]
    batches = take(image_recipe("", sources=sources), 30, workers=2)
    for batch in batches:
        assert levels_in(batch) == [int(caption) for caption in captions_in(batch) if caption.isdigit()]
        assert (batch.input_ids == IMAGE_ID).sum() == 3 * len(levels_in(batch)) and IMAGE_ID not in batch.labels
    assert sum(batch.media["pixel_values"].shape == (0, 3, 8, 8) for batch in batches) == 15


@pytest.mark.parametrize("layout", ["thd", "bshd"])
def test_a_cp_slice_says_which_image_tokens_it_has(tmp_path, layout):
    recipe = image_recipe(write_tar(tmp_path / "a.tar", captioned(range(20))), align=4, seq_length=16, layout=layout)
    [whole] = take(recipe, 1, micro_batch_size=3)
    ids = whole.input_ids.flatten().tolist()
    numbers = [ids[:place].count(IMAGE_ID) if token == IMAGE_ID else -1 for place, token in enumerate(ids)]
    cuts = whole.cu_seqlens_padded.tolist() if layout == "thd" else [0, 16, 32, 48]
    for rank in range(2):
        [part] = take(recipe, 1, micro_batch_size=3, topology=mm.Topology(cp_rank=rank, cp_size=2))
        assert part.media["image_token_index"].flatten().tolist() == zigzag(numbers, cuts, rank, 2)
        assert torch.equal(part.media["image_mask"], part.input_ids == IMAGE_ID) and levels_in(part) == levels_in(whole)


def jitter(picture, generator):
    return np.full((5, 5, 3), generator.integers(256), np.uint8)


def test_augmentation_is_seeded_by_the_sample_and_the_epoch(tmp_path):
    path = write_tar(tmp_path / "a.tar", captioned([1, 2, 3, 4]))
    held_out = write_tar(tmp_path / "b.tar", captioned([5, 6]))
    sources = [{"path": str(path)}, {"path": str(held_out), "split": "valid"}]
    recipe = image_recipe("", {"augment": "test_images:jitter"}, sources=sources)
    epochs = take(recipe, 3, workers=2)
    assert len({level for batch in epochs for level in levels_in(batch)}) >= 10
    assert_same(take(recipe, 1, consumed=2)[0], epochs[2])
    assert sorted(levels_in(take(recipe, 1, split="valid")[0])) == [5, 6]


def torch_threads(picture, generator):
    return np.full((5, 5, 3), torch.get_num_threads(), np.uint8)


def test_torch_starts_no_threads_in_a_worker_and_keeps_the_callers(tmp_path):
    recipe = image_recipe(write_tar(tmp_path / "a.tar", captioned([9])), {"augment": "test_images:torch_threads"})
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert [levels_in(take(recipe, 1, workers=workers)[0]) for workers in (1, 0)] == [[1], [2]]
    finally:
        torch.set_num_threads(before)


def test_buckets(tmp_path):
    path = write_tar(tmp_path / "a.tar", captioned(range(9), (30, 31)) + captioned(range(100, 103), (90, 20)))
    buckets = {"buckets": [[8, 8], {"size": [4, 16], "tokens": 5}], "bucket_run": 8}
    recipe = image_recipe(path, buckets, packing="none")
    ranks = [take(recipe, 100, micro_batch_size=4, topology=mm.Topology(dp_rank=rank, dp_size=2)) for rank in range(2)]
    for step in zip(*ranks, strict=True):
        wide = levels_in(step[0])[0] >= 100
        for batch in step:
            assert batch.media["pixel_values"].shape == ((4, 3, 4, 16) if wide else (4, 3, 8, 8))
            assert {level >= 100 for level in levels_in(batch)} == {wide}
            assert (batch.input_ids == IMAGE_ID).sum() == (20 if wide else 12)
    assert sum(levels_in(batch)[0] >= 100 for batch in ranks[0]) == 25
    once = [level for batch in one_pass(recipe, micro_batch_size=4) for level in levels_in(batch)]
    assert sorted(once) == [*range(9), 100, 101, 102]
    for options in ({"micro_batch_size": 3}, {"micro_batch_size": 4, "consumed": 2}):
        with pytest.raises(mm.RecipeError, match="bucket_run"):
            mm.Loader(recipe, **options)


@pytest.mark.parametrize(("seq_length", "levels"), [(4, [40]), (5, [40]), (6, [10, 20, 30, 40])])
def test_truncation_under_mlm_delivers_no_picture_without_its_slot(tmp_path, seq_length, levels):
    """Where SEP would take a picture's slot, no text is left, and the document is dropped."""
    for level in (10, 20, 30, 40):
        (tmp_path / f"{level}.png").write_bytes(flat(level))
    records = [{"image": names, "text": "MKV"} for names in (["10.png", "20.png", "30.png"], ["40.png"])]
    (tmp_path / "a.json").write_text(json.dumps(records))
    keys = {"tokenizer": "protein", "objective": "mlm", "seq_length": seq_length, "overlong": "truncate"}
    [batch] = one_pass(image_recipe(tmp_path / "a.json", {"tokens": 1}, **keys), micro_batch_size=2)
    assert sorted(levels_in(batch)) == levels and (batch.input_ids == IMAGE_ID).sum() == len(levels)


def test_synthetic_images():
    image = {"size": 16, "tokens": 5, "token_id": 50}
    [batch] = take(
        recipe_for("synthetic:image", {"vocab_size": 50}, image=image, seq_length=12, layout="bshd"),
        1,
        micro_batch_size=9,
    )
    assert (batch.input_ids[:, :5] == 50).all() and 0 < batch.input_ids[:, 5:].min() <= batch.input_ids[
        :, 5:
    ].max() < 50
    assert torch.equal(batch.labels[:, 4:11], batch.input_ids[:, 5:]) and batch.loss_mask.sum() == 9 * 7
    assert batch.media["pixel_values"].shape == (9, 3, 16, 16) and len(batch.media["pixel_values"].unique(dim=0)) == 9


@pytest.mark.parametrize(
    ("image", "keys", "message"),
    [
        ({"tokens": 65}, {}, "more placeholders than `seq_length`"),
        ({"tokens": None}, {}, "`image.tokens` is missing"),
        ({"token_id": 257}, {}, "has another use"),
        ({"processor": "x"}, {}, "only without `image.processor`"),
        ({}, {"packing": "concat"}, "would cut"),
        ({}, {"source": {"image": "jpeg"}}, "no field 'jpeg'"),
    ],
)
def test_mistakes(tmp_path, image, keys, message):
    with pytest.raises(mm.RecipeError, match=message):
        mm.Stream(image_recipe(write_tar(tmp_path / "a.tar", captioned([1])), image, **keys))


def test_a_picture_beside_its_mask_must_be_named(tmp_path):
    path = write_tar(tmp_path / "a.tar", [("1.mask.png", flat(9)), *captioned([1])])
    with pytest.raises(mm.RecipeError, match="Name one with `image`"):
        mm.Stream(image_recipe(path))
    assert levels_in(one_pass(image_recipe(path, source={"image": "png"}))[0]) == [1]


def test_text_with_the_placeholders_id_is_bad(tmp_path, caplog):
    recipe = image_recipe(write_parquet(tmp_path / "a.parquet", ["a~", "b"]), {"token_id": ord("~")})
    assert captions_in(one_pass(recipe)[0]) == ["b"] and "kept for placeholders" in caplog.text


def test_missing_pictures_are_looked_for_again(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"image": "a.png", "text": "7"}))
    with pytest.raises(mm.DataError, match=r"a\.png' is missing"):
        mm.Stream(image_recipe(tmp_path / "a.jsonl"))
    (tmp_path / "a.png").write_bytes(flat(7))
    assert levels_in(one_pass(image_recipe(tmp_path / "a.jsonl"))[0]) == [7]


def test_real_digits(real_data):
    batches = one_pass(image_recipe(real_data / "digits.tgz", {"size": 28}, max_bad=0))
    with tarfile.open(real_data / "digits.tgz") as archive:
        files = {member.name: archive.extractfile(member).read() for member in archive}
    expected = [
        (data.decode(), int(np.sum(Image.open(io.BytesIO(files[name[:-3] + "png"])))))
        for name, data in files.items()
        if "cls" in name
    ]
    sums = [int((values[0] * 255).round().sum()) for batch in batches for values in batch.media["pixel_values"]]
    assert sorted(zip([c for batch in batches for c in captions_in(batch)], sums, strict=True)) == sorted(expected)
    assert len(expected) == 90


def test_one_rank_of_many_stops_if_every_picture_fails(tmp_path):
    members = [part for n in range(3000) for part in ((f"{n}.jpg", half_jpeg()), (f"{n}.txt", "x"))]
    recipe = image_recipe(write_tar(tmp_path / "a.tar", members), packing="none")
    with pytest.raises(mm.DataError, match=r"11 of the 11 samples that this process has read are bad"):
        take(recipe, 3000 // 128, topology=mm.Topology(dp_rank=77, dp_size=128))


def test_one_rank_of_many_does_not_stop_for_what_max_bad_allows(tmp_path):
    broken, whole = half_jpeg(), flat(9)
    members = [part for n in range(2000) for part in ((f"{n}.jpg", whole if n % 25 else broken), (f"{n}.txt", "x"))]
    recipe = image_recipe(write_tar(tmp_path / "a.tar", members), max_bad=0.05)
    with mm.Loader(recipe, topology=mm.Topology(dp_rank=77, dp_size=128), workers=0) as loader:
        while loader.stats()["bad"] < 80:  # over many epochs it meets every one
            next(loader)


def cropped_to_nothing(picture, generator):
    return picture.crop((3, 0, 3, 4))


def test_an_augmentation_that_leaves_no_pixels_is_refused(tmp_path):
    path = write_tar(tmp_path / "a.tar", captioned([1]))
    with pytest.raises(mm.RecipeError, match="returned a picture of 0x4"):
        one_pass(image_recipe(path, {"augment": "test_images:cropped_to_nothing"}))
