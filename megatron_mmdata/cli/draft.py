"""Drafts a recipe for some files, for `mmdata init`, and tries it on their first records.

It writes no index. The fields come from the table of record shapes, in examples/shapes.py.
"""

import contextlib
import dataclasses
import os
import posixpath
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypedDict

from ..encode.documents import Documents
from ..encode.encoder import Encoder
from ..encode.modalities import picture_family
from ..errors import DataError, MMDataError, RecipeError
from ..examples.coordinates import CONVENTIONS
from ..examples.shapes import Question
from ..formats.records import ShardFile, suffix_of
from ..formats.table import is_prose
from ..index.catalog import Catalog
from ..index.checks import too_many_bad
from ..media.base import SUFFIXES
from ..recipe.recipe import Recipe
from ..recipe.specs import IndexSpec
from ..sources.discover import find_shards
from ..sources.files import files_below
from ..sources.media_files import files_beside_records, refuse_loose_caption
from ..sources.selection import NOT_DATA, media_kind, summarize_media
from ..sources.split_names import splits_of_paths
from ..sources.splits import NoDefaultPart
from ..storage.hub import ModelFiles
from ..storage.urls import file_name, is_url
from ..tokenize.base import Tokenizer
from ..tokenize.load import BUILT_IN, load_tokenizer
from .first_records import ShardSample, common_content, guess_sample_by, largest_id, sample_of

MAX_SHARDS = 8
"""So many shards are looked at, evenly spread."""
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
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
SOURCE_FLAGS = (
    *("split", "config", "sample_by", "delimiter", "records"),
    *("text", "messages", "prompt", "completion", "chosen", "rejected"),
)
"""These flags are written as they are, as the source's keys of the same names."""

Settings = dict[str, Any]
"""Settings are the keys of a recipe or of a source, as they are printed."""


@dataclass(frozen=True, kw_only=True)
class _Options:
    """_Options are the command's flags. What is None is guessed."""

    paths: list[str]
    blend: bool = False
    split: str | None = None
    """No flag gives this. It is set for the paths that are held out by their names."""
    tokenizer: str | None = None
    processor: str | None = None
    no_media: bool = False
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


class Draft(TypedDict):
    """A Draft is a recipe, and what was found while it was made. `mmdata init --json` prints it as it is."""

    recipe: Settings
    reasons: dict[str, str]
    """This has a comment for each key that is a guess."""
    shards: int
    splits: dict[str, int]
    fields: list[str]
    unused_fields: list[str]
    are_chats: bool
    media: list[str]
    """These are the kinds of media that the records have."""
    passed_over: list[dict[str, str]]
    """Each has a `file` and a `cause`."""
    remarks: list[str]


def draft_recipe(options: Namespace) -> Draft:
    """Returns a recipe for the paths on the command line, and raises an error if it does not work on them."""
    names = [field.name for field in dataclasses.fields(_Options) if field.name in options]
    given = _Options(**{name: getattr(options, name) for name in names})
    paths_by_split = _sort_paths([_absolute(path) for path in given.paths])
    given = replace(given, paths=paths_by_split.pop("train"))

    draft = _draft_source(given)
    if given.blend:  # all paths together have settled the tokenizer, and each settles its own fields
        draft["recipe"]["sources"] = []
        for path in given.paths:
            _add_source(draft, replace(given, paths=[path]))
    for split, paths in paths_by_split.items():
        _add_held_out_source(draft, replace(given, paths=paths, split=split))
    _make_names_distinct(draft["recipe"])
    return draft


def _sort_paths(paths: list[str]) -> dict[str, list[str]]:
    """Returns the paths of each split. A shell lists all that a glob matches, and a listed file is trained on."""
    if len(paths) == 1 or any(map(is_url, paths)) != all(map(is_url, paths)):
        return {"train": paths}
    folder = posixpath.commonprefix(paths).rpartition("/")[0]
    data = _paths_with_records(folder, paths) or paths
    by_split = defaultdict(list)
    for path, split in splits_of_paths(folder, data).items():
        by_split[split].append(path)
    if "train" not in by_split:
        raise RecipeError(
            f"All the paths are held out by their names, as {paths[-1]} is. Add the training data or, to train on one "
            "of them, give it alone."
        )
    return by_split


