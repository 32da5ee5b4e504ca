"""Small look-alikes of published datasets, read by the recipe of `mmdata init` and by the shortest recipe."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from cli_support import command
from media_support import flat, movie, tone, write_tar
from record_support import TEMPLATE, assistant, decoded, read, sharegpt, turn, user
from support import texts_of

import megatron_mmdata as mm
from megatron_mmdata.index.catalog import Catalog
from megatron_mmdata.sources.discover import find_shards

mmdata = pytest.fixture(command)
PICTURE = {"bytes": flat(9), "path": None}
SECTIONS = {"image": {"size": 8, "tokens": 1}, "video": {"frames": 2}, "audio": {"max_seconds": 4, "pool": 25}}
RATINGS = {f"{name}_ratings": [5] for name in ("relevance", "visual_dependency", "image_correspondence", "formatting")}
TOOL = {"type": "function", "function": {"name": "tide"}}
CALL = {"type": "function", "function": {"name": "tide", "arguments": '{"port": "Brest"}'}}
CALLED = f'T{json.dumps([TOOL])}u:q$a:«tide{{"port": "Brest"}}$»'


def lay_out(folder, files):
    """A list is a file's records, or a tar's members. Anything else is its content."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if not isinstance(content, list):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        elif ".tar" in name:
            write_tar(path, content, "w:gz" if name.endswith(".gz") else "w")
        elif name.endswith(".parquet"):
            pq.write_table(pa.Table.from_pylist(content), path)
        else:
            path.write_text("".join(json.dumps(record) + "\n" for record in content))
    return folder


def card(**configs):
    """Each config is a mapping from a split to its glob."""
    listed = [
        {"config_name": name, "data_files": [{"split": split, "path": path} for split, path in splits.items()]}
        for name, splits in configs.items()
    ]
    return f"---\n{yaml.safe_dump({'configs': listed})}---\n"


def trained_on(settings):
    """Returns the training documents as text. A picture is one @, and a video or a second of sound two."""
    recipe = mm.Recipe.from_dict({"seq_length": 256, "tokenizer": "bytes", **settings, "chat_template": TEMPLATE})
    source, spec = recipe.sources[0], recipe.index_spec()
    encoder = Catalog(spec).encoder(source)
    shards = [shard for shard in find_shards(spec, source).shards if shard.split in (None, "train")]
    return [text for shard in shards for documents, _ in encoder.documents(shard) for text in decoded(documents)]


def with_small_media(settings):
    return settings | {kind: section for kind, section in SECTIONS.items() if kind in settings}


def one(record, name="data.parquet", **others):
    return {name: [record], **others}


def about_picture(**fields):
    return one({"image": PICTURE, **fields})


