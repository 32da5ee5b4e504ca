"""Makes a recipe for some files, and tries it on their first records. It writes no index."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from ..cli.checker import looks_rendered
from ..encode.conversations import BESIDE_CONVERSATIONS
from ..encode.masks import BESIDE_IDS
from ..errors import DataError, RecipeError
from ..formats.records import ShardFile, suffix_of
from ..formats.table import is_prose
from ..formats.text import open_text
from ..index.catalog import Catalog
from ..index.checks import too_many_bad
from ..media.base import SUFFIXES
from ..recipe.recipe import Recipe
from ..recipe.specs import IndexSpec
from ..sources.discover import find_shards
from ..storage.urls import is_url
from ..tokenize.base import Tokenizer
from ..tokenize.load import BUILT_IN, load_tokenizer
from . import Report
from .sample import Sample, largest_id, sample_of

MOST_SHARDS = 8
"""So many are looked at, evenly spread."""
SHORT_FILE = 1 << 20
COUNTED_TOKENS = 150_000
SEQUENCES = ("codon", "codon-rna", "protein")
"""Each is a kind of content, and the name of its tokenizer."""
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


@dataclass(kw_only=True)
class Guess:
    """What is None is guessed."""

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
    _reasons: dict[str, str] = field(default_factory=dict)

    def report(self) -> Report:
        """`reasons` has a remark for each key of the recipe that is a guess."""
        if self.blend:
            return self._blended()
        source = self._source()
        draft = Recipe.from_dict({"seq_length": 1, "tokenizer": "bytes", "sources": [source]})
        contents = find_shards(draft.index_spec(), draft.sources[0])
        self._reasons["shard_names"] = "so that held-out documents stay held out when files are added"
        if not self.sample_by and is_prose(contents.shards[0]):
            self.sample_by, self._reasons["sample_by"] = (
                _cut_of(contents.shards),
                "what a document is: line, paragraph or file",
            )
            return self.report()
        shards = contents.shards
        chosen = dict.fromkeys(shards[n * (len(shards) - 1) // (MOST_SHARDS - 1)] for n in range(MOST_SHARDS))
        samples = {shard: sample for shard in chosen if (sample := _sample(draft, shard))}
        if not samples:
            raise DataError(f"{shards[0].path} has no record that can be read. Check that it is the data.")
        settings = self._settings(source, samples, every_shard=len(chosen) == len(shards))
        try:
            tokens = _try(settings, list(samples))
        except DataError as error:
            # A caption is text by itself too, and a field may only sound like media, or hold a URL.
            if (
                not all(sample.shape.text for sample in samples.values())
                or self.media_root
                or not settings.keys() & SUFFIXES.keys()
            ):
                raise
            samples = {shard: sample._replace(media={}) for shard, sample in samples.items()}
            settings = self._settings(self._source(), samples, every_shard=len(chosen) == len(shards))
            tokens = _try(settings, list(samples))
            self._reasons["sources"] = f"its media is left out: {error}"
        trained = sum(shard.split in (None, "train") for shard in shards) or len(shards)
        settings["sources"][0]["weight"] = float(f"{max(1, round(tokens * trained / len(chosen))) / 1e6:.3g}")
        self._reasons["weight"] = "about its millions of tokens; a blend with weights starts without counting them"
        return {
            "recipe": settings,
            "reasons": {
                key: reason for key, reason in self._reasons.items() if key in settings | settings["sources"][0]
            },
            "shards": len(shards),
            "splits": Counter(shard.split for shard in shards if shard.split),
            "fields": (fields := sorted({name for sample in samples.values() for name in sample.fields})),
            "unused_fields": _unused(fields, list(samples.values())),
            "passed_over": [{"file": path, "cause": why} for path, why in contents.passed_over.items()],
            "remarks": contents.remarks,
        }

    def _blended(self) -> Report:
        """All paths together settle the tokenizer, and each alone its fields."""
        found = replace(self, blend=False, _reasons={}).report()
        settings, sources = found["recipe"], []
        tokenizer, is_named = settings["tokenizer"], isinstance(settings["tokenizer"], str)
        shared = {"tokenizer": tokenizer} if is_named else {"vocab_size": tokenizer["vocab_size"]}
        for path in self.paths:
            own = replace(
                self, paths=[path], blend=False, objective=settings["objective"], _reasons={}, **shared
            ).report()
            sources += own["recipe"].pop("sources")
            settings, found["reasons"] = own["recipe"] | settings, own["reasons"] | found["reasons"]
        names = [Recipe.from_dict(settings | {"sources": [source]}).sources[0].name for source in sources]
        for number, (source, name) in enumerate(zip(sources, names, strict=True), 1):
            source |= {"name": f"{name}-{number}"} if names.count(name) > 1 else {}
        return found | {
            "recipe": {key: value for key, value in settings.items() if key != "sources"} | {"sources": sources}
        }

    def _source(self) -> Report:
        paths = list(map(_absolute, self.paths))
        keys = ("config", "sample_by", "delimiter", "records", "text", "messages", "prompt", "completion")
        given: Report = {} if os.path.isfile(paths[0]) and not paths[1:] else {"shard_names": "path"}
        given |= {key: getattr(self, key) for key in (*keys, "chosen", "rejected")}
        given["media_root"] = self.media_root and _absolute(self.media_root)
        return {"path": paths if paths[1:] else paths[0]} | {key: value for key, value in given.items() if value}

    def _settings(self, source: Report, samples: dict[ShardFile, Sample], every_shard: bool) -> Report:
        kind = _common_kind({sample.kind for sample in samples.values()})
        sequences = (self.tokenizer or kind).lower() in SEQUENCES
        objective = self.objective or ("mlm" if sequences else "causal")
        settings: Report = {"seq_length": self.seq_length or (1024 if objective == "mlm" else 4096)}
        if not self.seq_length:
            self._reasons["seq_length"] = "your model's; `mmdata info` shows the documents' lengths"
        if self.vocab_size or (kind == "ids" and not self.tokenizer):
            settings["tokenizer"] = self._ids(samples, every_shard, objective)
        else:
            settings |= self._text_tokenizer(kind, objective)
        settings["objective"] = objective
        if objective == "causal" and kind != "chat" and isinstance(settings["tokenizer"], str):
            settings |= self._frame(_load(settings["tokenizer"]))
        _name_fields(source, list(samples.values()))
        if kind == "text" and _is_rendered(settings["tokenizer"], samples.values()):
            source["special_strings"] = "tokens"
        if remark := _remark(next(iter(samples.values()))):
            self._reasons["sources"] = remark
        present = {name for sample in samples.values() for name in sample.media}
        for name, (section, reason) in MEDIA_SECTIONS.items():
            if name in present or (name == "image" and "video" in present):
                settings[name], self._reasons[name] = section, reason
        settings["sources"] = [source]
        for media in Catalog(Recipe.from_dict(settings).index_spec()).modalities:  # the model must be told the same id
            settings[media.name] = settings[media.name] | {"token_id": media.token_id}
        return settings

    def _frame(self, tokenizer: Tokenizer) -> Report:
        if tokenizer.always_adds_cls_sep:
            return {}
        adds, other = tokenizer.added_bos() is not None, tokenizer.end_of_text()
        self._reasons["bos"] = f"this tokenizer puts {'a' if adds else 'no'} BOS before a text: check it for another"
        self._reasons["eos"] = "ends each text" + ("; the tokenizer's own ends a turn of a chat" if other else "")
        return {"bos": adds, "eos": other or tokenizer.named_tokens().get("eos_token", True)}

    def _ids(self, samples: dict[ShardFile, Sample], every_shard: bool, objective: str) -> Report:
        size, remarks = self.vocab_size, []
        if size is None:
            found = [largest_id(shard, name) for shard, sample in samples.items() for name in sample.shape.names]
            largest, exact = max(each for each, _ in found), every_shard and all(whole for _, whole in found)
            size = largest + 1 if exact else 2 ** (largest + largest // 8).bit_length()
            remarks.append(f"the largest id{'' if exact else ' in a sample'} is {largest}: use your model's size")
        if objective == "mlm":
            remarks.append("one id is added for the mask: use your model's, and list its `special_ids`")
        if remarks:
            self._reasons["tokenizer"] = "; ".join(remarks)
        return {"vocab_size": size + 1, "mask_id": size} if objective == "mlm" else {"vocab_size": size}

    def _text_tokenizer(self, kind: str, objective: str) -> Report:
        if name := self.tokenizer:
            name = _absolute(name) if os.path.exists(name) and name.lower() not in BUILT_IN else name
            tokenizer = _load(name)
        else:
            if kind in SEQUENCES:
                name, reason = kind, "it looks like " + ("protein" if kind == "protein" else "whole codons")
            elif kind == "dna":
                name = "dna" if objective == "causal" else "bytes"
                reason = "it looks like DNA or RNA, but not whole codons: a token for each base"
            else:
                name, reason = STAND_INS["chat" if kind == "chat" else objective], "a stand-in: use your model's"
            try:
                tokenizer = _load(name)
            except RecipeError:
                name, reason = "bytes", f"a stand-in, since {name} could not be fetched: use your model's"
                tokenizer = _load(name)
            self._reasons["tokenizer"] = reason
        if kind != "chat" or tokenizer.chat_template():
            return {"tokenizer": name}
        self._reasons["chat_template"] = "a stand-in, since the tokenizer has none"
        return {"tokenizer": name, "chat_template": PLAIN_TEMPLATE}


def _cut_of(shards: list[ShardFile]) -> str:
    """Many short files are documents. In others, blank lines part them if there are any."""
    with open_text(shards[0].path) as (text, _):
        head = text.read(SHORT_FILE + 1)
    if shards[1:] and len(head) <= SHORT_FILE:
        return "file"
    return "paragraph" if "\n\n" in head.strip() else "line"


def _unused(fields: list[str], samples: list[Sample]) -> list[str]:
    names = {name for sample in samples for name in (*sample.shape.names, *sample.keys.values())}
    names |= {name for sample in samples for found in sample.media.values() for each in found for name in each}
    if not all(sample.shape.text for sample in samples):
        names |= set(BESIDE_CONVERSATIONS)
    elif any(sample.kind == "ids" for sample in samples):
        names |= set(BESIDE_IDS)
    return [field for field in fields if field not in names and field not in {name.partition(".")[0] for name in names}]


def _load(name: str) -> Tokenizer:
    return load_tokenizer(IndexSpec(tokenizer=name, objective="causal", folder=os.getcwd(), seq_length=1))


def _is_rendered(tokenizer: str | Report, samples: Iterable[Sample]) -> bool:
    texts = [text for sample in samples for text in sample.texts]
    return isinstance(tokenizer, str) and looks_rendered(_load(tokenizer), texts)


def _remark(sample: Sample) -> str | None:
    """What the user may want otherwise."""
    if sample.shape.rejected:
        return "preference pairs, for a loss that reads `pairs`; to train on the chosen alone, name it as `completion`"
    if sample.shape.completion and sample.kind == "text":
        return "prompt and completion are joined as they are; `prompt_format: chat` applies the chat template"
    return None


def _absolute(path: str) -> str:
    """So that the recipe may be saved in any folder."""
    return path if is_url(path) or not path else os.path.abspath(os.path.expanduser(path))


def _sample(draft: Recipe, shard: ShardFile) -> Sample | None:
    kind = next((kind for kind, known in SUFFIXES.items() if suffix_of(shard.path)[1:] in known), None)
    if kind:
        example = f'{{"{kind}": "a{suffix_of(shard.path)}", "text": "its caption"}}'
        raise DataError(
            f"{shard.path} is one {kind} file, with no text to train on. Put such files in a tar, each beside a "
            f".txt of its name, or list them in a .jsonl file, as {example}. Then give that file."
        )
    return sample_of(draft.sources[0], shard)


def _common_kind(kinds: set[str]) -> str:
    if len(kinds) == 1:
        return min(kinds)
    return "chat" if "chat" in kinds else "dna" if kinds <= {"dna", "codon", "codon-rna"} else "text"


def _name_fields(source: Report, samples: list[Sample]) -> None:
    """Where shards differ, the recipe is left to guess for each."""
    if all(sample.keys == samples[0].keys for sample in samples):
        if "prompt" in samples[0].keys:  # it may be the conversation that was given as `messages`
            source.pop("messages", None)
        source |= samples[0].keys
    for kind in SUFFIXES:
        found = list(dict.fromkeys(names for sample in samples for names in sample.media.get(kind, [])))
        # A chat may have several, in the order of its marks. A caption is of one, whichever that is called.
        if all(kind in sample.media for sample in samples) and ("text" in source or max(map(len, found)) == 1):
            source[kind] = ";".join(dict.fromkeys(names[0] for names in found))


def _try(settings: Report, shards: list[ShardFile]) -> float:
    """Returns about how many tokens the shards hold."""
    recipe = Recipe.from_dict(settings)
    encoder = Catalog(recipe.index_spec()).encoder(recipe.sources[0])
    tokenizer, tokens = encoder.tokenizer, 0.0
    for shard in shards:
        batches = encoder.documents(shard)
        for documents, records in batches:
            bad, count = list(documents.bad.values()), len(documents.lengths)
            if len(bad) == count or too_many_bad(len(bad), count, 0.5):
                raise DataError(
                    f"{len(bad)} of the first {count} samples of {shard.path} are bad, for one since {bad[0]}. "
                    "Mend them, or try `--text`, `--tokenizer` or `--media-root`."
                )
            if 2 * documents.unknown_tokens > documents.text_tokens:
                advice = tokenizer.advice(documents.unknown_sample)
                raise RecipeError(
                    f"Most tokens of {shard.path} are unknown to the tokenizer {tokenizer.name!r}. {advice}"
                )
            found, done = int(documents.lengths.sum()), records.done
            while found < COUNTED_TOKENS and (more := next(batches, None)):  # readers run ahead of a small batch
                found, done = found + int(more[0].lengths.sum()), more[1].done
            tokens += found / (done if found >= COUNTED_TOKENS and done else 1)
            break
    return tokens