def _paths_with_records(folder: str, paths: list[str]) -> list[str]:
    """Returns the paths without those that `folder/*` lists beside the records: notes, media, and folders of media."""
    files = {path: files_below(path) if os.path.isdir(path) else [path] for path in paths}
    beside = files_beside_records(folder, [file for own in files.values() for file in own])

    def may_have_records(file: str) -> bool:
        is_media = media_kind(suffix_of(file)) in SUFFIXES
        return not (is_media or file in beside or file.endswith("/") or NOT_DATA.fullmatch(file_name(file)))

    return [path for path, own in files.items() if not own or any(map(may_have_records, own))]


def _draft_source(options: _Options) -> Draft:
    """Returns a recipe with one source. A dataset whose parts are made to be mixed is taken whole."""
    try:
        return _Drafter(options).draft()
    except NoDefaultPart as error:
        if error.configs:
            whole = replace(options, config=list(error.configs))
        elif error.paths and len(options.paths) == 1:
            whole = replace(options, config=None, paths=list(error.paths))
        else:
            raise
        draft = _draft_source(whole)
        # Other datasets have parts that are versions of one another, or in different languages.
        if not draft["are_chats"] or (error.configs and not draft["media"]):
            raise
        parts = "configs" if error.configs else "splits"
        draft["remarks"].append(f"the dataset does not say which of its {parts} to train on, so all that are here are")
        return draft


def _add_source(draft: Draft, options: _Options) -> Draft:
    """Drafts one more source with the recipe's tokenizer, adds it to the recipe, and returns its own draft."""
    settings = draft["recipe"]
    options = replace(options, objective=settings["objective"], processor=settings.get("processor", options.processor))
    if isinstance(settings["tokenizer"], str):
        options = replace(options, tokenizer=settings["tokenizer"])
    added = _draft_source(options)
    own = added["recipe"]

    sources = [*settings.pop("sources"), *own["sources"]]
    if isinstance(settings["tokenizer"], dict) and isinstance(own["tokenizer"], dict):
        settings["tokenizer"] = max(settings["tokenizer"], own["tokenizer"], key=lambda ids: ids["vocab_size"])
    settings["seq_length"] = max(settings["seq_length"], own["seq_length"])
    settings.update({key: value for key, value in own.items() if key not in settings}, sources=sources)
    draft["reasons"] = {**added["reasons"], **draft["reasons"]}
    return added


def _add_held_out_source(draft: Draft, options: _Options) -> None:
    named = options.paths[0] if len(options.paths) == 1 else f"{options.paths[0]} and {len(options.paths) - 1} more"
    try:
        added = _add_source(draft, options)
    except MMDataError as error:  # a test set often has no answers
        draft["remarks"].append(f"{named}: left out, since it is held out by its name and cannot be used. {error}")
        return
    draft["shards"] += added["shards"]
    draft["remarks"].append(f"{named}: held out by its name, in a source with `split: {options.split}`")


def _make_names_distinct(settings: Settings) -> None:
    sources = settings["sources"]
    names = [Recipe.from_dict({**settings, "sources": [source]}).sources[0].name for source in sources]
    for number, (source, name) in enumerate(zip(sources, names, strict=True), 1):
        if names.count(name) > 1:
            source["name"] = f"{name}-{number}"


