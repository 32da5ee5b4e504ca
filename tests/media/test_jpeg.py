"""The native path from JPEGs to pixels, against Pillow and against the path that all else takes."""

import io
import json
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from media_support import captions_in, decibels, image_recipe, levels_in, noise, pillow_fit, saved, write_tar
from PIL import Image, ImageOps
from support import ROOT, assert_same, one_pass, recipe_for, run, take, write_parquet

import megatron_mmdata as mm
from megatron_mmdata import _native
from megatron_mmdata.media import images, tiler
from megatron_mmdata.media.decode import Size, decoders

PNG_AND_WEBP_TESTS = ROOT / "tests" / "media" / "test_png_webp.py"


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def random_jpegs(count, seed=0, longest=260):
    draw, found = random.Random(seed), []
    for number in range(count):
        picture = noise(*(draw.randint(1, draw.choice([9, longest, longest])) for _ in range(2)), number)
        options = {"subsampling": draw.randrange(3), "progressive": draw.random() < 0.2, "quality": 60}
        options |= draw.choice([{}, {"optimize": True}, {"quality": 100, "progressive": False}])
        options |= {"exif": turned(draw.choice([1, draw.randint(1, 8)])), "restart_marker_blocks": draw.choice([0, 3])}
        found.append(saved(picture.convert(draw.choice(["RGB", "RGB", "L"])), "JPEG", **options))
    return found


def tar_of(folder, files):
    members = [part for n, data in enumerate(files) for part in ((f"{n}.jpg", data), (f"{n}.txt", str(n)))]
    return write_tar(folder / "a.tar", members)


def loaded(path, **image):
    """The pictures in the order of their captions, all of one micro-batch."""
    [batch] = one_pass(image_recipe(path, image, seq_length=1024, max_bad=0))
    return batch.media["pixel_values"][np.argsort([int(caption) for caption in captions_in(batch)])]


def upright(data):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")


def no_decoders():
    return _native.Decoders(b"", b"", b"")


def forbid_the_other_path(monkeypatch):
    monkeypatch.setattr(images.Images, "decode", None)


@pytest.mark.parametrize("resize", ["crop", "pad", "stretch"])
def test_pixels_are_pillows(tmp_path, monkeypatch, resize):
    forbid_the_other_path(monkeypatch)
    files = random_jpegs(120)
    for data, values in zip(files, loaded(tar_of(tmp_path, files), size=[21, 30], resize=resize), strict=True):
        expected = np.array(pillow_fit(upright(data), (30, 21), resize))
        assert np.array_equal((values * 255).round().permute(1, 2, 0), expected)


def test_pixels_of_the_bilinear_filter_and_of_views_are_pillows():
    draw = random.Random(1)
    for number in range(200):
        width, height, *size = (draw.randint(1, 50) for _ in range(4))
        view = np.rot90(np.array(noise(width, height, number)), number)
        fitted = images.Geometry(filter="bilinear").tiler().fit(view, Size(size[1], size[0]))
        expected = pillow_fit(Image.fromarray(view), size, "stretch", Image.Resampling.BILINEAR)
        assert np.array_equal(fitted.reshape(size[1], size[0], 3), expected)


@pytest.mark.launch
def test_pixels_are_the_same_without_avx2():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        __file__,
        PNG_AND_WEBP_TESTS,
        "-k",
        "are_pillows or normalised_alike",
    ]
    assert "passed" in run(command, env={"MMDATA_SIMD": "baseline"}, timeout=200)


@pytest.mark.parametrize("decode", ["exact", "fast"])
def test_every_path_gives_the_same_pixels(tmp_path, monkeypatch, decode):
    files = random_jpegs(80, seed=2)
    files.append(saved(noise(70, 50).convert("CMYK"), "JPEG"))
    files.append(files[0][:-2] + b"stray bytes" * 9 + files[0][-2:])
    path, settings = tar_of(tmp_path, files), {"size": 12, "decode": decode}
    native = loaded(path, **settings)
    cells = write_parquet(tmp_path / "a.parquet", image=files, text=[str(n) for n in range(len(files))])
    assert torch.equal(loaded(cells, **settings), native) and torch.equal(native[0], native[-1])
    monkeypatch.setattr(tiler, "decoders", no_decoders)
    assert torch.equal(loaded(path, **settings), native)  # one by one, and whole
    monkeypatch.setattr("megatron_mmdata.media.decode.decoders", no_decoders)
    assert torch.equal(loaded(path, **settings), native)  # by Pillow


@pytest.mark.parametrize("orientation", range(1, 9))
def test_fast_decoding_allows_for_a_partial_block_on_any_side(tmp_path, orientation):
    data = saved(noise(9, 9).resize((137, 145)), "JPEG", quality=95, subsampling=0, exif=turned(orientation))
    [values] = loaded(tar_of(tmp_path, [data]), size=16, resize="stretch", decode="fast")
    assert 32 < decibels(values, pillow_fit(upright(data), (16, 16), "stretch")) < 60


