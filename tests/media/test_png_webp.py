"""The native decoders of PNG and WebP, against Pillow, on every kind of file and on damaged ones."""

import itertools
import random
import struct
import warnings
import zlib

import numpy as np
import pytest
from media_support import noise, pillow_fit, saved
from PIL import Image
from test_jpeg import forbid_the_other_path, loaded, no_decoders, tar_of, turned

from megatron_mmdata import _native
from megatron_mmdata.formats.records import Bad, Blob
from megatron_mmdata.media import decode
from megatron_mmdata.media.decode import Size, size_of
from megatron_mmdata.media.tiler import WHOLE, Canvas, Layout, Tiler

GREY, RGB, PALETTE, GREY_ALPHA, RGBA = 0, 2, 3, 4, 6
CHANNELS = {GREY: 1, RGB: 3, PALETTE: 1, GREY_ALPHA: 2, RGBA: 4}
DEPTHS = {GREY: (1, 2, 4, 8, 16), RGB: (8, 16), PALETTE: (1, 2, 4, 8), GREY_ALPHA: (8, 16), RGBA: (8, 16)}
KINDS = [(colours, depth) for colours, depths in DEPTHS.items() for depth in depths]
ADAM7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]


def chunk(name, body=b""):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def png(draw, colours=RGB, depth=8, *, size=(5, 4), interlaced=False, before=b"", after=b"", edit=bytes):
    """Any bytes are a row under any filter, so this needs no encoder. Pillow writes only a few of the kinds."""
    width, height = size
    rows = b""
    for top, left, down, across in ADAM7 if interlaced else [(0, 0, 1, 1)]:
        count = -(-len(range(left, width, across)) * CHANNELS[colours] * depth // 8)
        for _ in range(top, height if count else 0, down):
            row = draw.randbytes(count) if draw.random() < 0.5 else bytes(draw.choices([0, 0, 0, 1, 255], k=count))
            rows += bytes([draw.randrange(5)]) + row
    stream = zlib.compress(edit(rows))
    cut = draw.randrange(len(stream))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colours, 0, 0, interlaced))
    pixels = chunk(b"IDAT", stream[:cut]) + chunk(b"IDAT", stream[cut:])
    return b"\x89PNG\r\n\x1a\n" + header + before + pixels + after + chunk(b"IEND")


def random_size(draw):
    return tuple(draw.randint(1, draw.choice([9, 70, 70])) for _ in range(2))


def ordinary_pngs(draw):
    for (colours, depth), interlaced, is_transparent in itertools.product(KINDS, [False, True], [False, True]):
        before = chunk(b"eXIf", turned(draw.choice([1, draw.randint(1, 8)])).tobytes()[6:])
        if colours == PALETTE:
            entries = draw.randint(1, 2**depth)  # some indices lie past the palette's end
            before += chunk(b"PLTE", draw.randbytes(3 * entries))
            alphas = draw.choice([draw.randbytes(draw.randint(1, entries)), b"\xff" * (entries - 1) + b"\0"])
            before += chunk(b"tRNS", alphas) if is_transparent else b""
        elif is_transparent and depth == 8:
            before += chunk(b"tRNS", bytes(2 * CHANNELS[colours]))
        elif is_transparent:
            before += chunk(b"iCCP", b"profile\0\0" + zlib.compress(bytes(3000))) + chunk(b"pHYs", bytes(9))
        after = chunk(b"iTXt", b"Title\0\0\0en\0\0a title") + chunk(b"prVt", b"?")
        yield png(draw, colours, depth, size=random_size(draw), interlaced=interlaced, before=before, after=after)


def xmp(orientation):
    return b'<x tiff:Orientation="%d"/>' % orientation


def ordinary_webps(draw):
    for number, (lossless, has_alpha, _) in enumerate(itertools.product([False, True], [False, True], range(12))):
        picture = noise(*random_size(draw), number)
        if has_alpha:
            picture.putalpha(noise(*picture.size, number + 1).convert("L"))
        orientation = draw.randint(1, 8)
        metadata = draw.choice([{}, {"xmp": xmp(1)}, {"exif": turned(orientation)}, {"exif": turned(1), "xmp": xmp(6)}])
        yield saved(picture, "WEBP", lossless=lossless, quality=draw.choice([5, 80]), method=1, **metadata)


