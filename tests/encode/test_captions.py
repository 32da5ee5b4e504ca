"""A tar that is encoded by columns has the index that it would have row by row."""

import codecs
import gzip
import random
import tarfile

import PIL.Image
import pytest
import tokenizers
from media_support import IMAGE, flat, saved, write_tar
from support import recipe_for

import megatron_mmdata as mm
from megatron_mmdata.encode.captions import CaptionEncoder
from megatron_mmdata.formats import records, tar

BATCH = 8
BUCKETS = {"size": None, "buckets": [{"size": [8, 16], "tokens": 2}, {"size": [16, 8], "tokens": 5}]}


def jpeg(width, height, orientation=1, **options):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    return saved(PIL.Image.new("RGB", (width, height)), "JPEG", exif=exif, **options)


PICTURES = [jpeg(9, 4), jpeg(4, 9), jpeg(9, 4, 6), flat(1, (3, 7)), flat(1, (7, 3), "WEBP"), flat(1, (3, 7), "WEBP")]
PICTURES += [jpeg(*size, comment=b"x" * 3000) for size in ((9, 4), (4, 9))]  # their sizes lie past their heads
HUGE = flat(1)[:16] + b"\x7f\xff\xff\xff" * 2 + flat(1)[24:]
CAPTIONS = ["a cat", "a", "b a é", "", " ", "\uff41 猫", "a <image> b", "a b " * 200]
UNUSUAL = {
    "a byte order mark": lambda p, c: [("jpg", p), ("txt", codecs.BOM_UTF8 + b"a")],
    "UTF-16": lambda p, c: [("jpg", p), ("txt", "a b".encode("utf-16"))],
    "UTF-16 with no mark": lambda p, c: [("jpg", p), ("txt", "a b".encode("utf-16-be"))],
    "Latin-1": lambda p, c: [("jpg", p), ("txt", b"caf\xe9")],
    "no picture": lambda p, c: [("txt", c)],
    "no caption": lambda p, c: [("jpg", p)],
    "a field twice": lambda p, c: [("jpg", p), ("txt", c), ("TXT", c)],
    "another order": lambda p, c: [("txt", c), ("jpg", p)],
    "another suffix": lambda p, c: [("png", p), ("txt", c)],
    "a packed member": lambda p, c: [("jpg", p), ("txt.gz", gzip.compress(b"a"))],
    "no known format": lambda p, c: [("jpg", b"junk"), ("txt", "a")],
    "too many pixels": lambda p, c: [("jpg", HUGE), ("txt", "a")],
}


def members_of(count, unusual=None):
    """`unusual` names the flaws of some samples, by their numbers."""
    rng, members = random.Random(count), []
    for number in range(count):
        picture, caption = rng.choice(PICTURES), rng.choice(CAPTIONS) if number % BATCH else "a"
        flaw = UNUSUAL.get((unusual or {}).get(number), lambda p, c: [("jpg", p), ("txt", c)])
        members += [(f"é/{number}.{field}", data) for field, data in flaw(picture, caption)]
    return members


@pytest.fixture
def compare(tmp_path, monkeypatch):
    """Indexes a shard both ways. Returns, for each batch that was offered as columns, whether it was so encoded."""
    for module in (records, tar):
        monkeypatch.setattr(module, "BATCH_ROWS", BATCH)
    by_columns = CaptionEncoder.encode

    def compare(path, tokenizer="bytes", **keys):
        def index(folder, encode):
            monkeypatch.setattr(CaptionEncoder, "encode", encode)
            mm.Stream(recipe_for(path, tokenizer, max_bad=1, index_dir=str(tmp_path / folder), **keys))
            return {file.name: file.read_bytes() for file in (tmp_path / folder).iterdir() if file.is_file()}

        def watched(*arguments):
            taken.append(by_columns(*arguments))
            return taken[-1]

        taken = []
        assert index("columns", watched) == index("rows", lambda *_: None) != {}
        return [documents is not None for documents in taken]

    return compare


def words(folder):
    """It has CLS, an unknown token and a placeholder, and makes no token of white space."""
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "<image>", "a", "b"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({name: n for n, name in enumerate(names)}, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "words.json"))
    return str(folder / "words.json")


@pytest.mark.parametrize("mode", ["w", "w:gz"])
@pytest.mark.parametrize("objective", ["causal", "mlm"])
@pytest.mark.parametrize("image", [None, IMAGE | {"token_id": 5}, IMAGE | BUCKETS], ids=["text", "size", "buckets"])
def test_usual_samples(compare, tmp_path, image, objective, mode):
    path = write_tar(tmp_path / "a.tar", members_of(5 * BATCH + 1), mode, format=tarfile.PAX_FORMAT)
    assert compare(path, words(tmp_path), image=image, objective=objective) == [True] * 6


@pytest.mark.parametrize("mode", ["w", "w:gz"])
@pytest.mark.parametrize("flaw", UNUSUAL)
def test_an_unusual_sample_sends_only_its_batch_row_by_row(compare, tmp_path, flaw, mode):
    path = write_tar(tmp_path / "a.tar", members_of(3 * BATCH, {BATCH + 3: flaw}), mode)
    assert sum(compare(path, image=IMAGE | BUCKETS)) == 2


@pytest.mark.parametrize(
    ("source", "by_columns"),
    [
        ({"image": "png;jpg", "text": "TXT"}, True),
        ({"image": "jpg", "text": "cls"}, True),
        ({"image": "jpg", "text": "json.caption"}, False),
        ({"image": ["jpg", "mask.png"], "text": "txt"}, False),
    ],
)
def test_named_fields(compare, tmp_path, source, by_columns):
    fields = {"JPG": PICTURES[0], "mask.png": PICTURES[3], "txt": "text", "cls": "7", "json": '{"caption": "other"}'}
    path = write_tar(tmp_path / "a.tar", [(f"{n}.{field}", data) for n in range(3) for field, data in fields.items()])
    assert compare(path, image=IMAGE | BUCKETS, source=source) == [by_columns]


def test_whole_batches_without_captions_or_without_pictures(compare, tmp_path):
    members = [(f"{n}.{field}", data) for n in range(BATCH) for field, data in (("jpg", PICTURES[0]), ("txt", ""))]
    members += [*members_of(BATCH), *((f"{n}.txt", "alone") for n in range(BATCH))]
    assert compare(write_tar(tmp_path / "a.tar", members), image=IMAGE) == [False, True, False]


@pytest.mark.parametrize("name", ["cc12m.tar", "digits.tgz"])
def test_real_shards(compare, real_data, name):
    assert set(compare(real_data / name, image=IMAGE | BUCKETS)) == {True}
