"""Which fields hold media, and that a text is never trained on without it by accident."""

import io
import json

import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from media_support import IMAGE, TEMPLATE, flat, tone
from record_support import read

import megatron_mmdata as mm

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
CELL = {"bytes": flat(1), "path": None}


def documents_of(folder, records, source=None, **keys):
    (folder / "a.png").write_bytes(flat(1))
    (folder / "bare").write_bytes(flat(1))
    (folder / "a.wav").write_bytes(tone(16_000, 0.1)[0])
    try:
        path = folder / "a.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    except TypeError:
        path = folder / "a.parquet"
        pq.write_table(pa.Table.from_pylist(records), path)
    return read(path, source, chat_template=TEMPLATE, **keys)


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ({"file_name": "a.png"}, 1),
        ({"file_name": "bare"}, 1),
        ({"file_name": "Makefile"}, 0),
        ({"input_file_name": "a.png"}, 1),
        ({"file_names": ["a.png", "a.png"]}, 2),
        ({"img_path": "a.png", "image_id": "17"}, 1),
        ({"scan": CELL}, 1),
        ({"image": "gone.png", "decoded_image": CELL}, 1),
        ({"image": "a.png", "file_name": "gone.png", "image_url": "https://example.org/a.png"}, 1),
        ({"file_name": "a.py", "speech": "I rise to speak."}, 0),
    ],
)
def test_media_is_known_by_its_values(tmp_path, fields, count):
    documents = documents_of(tmp_path, [fields | {"text": "A cat."}], image=IMAGE)
    assert not documents.bad and len(documents.media) == count


def test_numbered_pictures_may_be_null(tmp_path):
    records = [{"image_1": CELL, "image_2": second, "messages": CHAT} for second in (None, CELL)]
    assert documents_of(tmp_path, records, image=IMAGE).media.rows["document"].tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("record", "keys", "kind"),
    [
        ({"file_name": "a.wav", "text": "Hi"}, {}, "audio"),
        ({"audio_filepath": "a.wav", "text": "Hi"}, {"image": IMAGE}, "audio"),
        ({"path": "a.mp4", "text": "Hi"}, {"image": IMAGE}, "video"),
        ({"image_url": "https://example.org/1", "text": "Hi"}, {"image": IMAGE}, "image"),
        ({"image_url": "https://example.org/1", "messages": CHAT}, {}, "image"),
        ({"file_name": "a.png", "messages": CHAT}, {}, "image"),
    ],
)
def test_media_that_is_not_read_stops_unless_the_source_asks_for_that(tmp_path, record, keys, kind):
    with pytest.raises(mm.RecipeError, match=f"`{kind}: none`"):
        documents_of(tmp_path, [record], **keys)
    documents = documents_of(tmp_path, [record], {kind: "none"}, **keys)
    assert documents.lengths.all() and not documents.media


@pytest.mark.parametrize("fields", [{"image": "a.png"}, {"video": "dQw4"}, {"video_url": "https://example.org/a.mp4"}])
def test_a_recipe_without_media_reads_captions_and_texts(tmp_path, fields):
    assert documents_of(tmp_path, [fields | {"text": "Hi"}]).lengths.tolist() == [3]


def test_media_that_first_appears_late_is_not_dropped(tmp_path):
    records = [{"messages": CHAT}] * 70 + [{"messages": CHAT, "audio": "a.wav"}]
    assert "no `audio`" in documents_of(tmp_path, records, image=IMAGE).bad[70]


def test_a_picture_beside_another_is_not_guessed(tmp_path):
    with pytest.raises(mm.RecipeError, match="several fields that could be the image"):
        documents_of(tmp_path, [{"image": CELL, "mask": CELL, "messages": CHAT}], image=IMAGE)


def test_a_tiff_of_several_pages_is_not_cut_to_one(tmp_path):
    def tiff(**second):
        buffer = io.BytesIO()
        later = PIL.Image.new("L", (4, 4))
        later.encoderinfo = second
        PIL.Image.new("L", (8, 8)).save(buffer, "TIFF", save_all=True, append_images=[later])
        return {"image": buffer.getvalue(), "text": "A page."}

    bad = documents_of(tmp_path, [tiff(), tiff(tiffinfo={254: 1})], image=IMAGE).bad
    assert list(bad) == [0] and "several pages" in bad[0]
