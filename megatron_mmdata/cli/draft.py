"""Drafts a recipe for some files, for `mmdata init`, and tries it on their first records.

It writes no index. The fields come from the table of record shapes, in examples/shapes.py.
"""

import dataclasses
import itertools
import os
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypedDict

import numpy as np
import pyarrow.compute as pc

from ..encode.documents import Documents
from ..encode.encoder import Encoder
from ..errors import DataError, RecipeError
from ..examples.fields import Kind, Record, Schema, as_string, kind_of_type, kind_of_value, kinds_in_records, look_up
from ..examples.media import fields_named_like
from ..examples.shapes import Question, Shape, suggest_shape
from ..formats.prose import evident_cut
from ..formats.records import Bad, Records, ShardFile, suffix_of
from ..formats.table import is_prose, read_records
from ..formats.text import open_text
from ..index.catalog import Catalog
from ..index.checks import too_many_bad
from ..media.base import SUFFIXES
from ..recipe.recipe import Recipe
from ..recipe.sections import Source
from ..recipe.specs import IndexSpec
from ..sources.discover import find_shards
from ..storage.urls import is_url
from ..tokenize.base import Tokenizer
from ..tokenize.load import BUILT_IN, load_tokenizer

MAX_SHARDS = 8
"""So many shards are looked at, evenly spread."""
MAX_RECORDS = 128
MAX_IDS = 1 << 22
"""So many ids of a shard are read in the search for the largest."""
SHORT_FILE_CHARACTERS = 1 << 20
COUNTED_TOKENS = 150_000
"""A shard's tokens are estimated from so many."""

