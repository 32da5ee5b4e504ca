"""FASTA, the format of DNA, RNA and protein sequences."""

import re
from collections.abc import Iterator
from typing import TextIO

from .. import _native
from .base import Content, Format
from .records import BATCH_BYTES, MAX_MEDIA_BYTES, ChooseColumns, KeyedRow, Part, Records, ShardFile, in_batches
from .text import bytes_of_records, is_plain_utf8, open_text

INVISIBLE_CHARACTERS = str.maketrans({"\ufeff": None, "\u200b": None, "\xa0": " "})
RECORD_START = re.compile(rb"\n(?=>)")


class Fasta(Format):
    """A Fasta record has `id`, `description` and `sequence`, which is in upper case unless the shard has `case`."""

    name = "FASTA"
    suffixes = (".fasta", ".fa", ".fna", ".faa", ".ffn", ".fas")
    signature = rb"\s*[>;]"
    strict_signature = rb"\s*>[^\n]*\n([acgtun]+|[A-Z*-]+|[A-Za-z]{30,})\s*(\n|$)"
    may_be_empty = True

    def read(self, shard: ShardFile, choose: ChooseColumns, part: Part | None = None) -> Iterator[Records]:
        keep_case = bool(shard.option("case"))
        with open_text(shard.path, part=part, record_start=RECORD_START) as (text, done):
            yield from in_batches(_rows(text, keep_case), done)

    def has_parts(self, shard: ShardFile) -> bool:
        return True

    def is_divisible(self, shard: ShardFile) -> bool:
        return is_plain_utf8(shard.path)

    def content(self, shard: ShardFile, choose: ChooseColumns, part: Part | None = None) -> Iterator[Content]:
        return bytes_of_records(shard.path, part, RECORD_START)


def _rows(text: TextIO, keep_case: bool) -> Iterator[KeyedRow]:
    scanner = _native.FastaScanner(MAX_MEDIA_BYTES, keep_case)  # a chromosome can be that long
    while piece := text.read(BATCH_BYTES):
        if not piece.isascii():
            piece = piece.translate(INVISIBLE_CHARACTERS) or " "  # an empty piece would end the file
        for header, sequence in scanner.scan(piece.encode(errors="surrogateescape")):
            yield _row(header, sequence)
    for header, sequence in scanner.scan(b""):
        yield _row(header, sequence)


def _row(header: str, sequence: bytes) -> KeyedRow:
    words = header.split(None, 1)
    name = words[0] if words else ""
    description = words[1].strip() if len(words) > 1 else ""
    record = {"id": name, "description": description, "sequence": sequence.decode(errors="surrogateescape")}
    return name, record, len(sequence)
