"""Implements `mmdata init`, which prints a recipe for some files, with a comment on each guess."""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from .base import Line, add_count, add_json, counted, print_report, printable, stdout_to_stderr

if TYPE_CHECKING:
    from .draft import Draft

SUMMARY = "look at data and print a recipe for it"
EXAMPLES = """
    mmdata init 'web/*.parquet' > recipe.yaml
    mmdata init proteins.fasta --seq-length 2048
    mmdata init llava.json --tokenizer Qwen/Qwen2.5-VL-7B-Instruct
    mmdata init corpus_text_document --vocab-size 50257
"""
MAX_LISTED = 24
PLAIN_YAML = re.compile(r"(?!(null|true|false|yes|no|on|off|y|n)\Z)[a-z_/][\w./-]*", re.ASCII | re.IGNORECASE)
"""This matches what any reader of YAML takes for a string without quotes."""


def add_arguments(parser: ArgumentParser) -> None:
    add_json(parser)
    parser.add_argument("paths", nargs="+", metavar="PATH", help="files, folders, globs or URLs, as one source")
    parser.add_argument("--blend", action="store_true", help="make each PATH a source, weighted by its size")
    tokens = parser.add_mutually_exclusive_group()
    tokens.add_argument("--tokenizer", metavar="NAME", help="a Hub name, a path, codon, codon-rna, protein or bytes")
    add_count(tokens, "--vocab-size", "for data that is ids already")
    media = parser.add_mutually_exclusive_group()
    media.add_argument("--processor", metavar="NAME", help="default: that of the model which --tokenizer names")
    media.add_argument("--no-media", action="store_true", help="train on the text without its media")
    parser.add_argument("--objective", choices=("causal", "mlm"), help="default: mlm for codons and proteins")
    add_count(parser, "--seq-length", "default: 4096, or 1024 for mlm")
    parser.add_argument("--config", action="append", metavar="NAME", help="one of those in a Hub dataset's card")
    parser.add_argument("--sample-by", choices=("line", "paragraph", "file"), help="what a document is in plain text")
    parser.add_argument("--delimiter", metavar="CHARACTER", help="what parts the columns of a CSV file")
    parser.add_argument("--records", metavar="FIELD", help="the list of records in a JSON file that is one object")
    content = parser.add_mutually_exclusive_group()
    content.add_argument("--text", metavar="FIELD", help="the field with the text or the ids")
    content.add_argument("--messages", metavar="FIELD", help="the field with the conversation")
    parser.add_argument("--prompt", metavar="FIELD", help="the field with the prompt, a string or turns")
    parser.add_argument("--completion", metavar="FIELD", help="the field with the answer to the prompt")
    parser.add_argument("--chosen", metavar="FIELD", help="the field with the better answer of a pair")
    parser.add_argument("--rejected", metavar="FIELD", help="the field with the worse one")
    parser.add_argument("--media-root", metavar="DIR", help="the folder that the names of media files start from")


def run(options: Namespace) -> int:
    from .draft import draft_recipe  # it imports NumPy and Arrow, for which `--help` must not wait

    with stdout_to_stderr():
        draft = draft_recipe(options)
    print_report(draft, lines(draft), as_json=options.json)
    return 0


def lines(draft: "Draft") -> Iterator[Line]:
    """Yields the recipe as YAML, after comments on what was found and what is left out."""
    yield f"# Found {counted(draft['shards'], 'shard')}, with the fields: {_listed(draft['fields'])}"
    if draft["splits"]:
        splits = ", ".join(f"{name} ({count})" for name, count in draft["splits"].items())
        yield f"# Its own splits: {splits}"
    if draft["unused_fields"]:
        yield f"# These fields are left out: {_listed(draft['unused_fields'])}"
    for passed_over in draft["passed_over"][:MAX_LISTED]:
        yield f"# Passed over {_yaml(passed_over['file'])}: {printable(passed_over['cause'])}"
    if len(draft["passed_over"]) > MAX_LISTED:
        yield "# ... and more files, which `mmdata info` lists"
    for remark in draft["remarks"]:
        yield f"# Note: {printable(remark)}"

    reasons = draft["reasons"]
    for key, value in draft["recipe"].items():
        if key != "sources":
            yield f"{key}: {_yaml(value)}{_comment(reasons, key)}"
            continue
        yield f"sources:{_comment(reasons, key)}"
        for number, source in enumerate(value):
            yield from _source_lines(source, reasons if number == 0 else {})


def _source_lines(source: Mapping[str, object], reasons: Mapping[str, str]) -> Iterator[str]:
    for number, (key, value) in enumerate(source.items()):
        indent = "  - " if number == 0 else "    "
        if isinstance(value, list):
            yield f"{indent}{key}:"
            for item in value:
                yield f"      - {_yaml(item)}"
        else:
            yield f"{indent}{key}: {_yaml(value)}{_comment(reasons, key)}"


def _comment(reasons: Mapping[str, str], key: str) -> str:
    return f"  # {reasons[key]}" if key in reasons else ""


def _listed(names: Sequence[str]) -> str:
    listed = ", ".join(_yaml(name) for name in names[:MAX_LISTED])
    return f"{listed}, ..." if len(names) > MAX_LISTED else listed


def _yaml(value: object) -> str:
    """Returns a value as YAML on one line, which versions 1.1 and 1.2 read alike."""
    if isinstance(value, dict):
        items = ", ".join(f"{key}: {_yaml(item)}" for key, item in value.items())
        return f"{{{items}}}"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):  # YAML 1.1 takes 1e-06 for a string
        return f"{value:f}".rstrip("0").rstrip(".")
    if not isinstance(value, str) or PLAIN_YAML.fullmatch(value):
        return str(value)
    escaped = value.replace("\\", "\\\\").replace('"', '\\"')
    return f'"{printable(escaped)}"'  # the escapes that `printable` writes are YAML's too
