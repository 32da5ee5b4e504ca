"""The Recipe: its top-level keys, the checks that span several keys, and the specs that it resolves to."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import RecipeError, shown
from .media import KINDS, Audio, Bucket, Image, Video
from .schema import (
    Keywords,
    Settings,
    auto_or,
    choice,
    integer,
    keywords,
    load_yaml,
    normalise,
    read_field,
    read_fields,
    real,
    refuse,
    section,
    setting,
    several,
    suggestion,
    switch,
    switch_or,
    text,
    token,
)
from .sections import (
    MAX_SEQ_LENGTH,
    NO_MEDIA,
    OVERLONG,
    ExcludeFile,
    Ids,
    Mlm,
    Phase,
    Source,
    Split,
    parents_of,
    read_exclusions,
    read_sample_by,
    read_sources,
)
from .specs import BatchSpec, IndexSpec, PlanSpec

MIN_SEQ_LENGTH_FOR_FIM = 8
DEFAULT_MAX_BAD = 0.01


class PhaseWeights(NamedTuple):
    """The weights of the sources and groups in use from a row on. One whose weight is None counts by its size."""

    from_row: int
    weights: dict[str, float | None]


def _tokenizer(value: object, key: str) -> str | Ids:
    if isinstance(value, Mapping | Ids):
        return read_fields(Ids, value, key)
    return text(value, key).strip()


def _align(value: object, key: str) -> int | str:
    if normalise(value) == "auto":
        return "auto"
    return integer(1, MAX_SEQ_LENGTH)(value, key)


@dataclass(frozen=True, kw_only=True)
class Recipe(Settings):
    """A Recipe says what to train on. It is frozen and valid, and it reads no file but itself.

    Make one with `load` or `from_dict`. The manual describes the keys. A key whose default a saved run may replace
    is None unless the user has written it, and the specs hold its settled value.
    """

    seq_length: int = setting(integer(1, MAX_SEQ_LENGTH))
    tokenizer: str | Ids = setting(_tokenizer, "")
    sources: tuple[Source, ...] = setting(read_sources)
    seed: int = setting(integer(0, 2**64 - 1), 1234)
    objective: str = setting(choice("causal", "mlm"), "causal")
    bos: bool | str | int | None = setting(auto_or(switch_or(token)), None)
    eos: bool | str | int | None = setting(auto_or(switch_or(token)), None)
    mlm: Mlm = setting(section(Mlm), Mlm())
    layout: str = setting(choice("thd", "bshd"), "thd")
    packing: str = setting(choice("auto", "best_fit", "concat", "none"), "auto")
    pad: str = setting(choice("fixed", "tight"), "fixed")
    align: int | str = setting(_align, "auto")
    overlong: str = setting(choice(*OVERLONG), "auto")
    max_documents: int | None = setting(integer(1), None)
    reset_position_ids: bool = setting(switch, True)
    eod_mask_loss: bool = setting(switch, True)
    eod_id: int | None = setting(integer(0), None)
    weights_in: str = setting(choice("rows", "tokens"), "rows")
    shuffle: str | None = setting(choice("corpus", "shards"), None)
    split: Split = setting(section(Split), Split())
    phases: tuple[Phase, ...] = setting(several(section(Phase), may_be_empty=True), ())
    exclude: tuple[str | ExcludeFile, ...] = setting(read_exclusions, ())
    exclude_keeps_inputs: bool | None = setting(switch, None)
    start_after: str | None = setting(text, None)
    sample_by: str | None = setting(auto_or(read_sample_by), None)
    max_bad: float | None = setting(real(0, 1), None)
    index_dir: str | None = setting(text, None)
    chat_template: str | None = setting(text, None)
    chat_template_kwargs: Keywords = setting(keywords, Keywords())
    train_on: str = setting(choice("assistant", "last", "all"), "assistant")
    processor: str | None = setting(text, None)
    processor_kwargs: Keywords = setting(keywords, Keywords())
    image: Image | None = setting(section(Image), None)
    video: Video | None = setting(section(Video), None)
    audio: Audio | None = setting(section(Audio), None)
    folder: str = field(default_factory=os.getcwd)
    """Relative paths start from this folder."""
    file: str | None = field(default=None, compare=False, repr=False)
    """The absolute path that `load` was given. A run's record of losses names it for `mmdata show`."""

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Recipe":
        """Reads a YAML or JSON file. Paths in it are relative to it."""
        file = Path(path).expanduser().absolute()
        try:
            values = load_yaml(file)
            if not isinstance(values, Mapping):  # it may be any file, so none of it is quoted
                raise RecipeError("It is no mapping of keys, such as `seq_length: 4096`. Check the path.")
            return read_fields(cls, values, "", folder=file.parent, file=str(file))
        except RecipeError as error:
            raise RecipeError(f"Recipe {path}: {error}") from None

    @classmethod
    def from_dict(cls, values: Mapping[str, object], *, folder: str | os.PathLike[str] = ".") -> "Recipe":
        """Reads the keys of a recipe from a mapping. Paths in it are relative to `folder`."""
        return read_fields(cls, values, "", folder=folder)

    @classmethod
    def read_key(cls, key: str, value: object) -> Any:
        """Returns the value of one key as a recipe would hold it. None gives the default."""
        return read_field(cls, key, value)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "folder", os.path.abspath(self.folder))
        if not self.tokenizer:
            processors = self._processors()
            if not processors:
                raise RecipeError("`tokenizer` is missing. Add it: it has no default.")
            object.__setattr__(self, "tokenizer", processors[0])
        self._check_align()
        if self.objective == "mlm" and isinstance(self.tokenizer, Ids) and self.tokenizer.mask_id is None:
            raise RecipeError("`objective` is mlm, but `tokenizer.mask_id` is missing. Add it.")
        self._check_source_fields()
        self._check_media_sections()
        self._check_phases()
        self._check_weights()
        self._check_causal_keys()
        self._check_document_boundaries()

    def _check_align(self) -> None:
        if not isinstance(self.align, int):
            return
        for length in self.seq_lengths.values():
            if length % self.align:
                raise RecipeError(
                    f"`seq_length` ({length}) is not a multiple of `align` ({self.align}). "
                    f"Use `seq_length` {nearest_multiples(length, self.align)}."
                )

    def _check_source_fields(self) -> None:
        for source in self.sources:
            for kind in KINDS:
                if getattr(source, kind) not in ((), NO_MEDIA) and getattr(self, kind) is None and not self.processor:
                    raise RecipeError(
                        f"Source {source.name!r} has `{kind}`, but the recipe has no `{kind}` section. Add one."
                    )
            if source.text and source.messages:
                raise RecipeError(f"Source {source.name!r} has both `text` and `messages`. Keep one.")

    def _check_media_sections(self) -> None:
        if self.video and self.image and self.image.buckets:
            raise RecipeError("`video` goes only with an `image` section that has no `buckets`. Remove them.")
        if self.processor_kwargs and not self._processors():
            raise RecipeError("The recipe has `processor_kwargs`, but no `processor`. Name one.")
        if self.processor and len(set(self._processors())) > 1:
            raise RecipeError("The recipe has a `processor`, and a section names another. Keep one.")
        if self.image and not self.processor:
            self.image.check_complete()
        if self.video and not self.processor:
            self.video.check_complete(self.image)
        if self.image:
            shortest = min(self.seq_lengths.values())
            for tokens in (self.image.tokens, *(bucket.tokens for bucket in self.image.buckets)):
                if tokens and tokens > shortest:
                    raise RecipeError(
                        f"`image.tokens` ({tokens}) is more placeholders than `seq_length` ({shortest}) holds. "
                        "Raise `seq_length`."
                    )

    def _check_phases(self) -> None:
        known = list(dict.fromkeys(entry.name for source in self.sources_of("train") for entry in source.lineage()))
        sources = [source.name for source in self.sources_of("train")]
        previous_row = 0
        for number, phase in enumerate(self.phases):
            key = f"phases[{number}]"
            if phase.from_row <= previous_row:
                remedy = f"List the phases in order: use more than {previous_row}."
                raise refuse(f"{key}.from_row", phase.from_row, remedy)
            if (phase.weights or phase.seq_length or phase.add) and phase.from_row % self.bucket_run:
                remedy = f"Use a multiple of `image.bucket_run`: {nearest_multiples(phase.from_row, self.bucket_run)}."
                raise refuse(f"{key}.from_row", phase.from_row, remedy)
            for name, _ in phase.weights:
                if name not in known:
                    raise RecipeError(
                        f"`{key}.weights` names {shown(name)}, which is no training source or group."
                        f"{suggestion(name, known)} List it under `sources`, with `weight: 0` if it joins later. "
                        f"Known: {', '.join(known)}."
                    )
            for name, _ in phase.add:
                if name not in sources:
                    raise RecipeError(
                        f"`{key}.add` names {shown(name)}, which is no training source.{suggestion(name, sources)} "
                        f"Known: {', '.join(sources)}."
                    )
            previous_row = phase.from_row

    def _check_weights(self) -> None:
        """Checks that in each phase something is trained on, and all members of a group have a weight or none has."""
        parents = parents_of(self.sources)
        for row, weights in self.blends("train"):
            weighted_parents = {parents[name] for name, weight in weights.items() if weight is not None}
            for name, weight in weights.items():
                if weight is not None or parents[name] not in weighted_parents:
                    continue
                what = f"Group {name!r}" if name in parents.values() else f"Source {name!r}"
                if row > 0:
                    raise RecipeError(f"{what} has no weight before or from row {row}. Give it one in that phase.")
                sibling = f"member of {parents[name]!r}" if parents[name] else "training source"
                raise RecipeError(f"{what} has no `weight`. Give every {sibling} one, or none.")
            if not weights and self.sources_of("train"):
                when = f" from row {row}" if row else ""
                raise RecipeError(f"Every training source has `weight` 0{when}. Raise one.")

    def _check_causal_keys(self) -> None:
        has_fim = any(source.fim for source in self.sources)
        has_bos = self.bos is not None and self.bos is not False  # it may be the id 0
        for key, is_given in {"bos": has_bos, "eos": self.eos is not None, "fim": has_fim}.items():
            if is_given and self.objective == "mlm":
                raise RecipeError(f"`{key}` is for `objective: causal`. Remove it: MLM text gets CLS and SEP.")
        if has_fim and min(self.seq_lengths.values()) < MIN_SEQ_LENGTH_FOR_FIM:
            raise RecipeError(
                f"`fim` adds three tokens to a document. Use a `seq_length` of {MIN_SEQ_LENGTH_FOR_FIM} or more."
            )

    def _check_document_boundaries(self) -> None:
        changed = {
            "reset_position_ids": not self.reset_position_ids,
            "eod_mask_loss": not self.eod_mask_loss,
            "eod_id": self.eod_id is not None,
        }
        for key, is_changed in changed.items():
            if is_changed and (self.objective != "causal" or self.has_media):
                raise RecipeError(f"`{key}` is only for `objective: causal` with no media. Remove it.")
        if not self.reset_position_ids and self.layout == "thd":
            raise RecipeError(
                "`reset_position_ids` is false, but under `layout: thd` each document is a sequence of its own. "
                "Remove the key, or use `layout: bshd`."
            )

    def _processors(self) -> list[str]:
        """Returns the processors that the recipe and its sections name, the recipe's own first."""
        return [owner.processor for owner in (self, self.image, self.video, self.audio) if owner and owner.processor]

    def _section_with_buckets(self) -> Image | Video | None:
        if self.image and self.image.buckets:
            return self.image
        if self.video and self.video.buckets:
            return self.video
        return None

    @property
    def has_media(self) -> bool:
        return bool(self.processor or self.image or self.video or self.audio)

    @property
    def links_documents(self) -> bool:
        """Whether a document's last token is trained to predict the next document's first, unless it is `eod_id`."""
        return not self.eod_mask_loss or self.eod_id is not None

    @property
    def buckets(self) -> tuple[Bucket, ...]:
        """The buckets of `image` or of `video`. Only one of them can have any."""
        owner = self._section_with_buckets()
        return owner.buckets if owner else ()

    @property
    def bucket_run(self) -> int:
        """The number of consecutive rows that come from one bucket, or 1 if there are no buckets."""
        owner = self._section_with_buckets()
        return owner.bucket_run if owner else 1

    @property
    def settled_packing(self) -> str:
        """The recipe's `packing`, with `auto` resolved."""
        if self.packing != "auto":
            return self.packing
        return "best_fit" if self.layout == "thd" else "none"

    @property
    def settled_shuffle(self) -> str:
        return self.shuffle or "corpus"

    @property
    def seq_lengths(self) -> dict[int, int]:
        """A mapping from row 0, and from each row of the training stream at which the length changes, to the length."""
        lengths = {0: self.seq_length}
        current = self.seq_length
        for phase in self.phases:
            if phase.seq_length and phase.seq_length != current:
                current = phase.seq_length
                lengths[phase.from_row] = current
        return lengths

    def seq_length_at(self, row: int) -> int:
        """Returns the length of a row of the training stream."""
        lengths = self.seq_lengths
        return lengths[max(start for start in lengths if start <= row)]

    def with_seq_length(self, seq_length: int) -> "Recipe":
        """Returns a copy with that length for every row, as for validating a run whose phases have changed it."""
        phases = tuple(replace(phase, seq_length=None) for phase in self.phases)
        return replace(self, seq_length=seq_length, phases=phases)

    def with_align(self, align: int) -> "Recipe":
        return replace(self, align=align)

    def sources_of(self, split: str) -> list[Source]:
        """Returns the sources that may have documents in a split."""
        has_share = split == "train" or getattr(self.split, split) > 0
        return [source for source in self.sources if source.split == split or (has_share and source.split is None)]

    def blends(self, split: str, sources: Sequence[Source] | None = None) -> list[PhaseWeights]:
        """Returns a split's weights from row 0, and from each phase that changes them. Only training has phases.

        A caller that knows more of the split's sources than the recipe does passes them as `sources`.
        """
        lineages = [source.lineage() for source in sources or self.sources_of(split)]
        weights = {entry.name: entry.weight for lineage in lineages for entry in lineage}

        def in_use() -> dict[str, float | None]:
            used = [lineage for lineage in lineages if all(weights[entry.name] != 0 for entry in lineage)]
            return {entry.name: weights[entry.name] for lineage in used for entry in lineage}

        blends = [PhaseWeights(0, in_use())]
        for phase in self.phases:
            if split == "train" and phase.weights:
                weights.update((name, weight) for name, weight in phase.weights if name in weights)
                blends.append(PhaseWeights(phase.from_row, in_use()))
        return blends

    def retires(self, source: Source) -> bool:
        """Returns whether a source is trained on, but not to the end of the run."""
        is_used = [bool(blend.weights) for blend in self.blends("train", [source])]
        if source.split not in (None, "train") or not any(is_used):
            return False
        return not is_used[-1] or source.max_epochs is not None

    def index_spec(self) -> IndexSpec:
        """Returns what indexing needs to know."""
        return IndexSpec(
            tokenizer=self.tokenizer,
            objective=self.objective,
            bos=self.bos,
            eos=self.eos,
            folder=self.folder,
            seq_length=self.seq_length,
            chat_template=self.chat_template,
            chat_template_kwargs=self.chat_template_kwargs,
            train_on=self.train_on,
            processor=self.processor,
            processor_kwargs=self.processor_kwargs,
            image=self.image,
            video=self.video,
            audio=self.audio,
            index_dir=self.index_dir,
            max_bad=DEFAULT_MAX_BAD if self.max_bad is None else self.max_bad,
            shuffle=self.settled_shuffle,
            sample_by=self.sample_by or "auto",
            allows_idle_keys=all(source.unused_fields == "ignore" for source in self.sources if source.weight != 0),
            held_out_sources=tuple(source for source in self.sources if source.split in ("valid", "test")),
            exclude=(*self.exclude, *(entry for phase in self.phases for entry in phase.exclude)),
        )

    def plan_spec(self, split: str, align: int, once: bool = False) -> PlanSpec:
        """Returns what planning a split needs to know. A single pass over the data, `once`, has no phases."""
        return PlanSpec(
            split=split,
            held_out=replace(self.split, by=self.split.settled_by),
            shuffle=self.settled_shuffle,
            seed=self.seed,
            seq_lengths=self.seq_lengths if split == "train" and not once else {0: self.seq_length},
            seq_length=self.seq_length,
            align=align,
            layout=self.layout,
            packing=self.settled_packing,
            overlong=self.overlong,
            max_documents=self.max_documents,
            weights_in=self.weights_in,
            objective=self.objective,
            buckets=len(self.buckets),
            bucket_run=self.bucket_run,
        )

    def batch_spec(self, align: int) -> BatchSpec:
        """Returns what making tensors needs to know."""
        return BatchSpec(
            seq_length=self.seq_length,
            align=align,
            layout=self.layout,
            pad=self.pad,
            objective=self.objective,
            mlm=self.mlm,
            positions_by_row=not self.reset_position_ids,
            links_documents=self.links_documents,
        )


def nearest_multiples(value: int, multiple: int) -> str:
    """Returns the positive multiples on either side of a value, for a message: "64 or 128"."""
    below = value // multiple * multiple
    return f"{below} or {below + multiple}" if below else str(multiple)