SOUND = tone(16000, 1)[0]
TARRED = {"audio_filepath": "_data_a-sub1.wav", "offset": 0.5, "duration": 0.5, "text": "hi", "shard_id": 0}
DATASETS = {
    "FineVision": (
        {
            "chartqa/train-00000-of-00001.parquet": [
                {"images": [PICTURE] * 2, "texts": [{"user": "q", "assistant": "a"}] * 2, "source": "x", **RATINGS},
                {"images": [], "texts": [{"user": "r", "assistant": "b"}], "source": "x", **RATINGS},
            ],
            "README.md": card(chartqa={"train": "chartqa/train-*"}, not_fetched={"train": "other/train-*"}),
        },
        ["u:@@q$a:«a$»u:q$a:«a$»", "u:r$a:«b$»"],
    ),
    "the Cauldron": (
        one({"images": [PICTURE], "texts": [{"user": "q", "assistant": "a", "source": "AI2D"}]}),
        ["u:@q$a:«a$»"],
    ),
    "LLaVA-OneVision": (
        {
            "data.parquet": [
                {"id": "1", "image": image, "conversations": sharegpt(("human", asked), ("gpt", "a"))}
                for image, asked in [(PICTURE, "q\n<image>"), (PICTURE, "r"), (None, "s")]
            ]
        },
        ["u:q\n@$a:«a$»", "u:@r$a:«a$»", "u:s$a:«a$»"],
    ),
    "LLaVA-Video": (
        lambda: {
            "s_cap_processed.json": json.dumps(
                [
                    {
                        "id": "a",
                        "video": "youtube/a.mp4",
                        "conversations": sharegpt(("human", "<image>\nq"), ("gpt", "a")),
                    }
                ]
            ),
            "s_videos_1.tar.gz": [("youtube/a.mp4", movie(4))],
        },
        ["u:@@\nq$a:«a$»"],
    ),
    "Nemotron-VLM v1": (
        {
            "ocr_4.jsonl": [{"image": "5.png", "conversations": sharegpt(("human", "<image>\nq"), ("gpt", "a"))}],
            "ocr_4_images/shard_000000.tar": [("5.png", flat(1))],
        },
        ["u:@\nq$a:«a$»"],
    ),
    "Nemotron-VLM v2": (
        {
            "wiki/wiki.jsonl": [
                {"messages": [user([{"type": "image", "image": "5.png", "metadata": {}}, "q"]), assistant(["a"])]}
            ],
            "wiki/media/shard_000000.tar": [("5.png", flat(1))],
            "wiki/media/shard_000000.tar.idx": bytes(16),
            "wiki/media/.nv-meta/split.yaml": "split_parts: {train: [shard_000000.tar]}",
        },
        ["u:@q$a:«a$»"],
    ),
    "Nemotron's tool calls": (
        one(
            {
                "reasoning": "on",
                "messages": [user("q", tool_calls=[]), assistant("", tool_calls=[CALL])],
                "metadata": json.dumps({"tools": [TOOL], "source": "x"}),
            }
        ),
        [CALLED],
    ),
    "names of tools in metadata": (
        one({"messages": [user("q"), assistant("a")], "metadata": '{"tools": ["python"]}'}),
        ["u:q$a:«a$»"],
    ),
    "Llama-Nemotron": (
        one({"input": [user("q")], "output": "a", "system_prompt": "detailed thinking on"}, "data.jsonl"),
        ["s:detailed thinking on$u:q$a:«a$»"],
    ),
    "xLAM": (
        one(
            {"query": "q", "tools": json.dumps([TOOL]), "answers": '[{"name": "tide", "arguments": {"port": "Brest"}}]'}
        ),
        [CALLED],
    ),
    "a question, an answer and a picture": (about_picture(question="q", answer="a"), ["u:@q$a:«a$»"]),
    "a number for an answer": (about_picture(question="q", answer=0), ["u:@q$a:«0$»"]),
    "TextVQA": (about_picture(question="q", answers=["b", "a", "a"], question_tokens=["q"]), ["u:@q$a:«a$»"]),
    "OK-VQA": (
        about_picture(question="q", answers=[{"answer": word, "answer_id": 1} for word in "baa"]),
        ["u:@q$a:«a$»"],
    ),
    "ChartQA": (about_picture(query="q", label=["0"], human_or_machine=0), ["u:@q$a:«0$»"]),
    "ScienceQA": (
        about_picture(question="q", choices=["1", "0"], answer=1, hint="h", solution="Since it is so."),
        ["u:@h\nq\nA. 1\nB. 0$a:«B. 0$»"],
    ),
    "A-OKVQA": (about_picture(question="q", choices=["x", "y"], correct_choice_idx=0), ["u:@q\nA. x\nB. y$a:«A. x$»"]),
    "AI2D, whose numbers are strings": (
        {"data.jsonl": [{"question": "q", "options": ["1", "y"], "answer": answer} for answer in "10"]},
        ["u:q\nA. 1\nB. y$a:«B. y$»", "u:q\nA. 1\nB. y$a:«A. 1$»"],
    ),
    "MMMU": (
        one({"question": "q", "options": "['x', 'y']", "answer": "B", "image_1": PICTURE, "image_2": PICTURE}),
        ["u:@@q\nA. x\nB. y$a:«B. y$»"],
    ),
    "MMBench": (about_picture(question="q", A="x", B="y", C=None, answer="A"), ["u:@q\nA. x\nB. y$a:«A. x$»"]),
    "ARC": (
        one({"question": "q", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "2"}),
        ["u:q\n1. x\n2. y$a:«2. y$»"],
    ),
    "SQuAD": (
        one({"title": "t", "context": "c", "question": "q", "answers": {"text": ["a"], "answer_start": [0]}}),
        ["u:c\nq$a:«a$»"],
    ),
    "OCR-VQA": (about_picture(questions=["q", "r"], answers=["a", "b"]), ["u:@q$a:«a$»u:r$a:«b$»"]),
    "PixMo-Docs": (about_picture(questions={"question": ["q"], "answer": ["a"]}), ["u:@q$a:«a$»"]),
    "exchanges as two lists": (about_picture(texts={"user": ["q"], "assistant": ["a"]}), ["u:@q$a:«a$»"]),
    "a list of questions": (about_picture(qa=[{"question": "q", "answer": "a"}]), ["u:@q$a:«a$»"]),
    "a question in a tar": (
        {"a.tar": [("1.png", flat(1)), ("1.json", json.dumps({"question": "q", "answers": ["a"]}))]},
        ["u:@q$a:«a$»"],
    ),
    "Common Voice": (
        one({"client_id": "a b c", "audio": {"bytes": SOUND, "path": "a.wav"}, "sentence": "hi", "locale": "en"}),
        ["@@«hi$»"],
    ),
    "NeMo": (
        {
            "train_manifest.json": [
                {"audio_filepath": "a.wav", "offset": 0.5, "duration": 0.5, "text": "hi"},
                {"audio_filepath": "a.wav", "text": "noise", "_skipme": 1},
            ],
            "test_manifest.json": [{"audio_filepath": "a.wav", "duration": 0.5, "text": "held out"}],
            "a.wav": SOUND,
        },
        ["@«hi$»", ""],
    ),
    "NeMo in tars": (
        {
            "tarred_audio_manifest.json": [TARRED],
            "sharded_manifests/manifest_0.json": [TARRED],
            "audio_0.tar": [("_data_a.wav", SOUND)],
            "metadata.yaml": "num_samples_per_shard: 1",
        },
        ["@«hi$»"],
    ),
    "NeMo's questions": (
        one({"audio_filepath": "a.wav", "duration": 1, "context": "q", "answer": "a"}, "a.json", **{"a.wav": SOUND}),
        ["u:@@q$a:«a$»"],
    ),
    "ms-swift": (
        {
            "data.jsonl": [
                {"messages": [user("<audio>q"), assistant("a")], "images": ["1.png"], "audios": ["1.wav"]},
                {"messages": [user("<img>1.png</img>q"), assistant("a")]},
                {"messages": [assistant("<image>is grey")], "images": ["1.png"]},
                {"messages": [user("q"), turn("tool_call", json.dumps(CALL["function"]))], "tools": json.dumps([TOOL])},
                {"messages": [user("Draw."), assistant("<image>")], "images": ["1.png"]},
            ],
            "1.png": flat(1),
            "1.wav": SOUND,
        },
        ["u:@@@q$a:«a$»", "u:@q$a:«a$»", "@«is grey$»", CALLED, "bad: it has 0 <image> marks, but 1 image files"],
    ),
    "ms-swift's queries": (
        one({"query": "q", "response": "a", "history": [["p", "b"]], "images": [PICTURE]}),
        ["u:@p$a:«b$»u:q$a:«a$»"],
    ),
}


