"""`mmdata show`."""

import base64
import io
import json
import re
import tarfile
from html.parser import HTMLParser

import numpy as np
import PIL.Image
import PIL.ImageOps
import pyarrow.parquet as pq
import pytest
from cli_support import HOSTILE, command
from media_support import IMAGE, TEMPLATE, captioned, flat, movie, noise, saved, tone, write_tar
from support import numbered, random_lengths, segments, take, write_parquet
from trainer_support import start_run

import megatron_mmdata as mm
from megatron_mmdata.cli.main import main

mmdata = pytest.fixture(command)
IDS = {"vocab_size": 2**20}


def documents_in(report):
    return [document for row in report["rows"] for document in row["documents"]]


def text_of(document, *kinds):
    return "".join(piece.get("text", "") for piece in document["pieces"] if not kinds or piece["kind"] in kinds)


class Parsed(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def pictures(self):
        sources = [found["src"].partition(",")[2] for tag, found in self.tags if tag == "img"]
        return [PIL.Image.open(io.BytesIO(base64.b64decode(source))) for source in sources]


def difference(one, other):
    return np.abs(np.asarray(one, float) - np.asarray(other, float)).mean()


def test_a_step_is_what_the_ranks_got(mmdata, tmp_path):
    documents = numbered(random_lengths(60, 100))
    path = mmdata.recipe(write_parquet(tmp_path / "a.parquet", ids=documents), tokenizer=IDS, align=4)
    shown = documents_in(mmdata.json("show", path, "--step", 3, "--global-batch-size", 4))
    ranks = [mm.Topology(dp_rank=rank, dp_size=2) for rank in range(2)]
    batches = [take(mm.Recipe.load(path), 3, micro_batch_size=2, topology=topology)[2] for topology in ranks]
    for field in ("input_ids", "labels"):
        assert [document[field] for document in shown] == [ids for batch in batches for ids in segments(batch, field)]
    for document in shown:
        whole = documents[int(document["key"].removeprefix("row "))]
        assert whole[document["start"] :][: document["tokens"]] == document["input_ids"]
        assert list(map(int, text_of(document, "trained", "next").split())) == [n for n in document["labels"] if n >= 0]
    assert any(text_of(document, "next") for document in shown)
    text = mmdata("show", path, "--step", 3, "--global-batch-size", 4)
    assert "Step 3: rows 8 to 11" in text and "iteration 1 is the first" in text and "as in the recipe" in text


@pytest.mark.parametrize(
    ("tokenizer", "objective", "form"),
    [
        ("openai-community/gpt2", "causal", "{}<|endoftext|>"),
        ("bytes", "causal", "{}<eod>"),
        ("bytes", "mlm", "<cls>{}<sep>"),
    ],
)
def test_real_text_reads_as_in_its_file(mmdata, tmp_path, real_data, tokenizer, objective, form):
    texts = [json.loads(line)["text"][:300] for line in (real_data / "c4.jsonl").read_text().splitlines()[:20]]
    texts += ["🙂漢字 café \ufffd" * 20]
    recipe = mmdata.recipe(
        write_parquet(tmp_path / "a.parquet", texts), tokenizer=tokenizer, objective=objective, seq_length=8192
    )
    shown = {document["key"]: text_of(document) for document in documents_in(mmdata.json("show", recipe))}
    assert shown == {f"row {number}": form.format(text) for number, text in enumerate(texts)}


def test_a_tokenizer_that_spells_by_context(mmdata, tmp_path):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    words = ["[UNK]", "[CLS]", "[SEP]", "[MASK]", "un", "##able", "to"]
    engine = Tokenizer(models.WordPiece({word: number for number, word in enumerate(words)}, unk_token="[UNK]"))
    engine.pre_tokenizer, engine.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
    engine.save(str(tmp_path / "tokenizer.json"))
    path = write_parquet(tmp_path / "a.parquet", ["unable to"])
    mlm = {"probability": 1, "mask": 1, "random": 0}
    text = mmdata("show", mmdata.recipe(path, tokenizer="tokenizer.json", objective="mlm", mlm=mlm))
    assert "[CLS] ⟦[MASK]→un⟧⟦[MASK]→able⟧ ⟦[MASK]→to⟧ [SEP]" in text


@pytest.mark.parametrize(("file", "tokenizer"), [("codons.parquet", "codon"), ("proteins.parquet", "protein")])
def test_real_sequences_under_mlm(mmdata, real_data, file, tokenizer):
    sequences = pq.read_table(real_data / file)["sequence"].to_pylist()
    recipe = mmdata.recipe(real_data / file, tokenizer=tokenizer, objective="mlm", seq_length=8192)
    batch, shown = mm.Stream(mm.Recipe.load(recipe))[0], documents_in(mmdata.json("show", recipe))
    for document in shown:
        assert text_of(document).replace(" ", "") == f"<cls>{sequences[int(document['key'][4:])]}<sep>"
    text = mmdata("show", recipe).partition("Row 0")[2]
    chosen, mask_id = batch.labels >= 0, {"codon": 4, "protein": 32}[tokenizer]
    assert text.count("⟦<mask>→") == (batch.input_ids == mask_id).sum() > 0
    assert text.count("→") == (batch.input_ids != batch.labels)[chosen].sum()


def test_only_the_assistants_real_turns_are_marked(mmdata, tmp_path, real_data):
    chats = [chat["conversations"] for chat in json.loads((real_data / "tool_chats.json").read_text())]
    chats = [turns for turns in chats if {turn["from"] for turn in turns} == {"human", "gpt"}][:4]
    (tmp_path / "a.json").write_text(json.dumps([{"conversations": turns} for turns in chats]))
    recipe = mmdata.recipe("a.json", chat_template=TEMPLATE, seq_length=2**16)
    shown = documents_in(mmdata.json("show", recipe))
    assert len(shown) == 4
    for document in shown:
        answers = [turn["value"] + "<eod>" for turn in chats[int(document["key"][5:])] if turn["from"] == "gpt"]
        assert [piece["text"] for piece in document["pieces"] if piece["kind"] == "trained"] == answers


def test_the_marks(mmdata, tmp_path, monkeypatch, capsys):
    recipe = mmdata.recipe(write_parquet(tmp_path / "a.parquet", ["ab⟧\ncd"]))
    assert mmdata("show", recipe).endswith("  │ a⟦b\\u27e7\n  │ cd<eod>⟧\n")
    assert mmdata("show", recipe, "--max-tokens", 2).endswith("  │ a⟦b⟧ … 7 more tokens\n")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert main(["show", str(recipe)]) == 0 and "\x1b[32mcd<eod>⟧\x1b[0m" in capsys.readouterr().out


def test_the_id_shown_excludes_and_bad_pictures_say_why(mmdata, tmp_path):
    members = [*captioned([10, 20]), ("cut.png", saved(noise(32, 32))[:200]), ("cut.txt", "x")]
    path = write_tar(tmp_path / "a.tar", members)
    ids = {
        each["key"]: each["id"]
        for each in documents_in(mmdata.json("show", mmdata.recipe(path, image=IMAGE, max_bad=0)))
    }
    recipe = mmdata.recipe(path, image=IMAGE, exclude=[ids["20"]])
    shown = {each["key"]: each for each in documents_in(mmdata.json("show", recipe))}
    found = {key: (each["excluded"], bool(each["bad"]), each["trained_tokens"]) for key, each in shown.items()}
    assert found == {"10": (False, False, 3), "20": (True, False, 0), "cut": (False, True, 0)}
    text = mmdata("show", recipe)
    assert "<image 8x8, 3 placeholders>⟦10<eod>⟧" in text and "excluded by" in text and "bad: its picture" in text


def test_a_checkpoint_gives_align_and_tells_of_changes(mmdata, tmp_path):
    path = write_parquet(tmp_path / "a.parquet", ids=numbered(random_lengths(60, 30)))

    def show(step, *flags, **keys):
        return mmdata.json(
            "show", mmdata.recipe(path, tokenizer=IDS, **keys), "--step", step, "--global-batch-size", 2, *flags
        )

    for consumed, align in ((2, 4), (10, 8)):
        start_run(mmdata.recipe(path, tokenizer=IDS), "run", consumed, mmdata_align=align)
    for step, align, folder in ((5, 4, "run"), (6, 8, "run/iter_0000100")):
        report = show(step, "--checkpoint", folder)
        assert (report["align"], report["align_from"], report["warning"]) == (align, "checkpoint", None)
        assert report["rows"] == show(step, "--align", align)["rows"] != show(step)["rows"]
    assert "align 1, assumed" in mmdata("show", "recipe.yaml")
    assert "`seed` was 1234, and is 5" in show(5, "--checkpoint", "run", seed=5)["warning"] and "`seed`" in mmdata.err
    later = [{"from_row": 10, "exclude": [documents_in(show(6, "--align", 8))[0]["id"]]}]
    assert show(5, "--checkpoint", "run", phases=later)["warning"] is None
    assert "`exclude`" in show(6, "--checkpoint", "run", phases=later)["warning"]
    mmdata("show", "recipe.yaml", "--checkpoint", "run", status=1)
    assert "begins after row 0" in mmdata.err


def test_the_page_keeps_markup_as_text(mmdata, tmp_path):
    name = '"><img src=x onerror=alert(1)>\u202e'
    path = write_tar(tmp_path / f"{name}.tar", [(f"{name}.png", flat(1)), (f"{name}.txt", HOSTILE)])
    assert "Wrote a.html" in mmdata("show", mmdata.recipe(path, image=IMAGE), "--html", "a.html")
    page = Parsed(tmp_path / "a.html")
    assert r"\x1b[2J<script>x</script>\u202e\x9b\x07\r" in page.text and f"{name[:-1]}\\u202e.tar" in page.text
    assert (tmp_path / "a.html").read_bytes().decode().replace("\n", "").isprintable()
    assert [tag for tag, _ in page.tags if tag in ("img", "script", "link")] == ["img"]
    links = [found[key] for _, found in page.tags for key in ("src", "href") if key in found]
    assert all(link.startswith(("#", "data:")) for link in links) and not any(
        "onerror" in found for _, found in page.tags
    )


def test_the_page_has_real_pictures_in_their_places(mmdata, tmp_path, real_data):
    recipe = mmdata.recipe(real_data / "cc12m.tar", image={"size": 64, "tokens": 16}, seq_length=512)
    shown, page = (
        documents_in(mmdata.json("show", recipe, "--count", 2, "--html", "a.html")),
        Parsed(tmp_path / "a.html"),
    )
    with tarfile.open(real_data / "cc12m.tar") as archive:
        for document, picture in zip(shown, page.pictures(), strict=True):
            original = PIL.Image.open(archive.extractfile(f"{document['key']}.jpg")).convert("RGB")
            assert difference(picture, PIL.ImageOps.fit(original, (64, 64))) < 16
    blocks = [re.findall(r"([\d.]+)%", found["style"]) for _, found in page.tags if "title" in found]
    places = [[document[key] / 5.12 for key in ("slot", "tokens")] for document in shown]
    assert len(shown) > 2 and np.allclose(np.array(blocks, float), places, atol=1e-3)


@pytest.mark.parametrize("native", [False, True])
def test_the_page_shows_patches_frames_and_sound(mmdata, tmp_path, native):
    pytest.importorskip("av")

    (tmp_path / "preprocessor_config.json").write_text('{"image_processor_type": "Qwen2VLImageProcessor"}')
    ramp = PIL.Image.fromarray(np.stack([*np.indices((56, 112)) * 2, np.full((56, 112), 99)], -1).astype(np.uint8))
    members = {"a.png": saved(ramp), "a.mp4": movie(8), "a.wav": tone(16_000, 0.5)[0], "a.txt": "a"}
    image = {"processor": "."} if native else {"size": [56, 112], "tokens": 2}
    recipe = mmdata.recipe(
        write_tar(tmp_path / "a.tar", members.items()), image=image, video={"frames": 4}, audio={"max_seconds": 1}
    )
    mmdata("show", recipe, "--html", "a.html")
    picture, *frames, sound = Parsed(tmp_path / "a.html").pictures()
    levels = [np.asarray(frame).mean() for frame in frames]
    assert (
        difference(picture, ramp) < 2 and sound.size == (50, 80) and len(set(levels)) == 4 and levels == sorted(levels)
    )


def test_the_rank_shown_is_the_one_that_a_loader_deals_the_row_to(mmdata, tmp_path):
    path = mmdata.recipe(write_parquet(tmp_path / "a.parquet", ids=numbered(random_lengths(99, 70))), tokenizer=IDS)
    flags = ["show", path, "--step", 2, "--global-batch-size", 12, "--dp", 3, "--micro-batch-size", 2]
    expected = {}
    for rank in range(3):
        options = {"micro_batch_size": 2, "global_batch_size": 12, "topology": mm.Topology(dp_rank=rank, dp_size=3)}
        for number, batch in enumerate(take(mm.Recipe.load(path), 4, **options)[2:]):
            expected |= dict.fromkeys(batch.rows, (2, rank, number))
    shown = {row["row"]: (row["step"], row["dp_rank"], row["micro_batch"]) for row in mmdata.json(*flags)["rows"]}
    assert shown == expected and [rank for _, rank, _ in shown.values()] != [0, 0, 1, 1, 2, 2] * 2
    assert "step 2, dp rank 2, micro-batch 1" in mmdata(*flags)