MLM_SEQUENCES = ("codon", "codon-rna", "protein")
"""Each of these is a kind of content, and the name of its tokenizer."""
STAND_INS = {
    "causal": "openai-community/gpt2",
    "mlm": "google-bert/bert-base-uncased",
    "chat": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
PLAIN_TEMPLATE = (
    "{% if tools %}tools: {{ tools | tojson }}{{ eos_token }}{% endif %}"
    "{% for m in messages %}{{ m.role }}: "
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
MEDIA_SECTIONS = {
    "image": ({"size": 224, "tokens": 196}, "pixels a side and placeholders a picture: use your vision encoder's"),
    "video": ({"frames": 8}, "each frame takes the size and the tokens of a picture"),
    "audio": ({"max_seconds": 30}, "a longer clip is left out"),
}
"""Each kind of media has the section that is written for it, and the comment on that."""
SOURCE_FLAGS = (
    *("config", "sample_by", "delimiter", "records"),
    *("text", "messages", "prompt", "completion", "chosen", "rejected"),
)
"""These flags are written as they are, as the source's keys of the same names."""

PROTEIN = re.compile(r"[A-Z*.\-\r\n]{8,}|([A-Z] ){7,}[A-Z]")
"""This matches capitals with no spaces, or with a space after each."""

Settings = dict[str, Any]
"""Settings are the keys of a recipe or of a source, as they are printed."""


@dataclass(frozen=True, kw_only=True)
class _Options:
    """_Options are the command's flags. What is None is guessed."""

    paths: list[str]
    blend: bool = False
    tokenizer: str | None = None
    vocab_size: int | None = None
    objective: str | None = None
    seq_length: int | None = None
    config: list[str] | None = None
    sample_by: str | None = None
    delimiter: str | None = None
    records: str | None = None
    text: str | None = None
    messages: str | None = None
    prompt: str | None = None
    completion: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    media_root: str | None = None


class _Sample(NamedTuple):
    """A _Sample is what the first records of one shard show."""

    shard: ShardFile
    fields: list[str]
    shape: Shape
    keys: dict[str, str]
    """These keys of a source name the shape's fields."""
    content: str
    """This is text, chat, ids, dna, codon, codon-rna or protein."""
    media: dict[str, list[tuple[str, ...]]]
    """Each kind of media has the different sets of fields in which a record holds it."""


class Draft(TypedDict):
    """A Draft is a recipe, and what was found while it was made. `mmdata init --json` prints it as it is."""

    recipe: Settings
    reasons: dict[str, str]
    """This has a comment for each key that is a guess."""
    shards: int
    splits: dict[str, int]
    fields: list[str]
    unused_fields: list[str]
    passed_over: list[dict[str, str]]
    """Each has a `file` and a `cause`."""
    remarks: list[str]


def draft_recipe(options: Namespace) -> Draft:
    """Returns a recipe for the paths on the command line, and raises an error if it does not work on them."""
    names = [field.name for field in dataclasses.fields(_Options) if field.name in options]
    given = _Options(**{name: getattr(options, name) for name in names})
    return _draft_blend(given) if given.blend else _Drafter(given).draft()


def _draft_blend(options: _Options) -> Draft:
    """Returns a recipe with a source for each path. All paths together settle the tokenizer, and each its fields."""
    together = _Drafter(options).draft()
    settings = together["recipe"]
    reasons = together["reasons"]
    del settings["sources"]
    options = replace(options, objective=settings["objective"])
    if isinstance(settings["tokenizer"], str):
        options = replace(options, tokenizer=settings["tokenizer"])
    else:
        options = replace(options, vocab_size=settings["tokenizer"]["vocab_size"])

    sources = []
    for path in options.paths:
        alone = _Drafter(replace(options, paths=[path])).draft()
        sources += alone["recipe"].pop("sources")
        settings = {**alone["recipe"], **settings}
        reasons = {**alone["reasons"], **reasons}
    names = [Recipe.from_dict({**settings, "sources": [source]}).sources[0].name for source in sources]
    for number, (source, name) in enumerate(zip(sources, names, strict=True), 1):
        if names.count(name) > 1:
            source["name"] = f"{name}-{number}"
    return {**together, "recipe": {**settings, "sources": sources}, "reasons": reasons}


class _Drafter:
    """A _Drafter drafts a recipe with one source, and gathers the comment on each guess."""

    def __init__(self, options: _Options) -> None:
        self._options = options
        self._reasons = {
            "shard_names": "so that documents keep their names when files are added",
            "weight": "about its millions of tokens; a blend with weights starts without counting them",
        }

    def draft(self) -> Draft:
        bare = Recipe.from_dict({"seq_length": 1, "tokenizer": "bytes", "sources": [self._given_source()]})
        contents = find_shards(bare.index_spec(), bare.sources[0])
        shards = contents.shards
        if not self._options.sample_by and is_prose(shards[0]):
            self._options = replace(self._options, sample_by=_guess_sample_by(shards))
            self._reasons["sample_by"] = "what a document is: line, paragraph or file"
            return self.draft()

        chosen = dict.fromkeys(shards[number * (len(shards) - 1) // (MAX_SHARDS - 1)] for number in range(MAX_SHARDS))
        samples = list(filter(None, (_sample_of(bare.sources[0], shard) for shard in chosen)))
        if not samples:
            raise DataError(f"{shards[0].path} has no record that can be read. Check that it is the data.")
        is_every_shard = len(chosen) == len(shards)
        settings = self._settings(samples, is_every_shard)
        try:
            trial = _try_recipe(settings, samples)
        except DataError as error:
            # A caption is text by itself too, and a field may only sound like media, or hold a URL.
            are_captions = all(sample.shape.is_plain for sample in samples) and any(each.media for each in samples)
            if not are_captions or self._options.media_root:
                raise
            samples = [sample._replace(media={}) for sample in samples]
            settings = self._settings(samples, is_every_shard)
            trial = _try_recipe(settings, samples)
            self._reasons["sources"] = f"its media is left out: {error}"

        if not self._options.seq_length and trial.longest_whole > settings["seq_length"]:
            settings["seq_length"] = 2 ** (trial.longest_whole - 1).bit_length()
            self._reasons["seq_length"] = "it holds the longest sample; with less, say what `overlong` should do"

        [source] = settings["sources"]
        trained_shards = [shard for shard in shards if shard.split in (None, "train")] or shards
        total_tokens = max(1, round(trial.tokens * len(trained_shards) / len(chosen)))
        source["weight"] = float(f"{total_tokens / 1e6:.3g}")
        fields = sorted({name for sample in samples for name in sample.fields})
        return {
            "recipe": settings,
            "reasons": {key: reason for key, reason in self._reasons.items() if key in settings or key in source},
            "shards": len(shards),
            "splits": Counter(shard.split for shard in shards if shard.split),
            "fields": fields,
            "unused_fields": _unused_fields(fields, samples),
            "passed_over": [{"file": path, "cause": cause} for path, cause in contents.passed_over.items()],
            "remarks": [],
        }

    def _given_source(self) -> Settings:
        """Returns the source with only the keys that the flags give."""
        options = self._options
        paths = [_absolute(path) for path in options.paths]
        source: Settings = {"path": paths if len(paths) > 1 else paths[0]}
        if len(paths) > 1 or not os.path.isfile(paths[0]):
            source["shard_names"] = "path"
        for key in SOURCE_FLAGS:
            if getattr(options, key):
                source[key] = getattr(options, key)
        if options.media_root:
            source["media_root"] = _absolute(options.media_root)
        return source

    def _settings(self, samples: Sequence[_Sample], is_every_shard: bool) -> Settings:
        """Returns the whole recipe, apart from the source's weight."""
        options = self._options
        content = _common_content({sample.content for sample in samples})
        is_for_mlm = (options.tokenizer or content).lower() in MLM_SEQUENCES
        objective = options.objective or ("mlm" if is_for_mlm else "causal")

        settings: Settings = {"seq_length": options.seq_length}
        if not options.seq_length:
            settings["seq_length"] = 1024 if objective == "mlm" else 4096
            self._reasons["seq_length"] = "your model's; `mmdata info` shows the documents' lengths"

        source = self._given_source()
        _name_fields(source, samples)
        if options.vocab_size or (content == "ids" and not options.tokenizer):
            settings["tokenizer"] = self._vocabulary_of_ids(samples, is_every_shard, objective)
            settings["objective"] = objective
        else:
            name = self._tokenizer_name(content, objective)
            tokenizer = _load_tokenizer(name)
            settings["tokenizer"] = name
            if content == "chat" and not tokenizer.chat_template() and _are_plain_questions(samples):
                source.pop("prompt_format")
                self._reasons["sources"] = "question and answer are joined as they are, since there is no chat template"
            elif content == "chat" and not tokenizer.chat_template():
                settings["chat_template"] = PLAIN_TEMPLATE
                self._reasons["chat_template"] = "a stand-in, since the tokenizer has none"
            settings["objective"] = objective
        self._remark_on_shape(samples[0])

        present = {kind for sample in samples for kind in sample.media}
        if "video" in present:  # its frames take their size from `image`
            present.add("image")
        for kind, (section, reason) in MEDIA_SECTIONS.items():
            if kind in present:
                settings[kind] = dict(section)
                self._reasons[kind] = reason
        settings["sources"] = [source]
        for modality in Catalog(Recipe.from_dict(settings).index_spec()).modalities:
            settings[modality.name]["token_id"] = modality.token_id  # the model must be told the same id
        return settings

    def _vocabulary_of_ids(self, samples: Sequence[_Sample], is_every_shard: bool, objective: str) -> Settings:
        size = self._options.vocab_size
        remarks = []
        if size is None:
            found = [_largest_id(sample.shard, name) for sample in samples for name in sample.shape.names]
            largest = max(each.value for each in found)
            if is_every_shard and all(each.is_exact for each in found):
                size = largest + 1
                remarks.append(f"the largest id is {largest}: use your model's size")
            else:
                size = 2 ** (largest + largest // 8).bit_length()  # the next power of two that leaves a margin
                remarks.append(f"the largest id in a sample is {largest}: use your model's size")
        vocabulary = {"vocab_size": size}
        if objective == "mlm":
            vocabulary = {"vocab_size": size + 1, "mask_id": size}
            remarks.append("one id is added for the mask: use your model's, and list its `special_ids`")
        if remarks:
            self._reasons["tokenizer"] = "; ".join(remarks)
        return vocabulary

    def _tokenizer_name(self, content: str, objective: str) -> str:
        given = self._options.tokenizer
        if given:
            return _absolute(given) if os.path.exists(given) and given.lower() not in BUILT_IN else given

        if content == "protein":
            name = content
            reason = "it looks like protein"
        elif content in MLM_SEQUENCES:
            name = content
            reason = "it looks like whole codons"
        elif content == "dna":
            name = "dna" if objective == "causal" else "bytes"
            reason = "it looks like DNA or RNA, but not whole codons: a token for each base"
        else:
            name = STAND_INS["chat" if content == "chat" else objective]
            reason = "a stand-in: use your model's"
        try:
            _load_tokenizer(name)
        except RecipeError:
            reason = f"a stand-in, since {name} could not be fetched: use your model's"
            name = "bytes"
        self._reasons["tokenizer"] = reason
        return name

    def _remark_on_shape(self, sample: _Sample) -> None:
        """Says what the user may want otherwise."""
        if sample.shape.is_paired:
            self._reasons["sources"] = (
                "preference pairs, for a loss that reads `pairs`; to train on the chosen alone, name it as `completion`"
            )
        elif "completion" in sample.keys and sample.content == "text":
            self._reasons["sources"] = (
                "prompt and completion are joined as they are; `prompt_format: chat` applies the chat template"
            )


def _are_plain_questions(samples: Sequence[_Sample]) -> bool:
    """Returns whether every shard has the same two strings, a question and its answer, and no media."""
    keys = samples[0].keys
    return bool(keys) and all(
        isinstance(each.shape, Question) and each.keys == keys and not each.media for each in samples
    )


def _absolute(path: str) -> str:
    """Returns a path in full, so that the recipe may be saved in any folder."""
    if not path or is_url(path):
        return path
    return os.path.abspath(os.path.expanduser(path))


def _load_tokenizer(name: str) -> Tokenizer:
    return load_tokenizer(IndexSpec(tokenizer=name, objective="causal", folder=os.getcwd(), seq_length=1))


def _guess_sample_by(shards: Sequence[ShardFile]) -> str:
    """Guesses what a document is in plain text: a book, each of many short files, or else any paragraphs."""
    with open_text(shards[0].path) as (text, _):
        head = text.read(SHORT_FILE_CHARACTERS + 1)
    if evident_cut(head) == "file":
        return "file"
    if len(shards) > 1 and len(head) <= SHORT_FILE_CHARACTERS:
        return "file"
    return "paragraph" if "\n\n" in head.strip() else "line"


def _name_fields(source: Settings, samples: Sequence[_Sample]) -> None:
    """Adds the keys that name the source's fields. Where shards differ, the recipe is left to guess for each."""
    keys = samples[0].keys
    if all(sample.keys == keys for sample in samples):
        if "prompt" in keys:  # it may be the conversation that was given as `messages`
            source.pop("messages", None)
        source.update(keys)
    for kind in SUFFIXES:
        if not all(kind in sample.media for sample in samples):
            continue
        field_sets = [names for sample in samples for names in sample.media[kind]]
        # A chat may have several, in the order of its marks. A caption is of one, whichever that is called.
        if "text" in source or all(len(names) == 1 for names in field_sets):
            source[kind] = ";".join(dict.fromkeys(names[0] for names in field_sets))


def _unused_fields(fields: Sequence[str], samples: Sequence[_Sample]) -> list[str]:
    used: set[str] = set()
    for sample in samples:
        used.update(sample.shape.names, sample.shape.optional_names, sample.keys.values())
        for field_sets in sample.media.values():
            used.update(*field_sets)
    used_columns = {name.partition(".")[0] for name in used}
    return [field for field in fields if field not in used and field not in used_columns]


class _Trial(NamedTuple):
    """A _Trial is what encoding the start of some shards has shown."""

    tokens: float
    """The shards hold about so many."""
    longest_whole: int
    """This is the length of the longest chat, pair or other record that must not be split across rows."""


def _try_recipe(settings: Settings, samples: Sequence[_Sample]) -> _Trial:
    recipe = Recipe.from_dict(settings)
    encoder = Catalog(recipe.index_spec()).encoder(recipe.sources[0])
    trials = [_try_shard(encoder, sample.shard) for sample in samples]
    return _Trial(sum(trial.tokens for trial in trials), max(trial.longest_whole for trial in trials))


def _try_shard(encoder: Encoder, shard: ShardFile) -> _Trial:
    tokens = 0
    longest_whole = 0
    for number, (documents, records) in enumerate(encoder.documents(shard)):
        if number == 0:
            _check_first_batch(documents, shard)
        tokens += int(documents.lengths.sum())
        if not (documents.all_trained or documents.is_splittable):
            longest_whole = max(longest_whole, int(documents.lengths.max(initial=0)))
        if tokens >= COUNTED_TOKENS:  # readers run ahead of a small batch, so `done` says little before that
            return _Trial(tokens / (records.done or 1), longest_whole)
    return _Trial(tokens, longest_whole)


def _check_first_batch(documents: Documents, shard: ShardFile) -> None:
    causes = list(documents.bad.values())
    count = len(documents.lengths)
    if len(causes) == count or too_many_bad(len(causes), count, 0.5):
        raise DataError(
            f"{len(causes)} of the first {count} samples of {shard.path} are bad, for one since {causes[0]}. "
            "Mend them, or try `--text`, `--tokenizer` or `--media-root`."
        )


# Looking at a shard's first records.


def _sample_of(source: Source, shard: ShardFile) -> _Sample | None:
    """Returns what a shard's first records show, or None if it has no record that can be read."""
    suffix = suffix_of(shard.path)
    for kind, suffixes in SUFFIXES.items():
        if suffix[1:] in suffixes:
            example = f'{{"{kind}": "a{suffix}", "text": "its caption"}}'
            raise DataError(
                f"{shard.path} is one {kind} file, with no text to train on. Put such files in a tar, each beside a "
                f".txt of its name, or list them in a .jsonl file, as {example}. Then give that file."
            )
    for batch in read_records(shard, lambda _: None):  # a tar's members can be read only within this loop
        records = list(itertools.islice(_readable(batch), MAX_RECORDS))
        if records:
            return _describe(source, shard, records)
    return None


def _readable(batch: Records) -> Iterator[Record]:
    return (row for row in batch.iter_rows() if isinstance(row, Mapping))


def _describe(source: Source, shard: ShardFile, records: Sequence[Record]) -> _Sample:
    kinds = kinds_in_records(records)
    media = {}
    for kind in SUFFIXES:
        field_sets = dict.fromkeys(_filled_media_fields(kind, record) for record in records)
        if any(field_sets):
            media[kind] = [names for names in field_sets if names]
    schema = Schema(
        source=source,
        path=shard.path,
        all_kinds=kinds,
        media_fields={name for field_sets in media.values() for names in field_sets for name in names},
        reads_text=True,
        first_records=lambda _: records,
    )
    shape = suggest_shape(schema)
    if source.prompt_format != "text" and shape.needs_template(schema):
        content = "chat"
    else:
        content = _content_of(schema.first_values(shape.names[0]))
    outermost = sorted(name for name in kinds if name.rpartition(".")[0] not in kinds)
    return _Sample(shard, outermost, shape, shape.source_keys(schema), content, media)


def _filled_media_fields(kind: str, record: Record) -> tuple[str, ...]:
    filled = []
    for name in fields_named_like(kind, record):
        value = record[name]
        if value.size if isinstance(value, np.ndarray) else value:
            filled.append(name)
    return tuple(filled)


def _values_of(records: Iterable[Record], names: Sequence[str]) -> Iterator[object]:
    """Yields the values of some fields, without those that cannot be read."""
    for record, name in itertools.product(records, names):
        try:
            yield look_up(record, name)
        except Bad:
            continue


def _content_of(values: Sequence[object]) -> str:
    """Returns what nine in ten of a field's values look like: ids, dna, codon, codon-rna, protein, or else text."""
    texts = [as_string(value) for value in values if isinstance(value, str | bytes) and value]
    id_lists = [value for value in values if kind_of_value(value) is Kind.IDS and np.asarray(value).size]
    if len(id_lists) > len(texts):
        return "ids"

    letters = ["".join(text.split()) for text in texts]
    if _nearly_all([len(text) >= 6 and _share(text, "ACGTUN") > 0.9 for text in letters]):
        if not _nearly_all([len(text) % 3 == 0 for text in letters]):
            return "dna"
        is_rna = sum(_share(text, "U") - _share(text, "T") for text in letters) > 0
        return "codon-rna" if is_rna else "codon"
    if _nearly_all([PROTEIN.fullmatch(text.strip()) is not None for text in texts]):
        return "protein"
    return "text"


def _nearly_all(results: Sequence[bool]) -> bool:
    return bool(results) and results.count(True) >= 0.9 * len(results)


def _share(text: str, letters: str) -> float:
    """Returns the share of a text that is these letters, in either case."""
    return sum(text.count(letter) for letter in letters + letters.lower()) / max(1, len(text))


def _common_content(contents: set[str]) -> str:
    """Returns the kind of content that covers what several shards hold."""
    if len(contents) == 1:
        return min(contents)
    if "chat" in contents:
        return "chat"
    return "dna" if contents <= {"dna", "codon", "codon-rna"} else "text"


class _LargestId(NamedTuple):
    value: int
    is_exact: bool
    """This says whether all of the shard was read."""


def _largest_id(shard: ShardFile, field: str) -> _LargestId:
    largest = 0
    count = 0
    for batch in read_records(shard, lambda _: None):
        if count > MAX_IDS:
            return _LargestId(largest, is_exact=False)
        table = batch.table()
        if table is not None and field in table.schema.names and kind_of_type(table[field].type) is Kind.IDS:
            values = [pc.list_flatten(table[field]).drop_null().to_numpy()]
        else:
            values = list(_values_of(_readable(batch), [field]))
        for value in values:
            if kind_of_value(value) is Kind.IDS:
                ids = np.asarray(value)
                largest = max(largest, int(ids.max(initial=0)))
                count += len(ids)
    return _LargestId(largest, is_exact=True)