@pytest.mark.parametrize("name", DATASETS)
def test_init_and_the_shortest_recipe_read_a_dataset_alike(mmdata, tmp_path, name):
    files, expected = DATASETS[name]
    folder = lay_out(tmp_path / "set", files() if callable(files) else files)
    drafted = with_small_media(mmdata.json("init", folder, "--tokenizer", "bytes")["recipe"])
    assert trained_on(drafted) == expected
    shortest = {kind: drafted[kind] for kind in SECTIONS if kind in drafted} | {"sources": [{"path": str(folder)}]}
    assert trained_on(shortest) == expected


@pytest.mark.parametrize(
    ("record", "answer"),
    [
        ({"points": [{"x": 25.0, "y": 50.0}], "label": "cats", "count": 1}, "250"),
        ({"points": [[], [{"x": 25.0, "y": 50.0}]], "label": ["dogs", "cats"]}, "«There are none.$»"),
        ({"points": {"x": [2], "y": [4]}, "label": "cats", "count": 1}, "250"),
    ],
)
def test_pixmos_points_become_a_chat(mmdata, tmp_path, record, answer):
    folder = lay_out(tmp_path / "set", about_picture(**record))
    drafted = mmdata.json("init", folder, "--tokenizer", "bytes")["recipe"]
    [text] = trained_on(drafted)
    assert "Point to cats." in text and answer in text and "500" in text.rpartition("«")[2]


