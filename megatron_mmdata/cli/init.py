"""mmdata init"""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from ..reports import Report
from .base import Line, add_count, add_json, counted, print_report, printable, stdout_to_stderr

SUMMARY = "look at data and print a recipe for it"
EXAMPLES = """
    mmdata init 'web/*.parquet' > recipe.yaml
    mmdata init proteins.fasta --seq-length 2048
    mmdata init llava.json --media-root images --tokenizer Qwen/Qwen2.5-7B-Instruct
    mmdata init corpus_text_document --vocab-size 50257
"""
MOST_FIELDS = 24
PLAIN = re.compile(r"(?!(null|true|false|yes|no|on|off|y|n)\Z)[a-z_/][\w./-]*", re.ASCII | re.IGNORECASE)
"""What any reader of YAML takes for a string without quotes."""


def add_arguments(parser: ArgumentParser) -> None:
    add_json(parser)
    parser.add_argument("paths", nargs="+", metavar="PATH", help="files, folders, globs or URLs, as one source")
    parser.add_argument("--blend", action="store_true", help="make each PATH a source, weighted by its size")
    tokens = parser.add_mutually_exclusive_group()
    tokens.add_argument("--tokenizer", metavar="NAME", help="a Hub name, a path, codon, codon-rna, protein or bytes")
    add_count(tokens, "--vocab-size", "for data that is ids already")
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
    with stdout_to_stderr():
        draft = report(options)
    print_report(draft, lines(draft), as_json=options.json)
    return 0


def report(options: Namespace) -> Report:
    from ..reports.guess import Guess

    return Guess(**{each.name: getattr(options, each.name) for each in fields(Guess) if each.name in options}).report()


def lines(report: Report) -> Iterator[Line]:
    yield f"# Found {counted(report['shards'], 'shard')}, with the fields: {_listed(report['fields'])}"
    if report["splits"]:
        yield f"# Its own splits: {', '.join(f'{name} ({count})' for name, count in report['splits'].items())}"
    if report["unused_fields"]:
        yield f"# These fields are left out: {_listed(report['unused_fields'])}"
    for each in report["passed_over"][:MOST_FIELDS]:
        yield f"# Passed over {_yaml(each['file'])}: {printable(each['cause'])}"
    if report["passed_over"][MOST_FIELDS:]:
        yield "# ... and more files, which `mmdata info` lists"
    yield from (f"# Note: {printable(remark)}" for remark in report["remarks"])
    for key, value in report["recipe"].items():
        reason = _reason(report, key)
        if key != "sources":
            yield f"{key}: {_yaml(value)}{reason}"
            continue
        yield f"{key}:{reason}"
        for source in value:
            for number, (name, setting) in enumerate(source.items()):
                start = f"  {'  ' if number else '- '}{name}:"
                if isinstance(setting, list):
                    yield from (start, *(f"      - {_yaml(each)}" for each in setting))
                else:
                    yield f"{start} {_yaml(setting)}{_reason(report, name) if source is value[0] else ''}"


def _reason(report: Report, key: str) -> str:
    return f"  # {report['reasons'][key]}" if key in report["reasons"] else ""


def _listed(names: list[str]) -> str:
    return ", ".join([*map(_yaml, names[:MOST_FIELDS]), *(["..."] if names[MOST_FIELDS:] else [])])


def _yaml(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key}: {_yaml(item)}' for key, item in value.items())}}}"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):  # YAML 1.1 takes 1e-06 for a string
        return f"{value:f}".rstrip("0").rstrip(".")
    if not isinstance(value, str) or PLAIN.fullmatch(value):
        return str(value)
    return '"' + printable(re.sub(r'["\\]', r"\\\g<0>", value)) + '"'  # its escapes are YAML's too
