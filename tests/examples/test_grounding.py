"""Markers become tokens, and boxes and points follow their objects into the picture that the model gets."""

import base64
import io
import json
import re

import numpy as np
import PIL.Image
import pytest
import tokenizers
from cli_support import command
from media_support import saved, tone, write_tar
from record_support import assistant, encoder_of, read, sequences, user, write
from support import recipe_for

import megatron_mmdata as mm
from megatron_mmdata.encode.markers import markers_of

mmdata = pytest.fixture(command)

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.reasoning_content or '' }}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "<|im_end|>{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
QWEN_MARKERS = ["<|box_start|>", "<|box_end|>", "<|object_ref_start|>", "<|object_ref_end|>"]
CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
SQUARE = {"size": 100, "tokens": 2}
BOX = [80, 30, 120, 70]
"""The white object in the picture, which is 200 wide and 100 high."""


def write_model(folder, markers=QWEN_MARKERS, family=None):
    """A tokenizer with a token for each byte, and the settings of a processor that halves the picture's sides."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens([*CONTROLS, *markers])
    folder.mkdir(exist_ok=True)
    inner.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>", "chat_template": TEMPLATE}))
    settings = {"image_processor_type": "Qwen2VLImageProcessor", "processor_class": f"{family}Processor"}
    settings |= {"patch_size": 5, "min_pixels": 100, "max_pixels": 5000}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return str(folder)


def scene(size=(200, 100), box=BOX):
    picture = PIL.Image.new("RGB", size)
    picture.paste("white", box)
    return picture


def asked(answer, question="<image>Where?", **fields):
    return {"messages": [user(question), assistant(answer)], "images": ["a.png"], **fields}


def located(answer="<bbox>", **objects):
    return asked(answer, objects={"ref": [], "bbox": [BOX], **objects})


@pytest.fixture
def train(tmp_path):
    """Returns what each record trains on, with its special tokens in « », or why it is bad."""
    scene().save(tmp_path / "a.png")
    scene((100, 200)).save(tmp_path / "tall.png")

    def run(*records, family=None, markers=QWEN_MARKERS, resize="stretch", form="jsonl", whole=False, **source):
        model = write_model(tmp_path / f"{family}{len(markers)}", markers, family)
        image = {"processor": model} if family else SQUARE | {"resize": resize}
        keys = {"image": image, "chat_template": TEMPLATE, "seq_length": 512}
        inner = tokenizers.Tokenizer.from_file(f"{model}/tokenizer.json")
        results = []
        for found in sequences(read(write(tmp_path, records, form), source, model, **keys)):
            if isinstance(found, str):
                results.append(f"bad: {found}")
                continue
            ids = [token for sequence in found for token, trained in sequence if trained or whole]
            text = "".join(f"«{inner.id_to_token(each)}»" if each >= 256 else inner.decode([each]) for each in ids)
            results.append(text.removesuffix("«<|im_end|>»"))
        return results

    return run


def qwen(numbers):
    return f"«<|box_start|>»{numbers}«<|box_end|>»"


# Markers


def test_which_tokens_are_markers(tmp_path):
    markers = [*QWEN_MARKERS, "<box>", "</box>", "<|begin_of_box|>", "<|end_of_box|>", "<|det|>", "<|/det|>"]
    markers += ["<loc0001>", "<|grounding|>", "<answer>", "</answer>", "<|cite_start|>", "<|cite_end|>"]
    others = ["<|eot_id|>", "<|user|>", "<start_of_turn>", "<end_of_turn>", "[INST]", "[/INST]", "<s>", "</s>", "<img>"]
    others += ["</img>", "<|audio_bos|>", "<|audio_eos|>", "<|video_pad|>", "<filename>", "<|fim_prefix|>"]
    others += ["<tool_response>", "</tool_response>", "<|start_header_id|>", "<|end_header_id|>", "<row_1_col_1>"]
    others += ["<|begin_of_text|>", "<|end_of_text|>", "<|reserved_special_token_3|>"]
    in_template = ["<quad>", "</quad>"]
    model = write_model(tmp_path, [*markers, *others, *in_template])
    encoder = encoder_of(write(tmp_path, [{"text": "a"}]), None, model, chat_template=TEMPLATE + "</quad>")
    assert set(markers_of(encoder.spec, encoder.tokenizer, ()).values()) == set(markers)


@pytest.mark.parametrize("shape", ["chat", "completion"])
def test_markers_are_tokens_and_other_special_strings_are_text(train, shape):
    question = "<|object_ref_start|>it<|object_ref_end|> or <|im_start|><|image_pad|>?"
    answer = "<|box_start|>(2,3),(11,17)<|box_end|> <|im_end|> <|vision_start|>."
    record = {"messages": [user(question), assistant(answer)]}
    if shape == "completion":
        record = {"prompt": question, "completion": answer}
    assert train(record) == [qwen("(2,3),(11,17)") + " <|im_end|> <|vision_start|>."]
    assert "«<|object_ref_start|>»it«<|object_ref_end|>» or <|im_start|><|image_pad|>?" in train(record, whole=True)[0]
    assert train(record, special_strings="text") == [answer]


# ms-swift's objects


@pytest.mark.parametrize(
    ("family", "coordinates", "expected"),
    [
        ("Qwen2VL", None, "(400,300),(600,700)"),
        ("Qwen3VL", None, "(400,300),(600,700)"),
        ("Qwen2_5_VL", None, "(40,15),(60,35)"),
        ("Qwen2_5_VL", 1000, "(400,300),(600,700)"),
        ("Qwen3VL", "pixels", "(40,15),(60,35)"),
        (None, "fraction", "(0.400,0.300),(0.600,0.700)"),
    ],
)
def test_objects_are_written_in_the_models_convention(train, family, coordinates, expected):
    old_form = json.dumps([{"caption": "it", "bbox": [400, 300, 600, 700], "bbox_type": "norm_1000", "image": 0}])
    records = [
        located("<ref-object><bbox>", ref=["it"]),
        located("<ref-object><bbox>", ref=["it"], bbox=[[0.4, 0.3, 0.6, 0.7]], bbox_type="norm1"),
        asked("<ref-object><bbox>", objects=old_form),
    ]
    source = {"coordinates": coordinates} if coordinates else {}
    name = "«<|object_ref_start|>»it«<|object_ref_end|>»"
    assert train(*records, family=family, **source) == [name + qwen(expected)] * 3


def test_an_unknown_unit_stops_the_start(train):
    with pytest.raises(mm.RecipeError, match="Give the source `coordinates: 1000`"):
        train(located())


@pytest.mark.parametrize(
    ("markers", "expected"),
    [
        ([], "[(400,300),(600,700)]"),
        ([*QWEN_MARKERS, "<box>", "</box>"], "«<box>»[[400, 300, 600, 700]]«</box>»"),
        (["<|begin_of_box|>", "<|end_of_box|>"], "«<|begin_of_box|>»[[400,300,600,700]]«<|end_of_box|>»"),
    ],
)
def test_the_tokenizer_tells_the_notation(train, markers, expected):
    assert train(located(), markers=markers, coordinates=1000) == [expected]


def test_objects_in_every_place(train):
    two_pictures = located("<bbox><bbox>", bbox=[[50, 50], [50, 50]], image_id=[1, 0])
    two_pictures |= {"images": ["a.png", "tall.png"]}
    two_pictures["messages"][0] = user("<image><image>Where?")
    call = {"role": "tool_call", "content": json.dumps({"name": "click", "arguments": {"at": "<bbox>"}})}
    assert train(
        two_pictures,
        located('{"bbox_2d": <bbox>, "label": "<ref-object>"}', ref=["it"]),
        located(bbox=[[100, 50]]) | {"messages": [user("<image>Use click."), call]},
        asked("Write <bbox> tags."),
        asked("A square.", objects={"bbox": [[1, 2, 3, 4]], "category": [7]}),
        family="Qwen3VL",
    ) == [
        qwen("(500,250)") + qwen("(250,500)"),
        '{"bbox_2d": [400, 300, 600, 700], "label": "it"}',
        f'click{{"at": "{qwen("(500,500)")}"}}',
        "Write <bbox> tags.",
        "A square.",
    ]
    box = qwen("(400,300),(600,700)")
    beside = {"images": ["a.png"], "objects": {"bbox": [BOX]}}
    assert train({"prompt": "Where?", "completion": "<bbox>", **beside}, family="Qwen3VL") == [box]
    assert train({"query": "<image>Where?", "response": "<bbox>", **beside}, family="Qwen3VL", form="parquet") == [box]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (located("<bbox><bbox>"), "2 <bbox>, but 1 values"),
        (located(bbox=[BOX, BOX]), "1 <bbox>, but 2 values"),
        (located("<ref-object><bbox>"), "1 <ref-object>, but 0 values"),
        (located(bbox=[[1, 2, 3]]), "two or four numbers"),
        (located(bbox=[["1", "2"]]), "two or four numbers"),
        (located(bbox_type="xywh"), "`bbox_type` is"),
        (located(image_id=[1]), "in picture 1, but it has 1"),
        (located(bbox=[[400, 300, 600, 700]]), "outside its 200x100 picture"),
        (located(bbox=[[0, 0, 40, 40]]), "cuts off the object"),
        (asked("<box>(1200,3),(1300,17)</box>"), "Give the source's unit as `coordinates`"),
    ],
)
def test_a_record_whose_places_cannot_be_right_is_bad(train, record, cause):
    [result] = train(record, resize="crop", coordinates=1000)
    assert result.startswith("bad: ") and cause in result


# Numbers in the text


def test_marked_numbers_follow_the_resize_by_default(train):
    pairs = {
        "<|box_start|>(80,30),(120,70)<|box_end|>": qwen("(40,15),(60,35)"),
        '[{"bbox_2d": [80, 30, 120, 70], "n": [2, 4]}]': '[{"bbox_2d": [40, 15, 60, 35], "n": [2, 4]}]',
        '<points x1="80" y1="30" x2="120" y2="70">it': '<points x1="40" y1="15" x2="60" y2="35">it',
        "<box>[[80, 30, 120, 70], [0, 0, 2, 2]]</box>": "<box>[[40, 15, 60, 35], [0, 0, 1, 1]]</box>",
    }
    same = ['<point x="50.0" y="12.5">', "<box>0.1 0.2 0.3 0.4</box>", "It is (80, 30).", "<|begin_of_box|>(8, 4)<|x"]
    records = [asked(answer) for answer in [*pairs, *same]]
    assert train(*records, family="Qwen2_5_VL") == [*pairs.values(), *same]
    assert train(*records[1:], family="Qwen3VL") == [*list(pairs)[1:], *same]


def test_the_key_says_how_to_read_any_numbers(train):
    call = {"role": "tool_call", "content": json.dumps({"name": "click", "arguments": {"coordinate": [400, 300]}})}
    records = [
        asked("In [0, 1000], it is [400, 300, 600, 700], at (500, 500) or x=400, y=300. a[1, 2]"),
        asked("") | {"messages": [user("<image>Use click."), call]},
    ]
    assert train(*records, family="Qwen2_5_VL", coordinates=1000) == [
        "In [0, 1000], it is [40, 15, 60, 35], at (50, 25) or x=40, y=15. a[1, 2]",
        'click{"coordinate": [40, 15]}',
    ]
    assert train(asked("[80, 30, 120, 70]"), family="Qwen3VL", coordinates="pixels") == ["[400, 300, 600, 700]"]
    assert train(asked("[0.4, 0.3]"), resize="pad", coordinates="fraction") == ["[0.400, 0.400]"]


@pytest.mark.parametrize(
    ("caption", "source", "expected"),
    [
        ("A <|box_start|>(0,0),(500,1000)<|box_end|>", {}, "A <|box_start|>(0,250),(500,750)<|box_end|>"),
        ("A <|object_ref_start|>dog", {}, "A <|object_ref_start|>dog"),
        ("A [0, 0, 100, 100]", {"coordinates": "pixels"}, "A [0, 25, 50, 75]"),
    ],
)
def test_captions_in_a_tar(tmp_path, caption, source, expected):
    path = write_tar(tmp_path / "a.tar", [("a.png", saved(scene())), ("a.txt", caption)])
    model = write_model(tmp_path / "model")
    [[found]] = sequences(read(path, source, model, image=SQUARE | {"resize": "pad"}))
    ids = tokenizers.Tokenizer.from_file(f"{model}/tokenizer.json").encode(f"{expected}<|endoftext|>").ids
    assert [token for token, trained in found if trained] == ids


def test_numbers_belong_to_the_latest_picture(train):
    pictures = {"images": ["a.png", "tall.png"]}
    in_turn = {"messages": [user("<image>"), assistant("(50, 50)")] * 2, **pictures}
    together = asked("(50, 50)", "<image><image>", **pictures)
    first, second = train(in_turn, together, family="Qwen3VL", coordinates="pixels")
    assert first == "(250, 500)«<|im_end|>»(500, 250)"
    assert "does not say in which of its pictures" in second


# The picture


def white_box(levels):
    ys, xs = np.nonzero(np.asarray(levels) > 127)
    return [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]


@pytest.mark.parametrize("resize", ["crop", "pad", "stretch"])
def test_a_box_stays_on_its_object(tmp_path, resize):
    rng = np.random.default_rng(0)
    records = []
    for number in range(12):
        width, height = rng.integers(60, 200, 2).tolist()
        left, top = rng.integers(0, (width // 2 - 8, height // 2 - 8)).tolist()
        box = [left, top, width // 2 + 9, height // 2 + 9]
        picture, exif = scene((width, height), box), PIL.Image.Exif()
        if number % 2:
            picture, exif[0x0112] = picture.transpose(PIL.Image.Transpose.ROTATE_90), 6
        (tmp_path / f"{number}.jpg").write_bytes(saved(picture, "JPEG", exif=exif, quality=95))
        records.append(located(bbox=[box]) | {"images": [f"{number}.jpg"]})
    image = {"size": [48, 80], "tokens": 2, "resize": resize, "mean": 0, "std": 1}
    model = write_model(tmp_path / "model")
    stream = mm.Stream(recipe_for(write(tmp_path, records), model, {"coordinates": "pixels"}, image=image))
    for row in range(12):
        batch = stream[row]
        written = re.findall(r"\d+", stream.tokenizer.decode(batch.labels[batch.labels >= 0].tolist()))
        [pixels] = batch.media["pixel_values"]
        assert np.abs(np.array(written, int) - white_box(255 * pixels[0])).max() <= 1


def test_the_split_and_the_index_follow_what_they_should(tmp_path):
    scene().save(tmp_path / "a.png")
    path = write(tmp_path, [located()])
    model = write_model(tmp_path / "model")
    ways = [("pad", 1000), ("crop", 1000), ("crop", "pixels")]
    options = [({"coordinates": unit}, {"image": SQUARE | {"resize": resize}}) for resize, unit in ways]
    assert len({encoder_of(path, source, model, **keys).digests.full for source, keys in options}) == 3
    assert len({int(read(path, source, model, **keys).draws[0]) for source, keys in options}) == 1


def drawn_box(page):
    """Returns the bounds of the white object and of the red line on a page's one picture."""
    [source] = re.findall(r'src="data:image/jpeg;base64,(.*?)"', page.read_text())
    pixels = np.asarray(PIL.Image.open(io.BytesIO(base64.b64decode(source)))).astype(int)
    return np.array(white_box(pixels.min(-1))), np.array(white_box(pixels[..., 0] - pixels[..., 1]))


