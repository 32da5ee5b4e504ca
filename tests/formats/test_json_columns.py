"""Text is taken out of JSON Lines natively, and gives the index that parsing each line in Python gives."""

import collections
import gzip
import json
import random

import pytest
from support import recipe_for

import megatron_mmdata as mm
from megatron_mmdata.formats import json as json_records
from megatron_mmdata.formats import records
from megatron_mmdata.formats.json import Lines
from megatron_mmdata.formats.text import open_text

CHARACTERS = [*'ab "\\/\n\r\t\b\f\0\x7f{}[]:,\x80é\u07ff\u0800中\u2028\ud7ff\ue000\uffff😀\U0010ffff', "<eod>", "\\u"]
SIGNS = [*'"\\{}[]:, \t\x0c\xa0\ufeff0-+.eEux', "\\u", "\\ud83d", "\\ude00", "\\u00E9", "\udcff", "null", '"text":']
ODD_LINES = [
    *("", "  ", "null", "{}", '"bare"', "[1, 2]", '{"Text": "a"}', '{"text": [1, 2]}', '{"text": 1}', '{"text": "a"},'),
    *('{"text": "a", "text": "b"}', '{"text": "a", "te\\u0078t": "b"}', '{"text": "a"} {"text": "b"}', '{"text":'),
    *('{"text": "a", "image": null}', '{"text": "", "jpg": "x"}', '{"text": "a", "audio": "x"}', '{"text": "\\ud800"}'),
    *(
        f'{{"text": "a", "b": {value}}}'
        for value in ("1" * 5000, "[" * 101 + "]" * 101, "-Infinity", "01", "1.", "[1,]")
    ),
    json.dumps({"text": "a", **dict.fromkeys(map(str, range(300)))}),
]


def string(rng):
    return "".join(rng.choices(CHARACTERS, k=rng.choice([0, 1, 3, 12])))


def value(rng, depth=0):
    if depth < 3 and rng.random() < 0.3:
        items = [value(rng, depth + 1) for _ in range(rng.randrange(3))]
        return rng.choice([items, {string(rng): item for item in items}])
    return rng.choice([None, True, False, 0, -12, 0.5, -1e-9, 1e30, float("nan"), "\ud800", string(rng)])


def usual_line(rng):
    fields = [("text", rng.choice([None, *[string(rng)] * 9])), *((name, value(rng)) for name in rng.sample("abc", 2))]
    separators = rng.choice([(",", ":"), (", ", ": "), (" ,\t", "\t: ")])
    line = json.dumps(dict(rng.sample(fields, 3)), ensure_ascii=rng.random() < 0.5, separators=separators)
    return line.replace("\ud800", "\\ud800")


def odd_line(rng):
    if rng.random() < 0.2:
        return rng.choice(ODD_LINES)
    line = usual_line(rng)
    place = rng.randrange(len(line))
    return line[:place] + rng.choice(["", *SIGNS]) + line[place + rng.randrange(3) :]


def test_a_line_that_is_accepted_is_read_as_python_reads_it():
    rng, accepted = random.Random(0), collections.Counter()
    for make in [usual_line, odd_line, odd_line, odd_line] * 8000:
        lines = Lines(['{"text": "first"}\n', (line := make(rng)) + "\n"])
        if found := lines.strings("text"):
            row = lines[1]
            assert found[0].to_pylist() == ["first", row["text"] or ""], ascii(line)
            assert set(found[1]) == (row.keys() if row["text"] else {"text"}), ascii(line)
        accepted[make] += bool(found)
    assert accepted[usual_line] == 8000 and 2000 < accepted[odd_line] < 12_000


@pytest.mark.parametrize("seed", range(len(ODD_LINES)))
def test_the_index_is_the_same_bytes(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(records, "BATCH_BYTES", 700)
    monkeypatch.setattr(records, "BATCH_ROWS", 8)
    rng = random.Random(seed)
    lines = ['{"text": "a"}'] * 8 + [odd_line(rng) if rng.random() < 0.08 else usual_line(rng) for _ in range(120)]
    lines += ['{"text": ""}'] * rng.choice([0, 20]) + [ODD_LINES[seed], '{"text": "z"}'] + [""] * rng.randrange(2)
    data = rng.choice(["\n", "\r\n"]).join(lines).encode(rng.choice(["utf-8", "utf-8-sig"]), "surrogateescape")
    (path := tmp_path / "a.jsonl").write_bytes(gzip.compress(data) if seed % 5 == 0 else data)
    keys = rng.choice([{}, {"objective": "mlm"}, {"image": {"size": 32, "tokens": 4}}])

    def index(name):
        mm.Stream(recipe_for(path, "bytes", index_dir=str(tmp_path / name), max_bad=1, **keys))
        return {file.name: file.read_bytes() for file in (tmp_path / name).glob("*.index")}

    strings, found = Lines.strings, []
    monkeypatch.setattr(Lines, "strings", lambda *arguments: found.append(strings(*arguments)) or found[-1])
    native = index("native")
    assert sum(map(bool, found)) > 3 and None in found

    def line_by_line(text, done, part=None):
        if part:
            part.lines = len(data.splitlines())
        return records.in_batches(json_records._line_rows(text), done)

    with open_text(str(path)) as (text, done), open_text(str(path)) as (again, _):
        assert [each.keys for each in json_records._line_batches(text, done)] == [
            each.keys for each in line_by_line(again, done)
        ]
    monkeypatch.setattr(json_records, "_line_batches", line_by_line)
    assert native == index("python") != {}