def test_patches_are_laid_out_as_for_other_formats(tmp_path, monkeypatch):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"image_processor_type": "Qwen2VLImageProcessor"}))
    files = [saved(noise(*size), "JPEG") for size in ((150, 70), (60, 110), (20, 30))]
    image = {"processor": str(tmp_path), "token_id": 300}
    bitmaps = [saved(upright(data), "BMP") for data in files]
    [expected] = one_pass(recipe_for(tar_of(tmp_path / "bmp", bitmaps), image=image))
    forbid_the_other_path(monkeypatch)
    assert_same(one_pass(recipe_for(tar_of(tmp_path / "jpeg", files), image=image))[0], expected)


@pytest.mark.parametrize("repeats", [1, 2])
def test_the_host_and_a_device_are_normalised_alike(repeats):
    rgb, levels = np.array(noise(77, 5)), ((122.7, 116.7, 104.1), (1 / 68.5, 1 / 66.6, 1 / 70.3))
    normalization = tiler.Normalization(*levels)
    host = normalization.apply(torch.from_numpy(rgb), repeats).numpy()
    assert np.array_equal(host, normalization.apply_with_torch(torch.from_numpy(rgb), repeats))
    assert np.allclose(host[:, :, -1], ((rgb - np.array(levels[0])) * levels[1]).transpose(0, 2, 1), atol=1e-6)


@pytest.mark.parametrize("ending", [b"", b"\xff\xd9"])
def test_damage_outside_the_crop_is_noticed(tmp_path, caplog, ending):
    whole = saved(noise(32, 400), "JPEG")
    path = tar_of(tmp_path, [whole[:-300] + ending, saved(Image.new("RGB", (9, 9), (50,) * 3), "JPEG")])
    [batch] = one_pass(image_recipe(path))
    assert dict(zip(captions_in(batch), levels_in(batch), strict=True)) == {"0": 0, "1": 50}
    assert batch.loss_mask.sum() == 2 and "a.tar, 0: its picture is cut short" in caplog.text


def test_damaged_scans_fare_as_with_libjpegs_own_huffman_decoder():
    def outcome(data):
        try:
            return decoders().decode(data, 1)[0].tobytes()
        except ValueError as error:
            return str(error)

    draw, kinds = random.Random(5), set()
    for whole in random_jpegs(100, seed=5, longest=60):
        for _ in range(10):
            at = draw.randrange(whole.index(b"\xff\xc4") + 4, len(whole) - 2)
            data = whole[:at] + draw.choice([b"", b"\xff\0" * 2, draw.randbytes(1)]) + whole[at + 1 :]
            found = outcome(data)
            # A fill byte before a marker changes nothing, but leaves the file to the library.
            expected = outcome(data[:2] + b"\xff" + data[2:])
            if found != expected:  # Only the library objects to spare bytes, and Pillow ignores that.
                assert "extraneous bytes" in expected and found == Image.open(io.BytesIO(data)).convert("RGB").tobytes()
            kinds.add(type(found))
    assert kinds == {bytes, str}


def test_a_changed_file_is_refused(tmp_path):
    path = tar_of(tmp_path, random_jpegs(1))
    stream = mm.Stream(image_recipe(path))
    os.utime(path, ns=(1, 1))
    with pytest.raises(mm.DataError, match=r"a\.tar, 0 has changed since it was indexed"):
        stream[0]


def test_work_goes_on_where_a_stint_ended(tmp_path, monkeypatch):
    recipe = image_recipe(tar_of(tmp_path, random_jpegs(9, longest=40)))
    [expected] = take(recipe, 1, micro_batch_size=3)
    monkeypatch.setattr(tiler, "CANCEL_CHECK_SECONDS", 0)
    assert_same(take(recipe, 1, micro_batch_size=3, workers=2)[0], expected)


@pytest.mark.parametrize(
    "path", [os.fsencode(_native.__file__), b"/no/such/file", b""], ids=["ours", "missing", "empty"]
)
def test_a_library_that_is_no_decoder_is_not_used(path):
    found = _native.Decoders(path, path, path)
    assert not (found.has_jpeg or found.has_png or found.has_webp)


@pytest.mark.launch
def test_the_fallback_declarations_agree_with_jpeglib_h(tmp_path):
    compiler = [os.environ.get("CXX", "c++"), "-std=c++17", f"-I{ROOT / 'csrc' / 'media'}"]
    has_turbo = b"#include <jconfig.h>\nstatic_assert(LIBJPEG_TURBO_VERSION_NUMBER >= 2000000);"
    if subprocess.run([*compiler, "-fsyntax-only", "-xc++", "-"], input=has_turbo, capture_output=True).returncode:
        pytest.skip("the headers of libjpeg-turbo are not installed")

    def layout(*flags):
        run([*compiler, *flags, ROOT / "tests" / "native" / "jpeg_layout.cpp", "-o", tmp_path / "layout"])
        return run([tmp_path / "layout"]).splitlines()

    (tmp_path / "jconfig.h").touch()  # hides the real one
    real, fallback = layout(), layout(f"-I{tmp_path}")
    assert (real[0], fallback[0]) == ("jpeglib.h", "fallback") and real[1:] == fallback[1:]
