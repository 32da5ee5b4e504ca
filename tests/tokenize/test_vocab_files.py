from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from support import documents_of, recipe_for, write_parquet
from tokenizer_support import GPT2, needs_version_0

import megatron_mmdata as mm
from megatron_mmdata.tokenize.vocab_files import from_vocab_files

MODELS = {
    "GPT2BPETokenizer": GPT2,
    "BertWordPieceLowerCase": "google-bert/bert-base-uncased",
    "BertWordPieceCase": "google-bert/bert-base-cased",
}


def files_of(kind):
    if kind == "GPT2BPETokenizer":
        return hf_hub_download(GPT2, "vocab.json"), hf_hub_download(GPT2, "merges.txt")
    return hf_hub_download(MODELS[kind], "vocab.txt"), None


@pytest.mark.parametrize("kind", MODELS)
def test_the_ids_are_those_of_the_models_own_tokenizer_json(tmp_path, kind):
    data = write_parquet(tmp_path / "a.parquet", ["Hello, Wörld!", " two\n\nlines [MASK]", "数字 123 <|endoftext|>"])
    objective = "causal" if kind == "GPT2BPETokenizer" else "mlm"
    ours, theirs = (
        recipe_for(data, name, objective=objective) for name in (from_vocab_files(kind, *files_of(kind)), MODELS[kind])
    )
    assert documents_of(ours) == documents_of(theirs)


@needs_version_0
@pytest.mark.parametrize("kind", MODELS)
def test_the_file_is_what_the_library_saves(kind):
    vocab, merges = files_of(kind)
    if merges:
        theirs = tokenizers.implementations.ByteLevelBPETokenizer(vocab, merges)
    else:
        theirs = tokenizers.implementations.BertWordPieceTokenizer(vocab, lowercase="Lower" in kind)
    same = Path(from_vocab_files(kind, vocab, merges)).read_bytes() == theirs.to_str().encode()
    assert same  # not inline, or pytest would compare megabytes letter by letter


@needs_version_0
def test_odd_lines_are_read_as_the_library_reads_them(tmp_path):
    (file := tmp_path / "vocab.txt").write_bytes('[SEP]\r\nx \n[UNK]\n\n[CLS]\nx\ny\x1c\n\u2028z\u3000\n\x7f"'.encode())
    theirs = tokenizers.implementations.BertWordPieceTokenizer(str(file), lowercase=False).to_str()
    assert Path(from_vocab_files("BertWordPieceCase", str(file), None)).read_bytes() == theirs.encode()


def test_mistakes_name_the_flag(tmp_path):
    for name, text in {"v.json": '{"a": 0, "b": 1}', "m.txt": "#version: 0.2\na b\n", "v.txt": "[UNK]\na\n"}.items():
        (tmp_path / name).write_text(text)
    for kind, vocab, merges, message in [
        ("GPT2BPETokenizer", "gone", "m.txt", r"`--vocab-file` .*gone cannot be read"),
        ("GPT2BPETokenizer", "v.txt", "m.txt", r"`--vocab-file` .*v.txt is no JSON"),
        ("GPT2BPETokenizer", "v.json", "m.txt", r"`--merge-file` .*m.txt has the line 'a b'"),
        ("GPT2BPETokenizer", "v.json", None, "with `--merge-file`"),
        ("BertWordPieceCase", "v.txt", None, r"v.txt has no line \[CLS\]"),
    ]:
        with pytest.raises(mm.RecipeError, match=message):
            from_vocab_files(kind, str(tmp_path / vocab), merges and str(tmp_path / merges))