class _Drafter:
    """A _Drafter drafts a recipe with one source, and gathers the comment on each guess."""

    def __init__(self, options: _Options) -> None:
        self._options = options
        self._left_out: list[str] = []
        """The user has asked to train without these kinds of media."""
        self._reasons = {
            "shard_names": "so that documents keep their names when files are added",
            "weight": "about its millions of tokens; a blend with weights starts without counting them",
        }

    def draft(self) -> Draft:
        bare = Recipe.from_dict({"seq_length": 1, "tokenizer": "bytes", "sources": [self._given_source()]})
        contents = find_shards(bare.index_spec(), bare.sources[0])
        shards = contents.shards
        if not self._options.sample_by and is_prose(shards[0]):
            self._options = replace(self._options, sample_by=guess_sample_by(shards))
            self._reasons["sample_by"] = "what a document is: line, paragraph or file"
            return self.draft()

        # A dataset's own test split often has no answers, and says nothing of what is trained on.
        trained = [shard for shard in shards if shard.split in (None, "train")] or shards
        chosen = dict.fromkeys(trained[number * (len(trained) - 1) // (MAX_SHARDS - 1)] for number in range(MAX_SHARDS))
        samples = list(filter(None, (sample_of(bare.sources[0], shard) for shard in chosen)))
        if not samples:
            raise DataError(f"{shards[0].path} has no record that can be read. Check that it is the data.")
        if self._options.no_media:
            self._left_out = _media_kinds(samples)
            samples = [sample._replace(media={}) for sample in samples]
        elif not samples[0].media:
            refuse_loose_caption(samples[0].shard.path, SUFFIXES, "add `--no-media`")
        settings = self._settings(samples, is_every_shard=len(chosen) == len(shards))
        trial = _try_recipe(settings, samples)

        if not self._options.seq_length and trial.longest_whole > settings["seq_length"]:
            settings["seq_length"] = 2 ** (trial.longest_whole - 1).bit_length()
            self._reasons["seq_length"] = "it holds the longest sample; with less, say what `overlong` should do"

        [source] = settings["sources"]
        total_tokens = max(1, round(trial.tokens * len(trained) / len(chosen)))
        source["weight"] = float(f"{total_tokens / 1e6:.3g}")
        fields = sorted({name for sample in samples for name in sample.fields})
        media = _media_kinds(samples)
        if media:  # they are read after all, now that the recipe has their kinds
            summarize_media(contents, media)
        return {
            "recipe": settings,
            "reasons": {key: reason for key, reason in self._reasons.items() if key in settings or key in source},
            "shards": len(shards),
            "splits": Counter(shard.split for shard in shards if shard.split),
            "fields": fields,
            "unused_fields": _unused_fields(fields, samples),
            "are_chats": all(sample.content == "chat" for sample in samples),
            "media": media,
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

    def _settings(self, samples: Sequence[ShardSample], is_every_shard: bool) -> Settings:
        """Returns the whole recipe, apart from the source's weight."""
        options = self._options
        content = common_content({sample.content for sample in samples})
        if options.processor and not options.tokenizer and not options.vocab_size:
            options = self._options = replace(options, tokenizer=options.processor)
        is_for_mlm = (options.tokenizer or content).lower() in MLM_SEQUENCES
        objective = options.objective or ("mlm" if is_for_mlm else "causal")

        settings: Settings = {"seq_length": options.seq_length}
        if not options.seq_length:
            settings["seq_length"] = 1024 if objective == "mlm" else 4096
            self._reasons["seq_length"] = "your model's; `mmdata info` shows the documents' lengths"

        source = self._given_source()
        _name_fields(source, samples)
        source.update(dict.fromkeys(self._left_out, "none"))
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

        settings = self._with_media(settings, source, _media_kinds(samples))
        if any(sample.has_objects for sample in samples):
            self._add_grounding(settings)
        return settings

    def _with_media(self, settings: Settings, source: Settings, kinds: list[str]) -> Settings:
        """Returns the recipe with its source, and with the keys that say how these kinds of media are prepared."""
        name = self._options.processor and _model_name(self._options.processor)
        if not name and kinds and self._options.tokenizer and _has_processor(settings["tokenizer"]):
            name = settings["tokenizer"]
        if name:
            return self._with_processor(settings, source, name, kinds)

        for kind, (section, reason) in MEDIA_SECTIONS.items():
            if kind in kinds or (kind == "image" and "video" in kinds):  # frames take their size from `image`
                settings[kind] = dict(section)
                self._reasons[kind] = reason
        settings["sources"] = [source]
        for modality in Catalog(Recipe.from_dict(settings).index_spec()).modalities:
            settings[modality.name]["token_id"] = modality.token_id  # the model must be told the same id
        return settings

    def _with_processor(self, settings: Settings, source: Settings, name: str, kinds: list[str]) -> Settings:
        """Returns the recipe with the model's whole processor, or else with its part for each kind of media."""
        whole = {**settings, "processor": name, "sources": [source]}
        self._reasons["processor"] = "it prepares the media as the model expects"
        try:
            taken = _kinds_taken(whole)
        except RecipeError as error:
            # Whisper's has no token for a sound, and some are followed from their settings, without Transformers.
            parts = {**settings, **{kind: {"processor": name} for kind in kinds}, "sources": [source]}
            with contextlib.suppress(RecipeError):
                if kinds and _kinds_taken(parts) >= set(kinds):
                    self._reasons[kinds[0]] = "the processor's settings are followed, but it is not called"
                    return parts
            raise error
        for kind in kinds:
            if kind not in taken:
                raise RecipeError(
                    f"The records have {kind}, which the processor of {name} does not take. Name a model that does."
                )
        return whole

    def _add_grounding(self, settings: Settings) -> None:
        """Adds what boxes and points need, if no processor says how the model writes them."""
        if "size" in settings.get("image", {}):
            settings["image"]["resize"] = "pad"  # a crop would cut objects off
        if picture_family(Recipe.from_dict(settings).index_spec()) not in CONVENTIONS:
            settings["sources"][0]["coordinates"] = 1000
            self._reasons["coordinates"] = "the unit in which the model is to write boxes; or pixels, or fraction"

    def _vocabulary_of_ids(self, samples: Sequence[ShardSample], is_every_shard: bool, objective: str) -> Settings:
        size = self._options.vocab_size
        remarks = []
        if size is None:
            found = [largest_id(sample.shard, name) for sample in samples for name in sample.shape.names]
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
            return _model_name(given)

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

    def _remark_on_shape(self, sample: ShardSample) -> None:
        """Says what the user may want otherwise."""
        if sample.shape.is_paired:
            self._reasons["sources"] = (
                "preference pairs, for a loss that reads `pairs`; to train on the chosen alone, name it as `completion`"
            )
        elif "completion" in sample.keys and sample.content == "text":
            self._reasons["sources"] = (
                "prompt and completion are joined as they are; `prompt_format: chat` applies the chat template"
            )


def _are_plain_questions(samples: Sequence[ShardSample]) -> bool:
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


def _model_name(given: str) -> str:
    """Returns the name of a tokenizer or a processor as the recipe should have it."""
    return _absolute(given) if os.path.exists(given) and given.lower() not in BUILT_IN else given


def _has_processor(tokenizer: str) -> bool:
    """Returns whether the model that a tokenizer's name stands for has the settings of a processor."""
    if tokenizer.lower() in BUILT_IN:
        return False
    files = ModelFiles("tokenizer", tokenizer, tokenizer)
    return files.file is None and any(files.find(name) for name in PROCESSOR_FILES)


def _kinds_taken(settings: Settings) -> set[str]:
    """Returns the kinds of media that a recipe reads. It loads any processor."""
    return {modality.name for modality in Catalog(Recipe.from_dict(settings).index_spec()).modalities}


def _media_kinds(samples: Sequence[ShardSample]) -> list[str]:
    return [kind for kind in SUFFIXES if any(kind in sample.media for sample in samples)]


def _load_tokenizer(name: str) -> Tokenizer:
    return load_tokenizer(IndexSpec(tokenizer=name, objective="causal", folder=os.getcwd(), seq_length=1))


def _name_fields(source: Settings, samples: Sequence[ShardSample]) -> None:
    """Adds the keys that name the source's fields. Where shards differ, the recipe is left to guess for each."""
    keys = samples[0].keys
    if all(sample.keys == keys for sample in samples):
        if "prompt" in keys:  # it may be the conversation that was given as `messages`
            source.pop("messages", None)
        source.update(keys)
    for kind in SUFFIXES:
        if not all(sample.media.get(kind) for sample in samples):
            continue
        field_sets = [names for sample in samples for names in sample.media[kind]]
        # A chat may have several, in the order of its marks, even if its first records fill only `image_1`. A caption
        # is of one, whichever that is called.
        if "text" in source or all(len(names) == 1 and not names[0][-1].isdigit() for names in field_sets):
            source[kind] = ";".join(dict.fromkeys(names[0] for names in field_sets))


def _unused_fields(fields: Sequence[str], samples: Sequence[ShardSample]) -> list[str]:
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


def _try_recipe(settings: Settings, samples: Sequence[ShardSample]) -> _Trial:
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
        if (documents.media or not documents.all_trained) and not documents.is_splittable:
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
            "Mend them, or try `--text`, `--tokenizer`, `--media-root` or `--no-media`."
        )