@pytest.mark.parametrize(
    ("record", "family", "source"),
    [
        (located(), None, {"coordinates": "fraction"}),
        (located(), "Qwen2_5_VL", {}),
        (located(), "Qwen2_5_VL", {"coordinates": 1000}),
        (asked("<b>[400, 300, 600, 700]"), "Qwen2_5_VL", {"coordinates": 1000}),
    ],
)
def test_the_page_draws_the_box_around_its_object(mmdata, tmp_path, record, family, source):
    scene().save(tmp_path / "a.png")
    model = write_model(tmp_path / "model", family=family)
    image = {"processor": model} if family else SQUARE | {"resize": "crop"}
    settings = {"seq_length": 128, "tokenizer": model, "image": image}
    (tmp_path / "recipe.yaml").write_text(
        json.dumps(settings | {"sources": [{"path": str(write(tmp_path, [record])), **source}]})
    )
    mmdata("show", "recipe.yaml", "--html", "a.html", "--max-tokens", 3)
    white, red = drawn_box(tmp_path / "a.html")
    assert np.abs(white - red).max() <= 4 and "1 place marked" in (tmp_path / "a.html").read_text()


@pytest.mark.processor
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "internvl", "omni"])
def test_under_a_processor(mmdata, tmp_path, family):
    pytest.importorskip("torchvision")
    import families

    processor, config = families.FAMILIES[family]()
    processor.save_pretrained(tmp_path / "model")
    config.save_pretrained(tmp_path / "model")
    scene().save(tmp_path / "a.png")
    record = located()
    if family == "omni":
        (tmp_path / "a.wav").write_bytes(tone(16_000, 0.5)[0])
        record = asked("<bbox>", "<audio><image>Where?", audios=["a.wav"], objects={"bbox": [BOX]})
    budget = {"size": {"shortest_edge": 784, "longest_edge": 6272}} if family == "qwen2_5_vl" else {}
    source = {"path": str(write(tmp_path, [record])), "processor_kwargs": budget}
    settings = {"seq_length": 128, "processor": "model", "sources": [source]}
    (tmp_path / "recipe.yaml").write_text(json.dumps(settings))
    shown = mmdata.json("show", "recipe.yaml", "--html", "a.html")
    [document] = shown["rows"][0]["documents"]
    answer = "".join(piece["text"] for piece in document["pieces"] if piece["kind"] == "trained")

    sides = np.array([1000, 1000])
    if family in ("qwen2_5_vl", "omni"):
        sides = 14 * processor.image_processor(scene(), **budget)["image_grid_thw"][0].numpy()[[2, 1]]
        assert f"image {sides[0]}x{sides[1]}" in (tmp_path / "a.html").read_text()
    expected = np.round(np.array([0.4, 0.3, 0.6, 0.7]) * np.tile(sides, 2))
    assert list(map(int, re.findall(r"\d+", answer))) == expected.tolist()
    white, red = drawn_box(tmp_path / "a.html")
    assert np.abs(white - red).max() <= 8
