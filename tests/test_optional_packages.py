"""Optional packages are imported only when the data needs them."""

import sys
import sysconfig
from pathlib import Path

import pytest
from media_support import captioned, write_tar
from support import run, write_parquet

import megatron_mmdata as mm

OPTIONAL = ("av", "accelerate", "transformers", "torchvision", "num2words", "s3fs", "gcsfs", "adlfs", "datasets")
PROGRAM = """
import importlib.util, sys
import tokenizers
import megatron_mmdata as mm
from megatron_mmdata.cli.main import main

words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<|endoftext|>": 0, "a": 1, "b": 2}, "<|endoftext|>"))
words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
words.add_special_tokens(["<|endoftext|>"])
words.save("tokenizer.json")
text = {"seq_length": 8, "tokenizer": "./tokenizer.json", "sources": "a.parquet"}
pictures = {"seq_length": 16, "tokenizer": "bytes", "sources": "a.tar", "image": {"size": 8, "tokens": 3}}
with mm.Loader(mm.Recipe.from_dict(text)) as loader:
    print("text", next(loader).input_ids[0, :4].tolist())
with mm.Loader(mm.Recipe.from_dict(pictures)) as loader:
    print("pictures", list(next(loader).media["pixel_values"].shape))
print("collated", mm.Collator("bytes")(["a"])["input_ids"].tolist())
main(["init", "a.parquet", "--tokenizer", "bytes"])

print("installed", [name for name in sys.argv[1:] if importlib.util.find_spec(name)])
print("imported", [name for name in sys.argv[1:] if name in sys.modules])
if not importlib.util.find_spec("av"):
    for keys in ({"audio": {"mels": 8}}, {"video": {"frames": 2}, "sources": "b.tar"}):
        try:
            mm.Stream(mm.Recipe.from_dict(pictures | keys))[0]
        except mm.MMDataError as error:
            print("refused:", error)
"""


def install_without(names, folder):
    """Links every installed package but these into a folder."""
    folder.mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.name.partition("-")[0].partition(".")[0] not in names:
            (folder / entry.name).symlink_to(entry)
    if not (folder / "megatron_mmdata").exists():  # an editable install
        (folder / "megatron_mmdata").symlink_to(Path(mm.__file__).parent)
    return folder


@pytest.mark.launch
@pytest.mark.parametrize("are_installed", [False, True])
def test_text_and_pictures_need_no_optional_package(tmp_path, are_installed):
    write_parquet(tmp_path / "a.parquet", ["a b b"])
    write_tar(tmp_path / "a.tar", captioned([7]))
    write_tar(tmp_path / "b.tar", [("a.mp4", b"never read"), ("a.txt", "hi")])
    site = install_without(() if are_installed else OPTIONAL, tmp_path / "site")
    output = run([sys.executable, "-S", "-c", PROGRAM, *OPTIONAL], env={"PYTHONPATH": str(site)}, cwd=tmp_path)

    assert "text [1, 2, 2, 0]" in output and "pictures [1, 3, 8, 8]" in output and "collated [[97" in output
    assert "imported []" in output
    assert ("installed []" not in output) == are_installed
    if not are_installed:
        refusals = [line for line in output.splitlines() if line.startswith("refused:")]
        assert len(refusals) == 2 and all("megatron-mmdata[av]" in line for line in refusals)