@pytest.mark.parametrize(
    ("kind", "form"), [("image", "jsonl"), ("image", "parquet"), ("audio", "csv"), ("video", "jsonl")]
)
def test_a_folder_of_media_is_read_as_datasets_reads_it(mmdata, tmp_path, kind, form):
    datasets = pytest.importorskip("datasets")
    suffix, content = {"image": ("png", flat(1)), "audio": ("wav", SOUND), "video": ("mp4", movie(4))}[kind]
    files = {}
    for split in ("train", "test"):
        records = [{"file_name": f"in/{number}.{suffix}", "transcription": f"{split} {number}"} for number in range(2)]
        files |= {f"{split}/{record['file_name']}": content for record in records}
        lines = "".join(f"{record['file_name']},{record['transcription']}\n" for record in records)
        files[f"{split}/metadata.{form}"] = f"file_name,transcription\n{lines}" if form == "csv" else records
    folder = lay_out(tmp_path / "set", files)
    as_strings = datasets.Features(dict.fromkeys(records[0], datasets.Value("string")))  # so that it needs no decoder
    theirs = datasets.load_dataset(f"{kind}folder", data_dir=str(folder), features=as_strings, streaming=True)["train"]
    marks = "@" * {"image": 1, "video": 2, "audio": 2}[kind]
    expected = [f"{marks}«{row['transcription']}$»" for row in theirs]

    drafted = with_small_media(mmdata.json("init", folder, "--tokenizer", "bytes")["recipe"])
    assert len(expected) == 2 and trained_on(drafted) == expected
    assert trained_on(SECTIONS | {"sources": [{"path": str(folder)}]}) == expected


def test_a_question_that_flags_name_goes_through_the_template(mmdata, tmp_path):
    folder = lay_out(tmp_path / "set", about_picture(caption="c", asked="q", said="a"))
    drafted = mmdata.json("init", folder, "--tokenizer", "bytes", "--prompt", "asked", "--completion", "said")
    assert trained_on(with_small_media(drafted["recipe"])) == ["u:@q$a:«a$»"]


def test_an_answer_that_is_stored_as_a_class_is_its_name(tmp_path):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(
        {"question": datasets.Value("string"), "answer": datasets.ClassLabel(names=["no", "yes"])}
    )
    datasets.Dataset.from_dict({"question": ["q", "r"], "answer": [1, -1]}, features).to_parquet(tmp_path / "a.parquet")
    assert trained_on({"sources": [{"path": str(tmp_path / "a.parquet")}]}) == ["u:q$a:«yes$»", ""]


def test_a_transcript_becomes_a_chat(tmp_path):
    folder = lay_out(tmp_path, {"metadata.jsonl": [{"file_name": "a.wav", "sentence": "hi"}], "a.wav": SOUND})
    for keys, asked in [({}, "@@Say."), ({"text": "sentence", "caption_prompt": "Say <audio>."}, "Say @@.")]:
        source = {"path": str(folder), "caption_prompt": "Say.", "prompt_format": "chat", **keys}
        assert trained_on({"audio": SECTIONS["audio"], "sources": [source]}) == [f"u:{asked}$a:«hi$»"]


def test_a_prompt_moves_no_caption_to_another_split(tmp_path):
    folder = lay_out(tmp_path, {"a.parquet": [{"image": PICTURE, "text": str(number)} for number in range(8)]})
    draws = []
    for keys in ({}, {"caption_prompt": "Say.", "prompt_format": "chat"}):
        draws.append(read(folder / "a.parquet", keys, image=SECTIONS["image"]).draws.tolist())
    assert draws[0] == draws[1] and len(set(draws[0])) == 8