def outcome(data):
    """The size that indexing finds and the pixels that training gets, or why either refuses the file."""
    found = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Pillow warns about damaged metadata
        try:
            found.append(decode.upright_size(Blob.of(data)))
            pixels = decode.decode_picture(data)
        except Bad as bad:
            return *found, bad.cause
    return *found, pixels.shape, pixels.tobytes()


def by_pillow(monkeypatch, function, files):
    with monkeypatch.context() as patch:
        patch.setattr(decode, "decoders", no_decoders)
        return [function(data) for data in files]


@pytest.mark.parametrize("make", [ordinary_pngs, ordinary_webps])
def test_whole_pictures_are_pillows(monkeypatch, make):
    files = [data for seed in range(2) for data in make(random.Random(seed))]
    expected = by_pillow(monkeypatch, outcome, files)
    monkeypatch.setattr(decode, "_open_picture", None)
    assert [outcome(data) for data in files] == expected


@pytest.mark.parametrize("resize", ["crop", "pad", "stretch"])
def test_resized_pictures_are_pillows(tmp_path, monkeypatch, resize):
    draw = random.Random(resize)
    files = [*ordinary_pngs(draw), *ordinary_webps(draw)]
    pictures = by_pillow(monkeypatch, decode.decode_picture, files)
    forbid_the_other_path(monkeypatch)
    for pixels, values in zip(pictures, loaded(tar_of(tmp_path, files), size=[13, 18], resize=resize), strict=True):
        expected = np.array(pillow_fit(Image.fromarray(pixels), (18, 13), resize))
        assert np.array_equal((values * 255).round().permute(1, 2, 0), expected)


@pytest.mark.parametrize("lossless", [False, True])
def test_a_plain_webp_is_measured_by_its_start_unless_it_is_cut_short(lossless):
    data = saved(noise(90, 120), "WEBP", lossless=lossless, method=0, quality=95)
    reads = []
    assert decode.upright_size(Blob(len(data), lambda count: reads.append(count) or data[:count])) == (120, 90)
    assert max(reads) < len(data) / 2
    assert outcome(data[:-1]) == ("its picture is in no known format",)


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (9, 1), (37, 21)])
def test_pixels_leave_pillow_unchanged(size):
    picture = noise(*size)
    assert np.array_equal(decode.decode_picture(saved(picture, "BMP")), picture)


def test_all_levels_under_all_opacities_are_pillows():
    level, alpha = np.indices((256, 256), np.uint8)
    picture = Image.fromarray(np.stack([level, ~level, level ^ 85, alpha], axis=2))
    expected = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")
    assert np.array_equal(decode.decoders().decode(saved(picture), 1)[0], expected)


def test_a_picture_is_painted_on_several_canvases_unless_its_size_is_another():
    draw = random.Random(3)
    files = (*ordinary_pngs(draw), *ordinary_webps(draw), saved(noise(30, 20), "JPEG", exif=turned(7)))
    fitting = _native.Fitting(_native.Resize.pad, 0, _native.Filter.bicubic, (0, 0, 0), _native.Like.torch)
    canvases = [Canvas(Size(9, 31), Size(12, 20)), Canvas(Size(20, 12), Size(20, 12))]
    pictures = [decode.decode_picture(data) for data in files]
    layouts = [Layout(size_of(pixels), canvases) for pixels in pictures]
    layouts[0] = Layout(Size(99, 99), canvases)
    found, expected = np.zeros((2, len(files), 2, 3 * 12 * 20), np.uint8)
    batch = _native.PictureBatch(decode.decoders(), fitting, False, files, layouts, WHOLE, found)
    assert batch.work(100) and batch.left_over == [0]
    for pixels, outs in zip(pictures[1:], expected[1:], strict=True):
        for canvas, out in zip(canvases, outs, strict=True):
            Tiler(fitting).paint(pixels, *canvas, out)
    assert np.array_equal(found, expected)


def unusual_files(draw):
    for colours, depth in KINDS:
        for level in (b"\0\0", b"\0\1", b"\0\x55", b"\1\0", b""):
            yield png(draw, colours, depth, size=(20, 20), before=chunk(b"tRNS", level * CHANNELS[colours]))
    bomb = zlib.compress(bytes(2 << 20))
    texts = [(b"zTXt", b"a\0\0" + bomb), (b"iTXt", b"a\0\1\0\0\0" + bomb), (b"iCCP", b"a\0\0" + bomb), (b"iCCP", b"a")]
    texts += [(b"zTXt", b"a\0\1x"), (b"zTXt", b"a\0\0x"), (b"tEXt", b"interlace\0yes"), (b"tEXt", b"transparency\0x")]
    others = [(b"gAMA", b"1"), (b"pHYs", b""), (b"sRGB", b""), (b"cHRM", b"1234"), (b"tRNS", bytes(6)), (b"a b!", b"")]
    for name, body in [*texts, *others, (b"IDAT", b""), (b"IEND", b""), (b"eXIf", turned(6).tobytes()[6:])]:
        yield png(draw, before=chunk(name, body))
        yield png(draw, after=chunk(name, body))
    for edit in (lambda rows: rows[:-1], lambda rows: rows + b"more", lambda rows: rows[:-16] + b"\5" + rows[-15:]):
        yield png(draw, edit=edit)
    for orientation in range(10):
        yield saved(noise(3, 2), "WEBP", xmp=xmp(orientation))
    for kind in ("PNG", "WEBP"):
        yield saved(noise(9, 7), kind, save_all=True, append_images=[noise(9, 7, 1)])


def damaged(draw, data):
    at = draw.randrange(len(data))
    changed = data[:at] + bytes([data[at] ^ 1 << draw.randrange(8)]) + data[at + 1 :]
    return draw.choice([changed, changed, changed, data[:at], data[: -draw.randint(1, 20)], data + b"stray"])


def test_unusual_and_damaged_files_fare_as_with_pillow(monkeypatch):
    draw = random.Random(4)
    files = [*unusual_files(draw)]
    files += [damaged(draw, data) for data in [*ordinary_pngs(draw), *ordinary_webps(draw)] for _ in range(8)]
    exif = turned(6)
    exif[0x010E] = "a description, which lies outside its entry"
    files += [saved(noise(3, 2), "WEBP", method=0, exif=damaged(draw, exif.tobytes())) for _ in range(200)]
    expected = by_pillow(monkeypatch, outcome, files)
    assert 100 < sum(isinstance(each[-1], str) for each in expected) < len(files) - 100
    assert [outcome(data) for data in files] == expected


@pytest.mark.parametrize(("kind", "lossless"), [("PNG", True), ("WEBP", False), ("WEBP", True)])
def test_damage_below_the_crop_is_noticed(kind, lossless):
    whole = saved(noise(32, 400), kind, lossless=lossless)
    if whole.startswith(b"RIFF"):  # the container is mended, so that only the pixels run out
        size = (len(whole) - 300) // 2 * 2
        data = b"RIFF" + struct.pack("<I", size - 8) + whole[8:16] + struct.pack("<I", size - 20) + whole[20:size]
    else:
        data = whole[:-300] + bytes(9) + whole[-291:]
    assert "cannot be decoded" in outcome(data)[-1]
    fitting = _native.Fitting(_native.Resize.crop, 0, _native.Filter.bicubic, (0, 0, 0))
    layouts = [Layout(Size(400, 32), [Canvas(Size(100, 8), Size(8, 8))])] * 2
    batch = _native.PictureBatch(decode.decoders(), fitting, False, (whole, data), layouts, WHOLE, np.zeros(384, "B"))
    assert batch.work(100) and batch.left_over == [1]