def test_one_of_several_captions_is_drawn(mmdata, tmp_path):
    folder = lay_out(tmp_path / "set", about_picture(caption=["a", "b"], sentids=["1", "2"], filename="1.jpg"))
    drafted = with_small_media(mmdata.json("init", folder, "--tokenizer", "bytes")["recipe"])
    assert drafted["sources"][0]["one_of"] == "caption" and trained_on(drafted) == ["@«a$»|@«b$»"]


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"a.parquet": [{"images": [PICTURE], "talk": [{"asked": "q"}], **RATINGS}] * 2}, "several fields"),
        ({"a.parquet": [{"images": [PICTURE], "talk": [{"asked": "q"}], "ratings": [5]}] * 2}, "not plainly token ids"),
        ({"a.jsonl": [{"talk": [{"asked": "q"}], "grades": [5, 4]}] * 2}, "not plainly token ids"),
        (about_picture(question="What is the name of it?"), "no field with a usual name for its answer"),
        (about_picture(title="The name of it", remarks="What was said of it"), "several fields"),
        (about_picture(caption="c", question="q", answer="a"), "--prompt question --completion answer"),
        (about_picture(label=3), "plainly its text"),
        (one({"image": "gone.png", "text": "a"}), "gone.png"),
        (one({"image_url": "http://127.0.0.1:9/a.png", "caption": "a"}), "image_url"),
        (one({"image_url": "http://127.0.0.1:9/a.png", "label": "a", "points": [{"x": 1, "y": 2}]}), "image_url"),
        ({"a.png": flat(1), "a.txt": "A grey square."}, "caption of"),
    ],
)
def test_init_declines_what_it_cannot_tell(mmdata, tmp_path, files, reason):
    assert mmdata("init", lay_out(tmp_path / "set", files), "--tokenizer", "bytes", status=1) == ""
    assert reason in mmdata.err


def test_captions_lose_their_media_only_if_asked(mmdata, tmp_path):
    folder = lay_out(tmp_path / "set", one({"image": "gone.png", "text": "a"}))
    assert trained_on(mmdata.json("init", folder, "--tokenizer", "bytes", "--no-media")["recipe"]) == ["«a$»"]


def test_a_recipe_with_pictures_refuses_loose_captions(tmp_path):
    source = {"path": str(lay_out(tmp_path, {"a.png": flat(1), "a.txt": "Grey."})), "sample_by": "file"}
    with pytest.raises(mm.DataError, match=r"caption of .*a\.png.*`image: none`"):
        trained_on(SECTIONS | {"sources": [source]})
    assert trained_on(SECTIONS | {"sources": [source | {"image": "none"}]}) == ["«Grey.$»"]


def test_parts_that_are_made_to_be_mixed_are_all_taken(mmdata, tmp_path):
    vision = {f"{n}/train-0.parquet": [{"images": [PICTURE], "texts": [{"user": n, "assistant": "a"}]}] for n in "xy"}
    vision["README.md"] = card(**{name: {"train": f"{name}/train-*"} for name in "xyz"})
    drafted = mmdata.json("init", lay_out(tmp_path / "vision", vision), "--tokenizer", "bytes")
    assert trained_on(with_small_media(drafted["recipe"])) == ["u:@x$a:«a$»", "u:@y$a:«a$»"] and drafted["remarks"]

    chat = {"video": "a.mp4", "conversations": sharegpt(("human", "<image>q"), ("gpt", "a"))}
    videos = {f"{name}/{part}.json": [chat] for name in "xy" for part in ("cap", "oe")}
    videos |= {f"{name}/a.mp4": movie(4) for name in "xy"}
    videos["README.md"] = card(**{n: {"caption": f"{n}/*cap*.json", "open_ended": f"{n}/*oe*.json"} for n in "xy"})
    drafted = mmdata.json("init", lay_out(tmp_path / "videos", videos), "--tokenizer", "bytes")
    assert trained_on(with_small_media(drafted["recipe"])) == ["u:@@q$a:«a$»"] * 4

    topics = {f"data/{n}-00000-of-00001.parquet": [{"messages": [user(n), assistant("a")]}] for n in ("chat", "math")}
    drafted = mmdata.json("init", lay_out(tmp_path / "topics", topics), "--tokenizer", "bytes")
    assert trained_on(drafted["recipe"]) == ["u:chat$a:«a$»", "u:math$a:«a$»"]

    lay_out(tmp_path / "topics", {"data/test_math-00000-of-00001.parquet": [{"messages": [user("t"), assistant("a")]}]})
    mmdata("init", "topics", "--tokenizer", "bytes", status=1)
    texts = {f"{name}/train-0.parquet": [{"text": name}] for name in "xy"} | {"README.md": vision["README.md"]}
    mmdata("init", lay_out(tmp_path / "texts", texts), "--tokenizer", "bytes", status=1)
    assert "several configs" in mmdata.err


@pytest.mark.parametrize("blend", [[], ["--blend"]])
@pytest.mark.parametrize("pattern", ["{}.jsonl", "wiki_{}.jsonl", "{}/a.jsonl"])
def test_files_that_a_shell_lists_keep_their_splits(mmdata, tmp_path, pattern, blend):
    folder = lay_out(tmp_path / "d", {pattern.format(name): [{"text": name}] for name in ("train", "val", "test")})
    lay_out(folder, {"README.md": "About these files.", "logo.png": flat(1), "figures/a.png": flat(1)})
    drafted = mmdata.json("init", *sorted(folder.iterdir()), "--tokenizer", "bytes", *blend)
    recipe = mm.Recipe.from_dict(drafted["recipe"], folder=tmp_path)
    assert [texts_of(recipe, split) for split in ("train", "valid", "test")] == [["train"], ["val"], ["test"]]
    assert len(drafted["remarks"]) == 2 and all("held out" in remark for remark in drafted["remarks"])


@pytest.mark.parametrize("form", ["parquet", "arrow"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_split_that_is_stored_as_class_labels_is_held_out(tmp_path, form, nested):
    datasets = pytest.importorskip("datasets")
    for names in (["train", "validation", "test"], ["test", "validation", "train"]):  # only the metadata differs
        label = datasets.ClassLabel(names=names)
        column, feature, values = "split", label, [0, 1, 2]
        if nested:
            column, feature, values = "meta", {"split": label}, [{"split": value} for value in values]
        features = datasets.Features({"text": datasets.Value("string"), column: feature})
        table = datasets.Dataset.from_dict({"text": ["0", "1", "2"], column: values}, features).data.table
        buffer = io.BytesIO()
        with (
            pq.ParquetWriter(buffer, table.schema)
            if form == "parquet"
            else pa.ipc.new_stream(buffer, table.schema) as out
        ):
            out.write_table(table)
        (path := tmp_path / f"a.{form}").write_bytes(buffer.getvalue())
        recipe = mm.Recipe.from_dict(
            {"seq_length": 8, "tokenizer": "bytes", "sources": [{"path": str(path)}]}, folder=tmp_path
        )
        found = [texts_of(recipe, split) for split in ("train", "valid", "test")]
        assert found == [[str(names.index(name))] for name in ("train", "validation", "test")]


@pytest.mark.processor
def test_init_uses_the_models_processor(mmdata, tmp_path):
    pytest.importorskip("torchvision")
    from families import saved_family

    model = saved_family("qwen2_5_vl", tmp_path)[0]
    folder = lay_out(tmp_path / "set", one({"images": [{"bytes": flat(9, (56, 56))}], "question": "q", "answer": "a"}))
    for flag in ("--tokenizer", "--processor"):
        drafted = mmdata.json("init", folder, flag, model.name)["recipe"]
        assert drafted["processor"] == str(model) and not {"image", "chat_template"} & drafted.keys()
    assert "image_grid_thw" in mm.Stream(mm.Recipe.from_dict(drafted, folder=tmp_path))[0].media

    speech = lay_out(tmp_path / "speech", one({"audio": {"bytes": SOUND}, "text": "hi"}))
    mmdata("init", speech, "--tokenizer", model, status=1)
    assert "audio" in mmdata.err
