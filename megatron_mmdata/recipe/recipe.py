"""What to train on. A recipe is frozen and validated, and reads no file but itself."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..errors import RecipeError, shown
from .media import KINDS, Audio, Bucket, Image, Video
from .schema import (
    Keywords,
    Settings,
    choice,
    integer,
    keywords,
    load_yaml,
    read_field,
    read_fields,
    real,
    refuse,
    section,
    setting,
    several,
    suggestion,
    switch_or,
    text,
    token,
)
from .sections import MAX_SEQ_LENGTH, Ids, Mlm, Phase, Source, Split, read_names, read_sources
from .specs import BatchSpec, IndexSpec, PlanSpec

LEAST_FOR_FIM = 8


Blend = tuple[int, dict[str, float | None]]
"""A first row, and the weights of the sources and groups in use from there. None counts one by its rows."""


def _tokenizer(value: Any, key: str) -> str | Ids:
    return read_fields(Ids, value, key) if isinstance(value, Mapping | Ids) else text(value, key).strip()


def _align(value: Any, key: str) -> int | str:
    return "auto" if str(value).strip().lower() == "auto" else integer(1, MAX_SEQ_LENGTH)(value, key)


def _not_a_switch(value: Any, key: str) -> None:
    raise refuse(key, value, "Use true or false.")


@dataclass(frozen=True, kw_only=True)
class Recipe(Settings):
    """Make one with `load` or `from_dict`. docs/recipes.md describes the keys."""

    seq_length: int = setting(integer(1, MAX_SEQ_LENGTH))
    tokenizer: str | Ids = setting(_tokenizer, "")
    sources: tuple[Source, ...] = setting(read_sources)
    seed: int = setting(integer(0, 2**64 - 1), 1234)
    objective: str = setting(choice("causal", "mlm"), "causal")
    bos: bool | str | int | None = setting(switch_or(token), None)
    eos: bool | str | int | None = setting(switch_or(token), None)
    mlm: Mlm = setting(section(Mlm), Mlm())
    layout: str = setting(choice("thd", "bshd"), "thd")
    packing: str = setting(choice("auto", "best_fit", "concat", "none"), "auto")
    pad: str = setting(choice("fixed", "tight"), "fixed")
    align: int | str = setting(_align, "auto")
    overlong: str = setting(choice("auto", "split", "truncate", "crop", "drop"), "auto")
    max_documents: int | None = setting(integer(1), None)
    reset_position_ids: bool = setting(switch_or(_not_a_switch), True)
    eod_mask_loss: bool = setting(switch_or(_not_a_switch), True)
    eod_id: int | None = setting(integer(0), None)
    weights_in: str = setting(choice("rows", "tokens"), "rows")
    split: Split = setting(section(Split), Split())
    phases: tuple[Phase, ...] = setting(several(section(Phase), may_be_empty=True), ())
    exclude: tuple[str, ...] = setting(read_names, ())
    max_bad: float = setting(real(0, 1), 0.01)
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
    """What relative paths start from."""

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Recipe":
        """Reads a YAML or JSON file. Paths in it are relative to it."""
        file = Path(path).expanduser().absolute()
        try:
            return cls.from_dict(load_yaml(file), folder=file.parent)
        except RecipeError as error:
            raise RecipeError(f"Recipe {path}: {error}") from None

    @classmethod
    def from_dict(cls, values: Mapping[str, Any], *, folder: str | os.PathLike[str] = ".") -> "Recipe":
        """Paths are relative to `folder`."""
        return read_fields(cls, values, "", folder=folder)

    @classmethod
    def read_key(cls, key: str, value: Any) -> Any:
        """`value` as a recipe would hold it. None gives the default."""
        return read_field(cls, key, value)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "folder", os.path.abspath(self.folder))
        if not self.tokenizer:
            if not (processor := next(iter(self._processors()), None)):
                raise RecipeError("`tokenizer` is missing. Add it: it has no default.")
            object.__setattr__(self, "tokenizer", processor)
        for length in self.seq_lengths.values():
            if isinstance(self.align, int) and length % self.align:
                raise RecipeError(
                    f"`seq_length` ({length}) is not a multiple of `align` ({self.align}). "
                    f"Use `seq_length` {nearest_multiples(length, self.align)}."
                )
        if self.objective == "mlm" and isinstance(self.tokenizer, Ids) and self.tokenizer.mask_id is None:
            raise RecipeError("`objective` is mlm, but `tokenizer.mask_id` is missing. Add it.")
        self._check_media()
        self._check_phases()
        self._check_weights()
        self._check_causal_keys()
        self._check_document_boundaries()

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

    def _check_weights(self) -> None:
        lineages = [[each.name for each in source.lineage()] for source in self.sources]
        parents = {name: parent for names in lineages for parent, name in zip(["", *names], names, strict=False)}
        for row, weights in self.blends("train"):
            weighted = {parents[name] for name, weight in weights.items() if weight is not None}
            for name in (name for name, weight in weights.items() if weight is None and parents[name] in weighted):
                what = f"{'Group' if name in parents.values() else 'Source'} {name!r}"
                others = f"member of {parents[name]!r}" if parents[name] else "training source"
                raise RecipeError(
                    f"{what} has no weight before or from row {row}. Give it one in that phase."
                    if row
                    else f"{what} has no `weight`. Give every {others} one, or none."
                )
            if not weights and self.sources_of("train"):
                when = f" from row {row}" if row else ""
                raise RecipeError(f"Every training source has `weight` 0{when}. Raise one.")

    def _check_causal_keys(self) -> None:
        has_fim = any(source.fim for source in self.sources)
        given = {"bos": self.bos is not None and self.bos is not False, "eos": self.eos is not None, "fim": has_fim}
        for key in (key for key, is_given in given.items() if is_given and self.objective == "mlm"):
            raise RecipeError(f"`{key}` is for `objective: causal`. Remove it: MLM text gets CLS and SEP.")
        if has_fim and min(self.seq_lengths.values()) < LEAST_FOR_FIM:
            raise RecipeError(f"`fim` adds three tokens to a document. Use a `seq_length` of {LEAST_FOR_FIM} or more.")

    def _check_phases(self) -> None:
        names = list({each.name: 0 for source in self.sources_of("train") for each in source.lineage()})
        last = 0
        for number, phase in enumerate(self.phases):
            where = f"phases[{number}]"
            if phase.from_row <= last:
                raise refuse(f"{where}.from_row", phase.from_row, f"List the phases in order: use more than {last}.")
            if (phase.weights or phase.seq_length) and phase.from_row % self.bucket_run:
                remedy = f"Use a multiple of `image.bucket_run`: {nearest_multiples(phase.from_row, self.bucket_run)}."
                raise refuse(f"{where}.from_row", phase.from_row, remedy)
            for name in (name for name, _ in phase.weights if name not in names):
                raise RecipeError(
                    f"`{where}.weights` names {shown(name)}, which is no training source or group."
                    f"{suggestion(name, names)} List it under `sources`, with `weight: 0` if it joins later. "
                    f"Known: {', '.join(names)}."
                )
            last = phase.from_row

    def _check_media(self) -> None:
        for source in self.sources:
            for kind in KINDS:
                if getattr(source, kind) and getattr(self, kind) is None and not self.processor:
                    raise RecipeError(
                        f"Source {source.name!r} has `{kind}`, but the recipe has no `{kind}` section. Add one."
                    )
            if source.text and source.messages:
                raise RecipeError(f"Source {source.name!r} has both `text` and `messages`. Keep one.")
        if self.video and self.image and self.image.buckets:
            raise RecipeError("`video` goes only with an `image` section that has no `buckets`. Remove them.")
        if self.processor_kwargs and not self._processors():
            raise RecipeError("The recipe has `processor_kwargs`, but no `processor`. Name one.")
        if self.processor and len(set(self._processors())) > 1:
            raise RecipeError("The recipe has a `processor`, and a section names another. Keep one.")
        if self.image and not self.processor:
            self.image.check_alone()
        if self.video and not self.processor:
            self.video.check_alone(self.image)
        for tokens in [self.image.tokens, *(bucket.tokens for bucket in self.image.buckets)] if self.image else []:
            if tokens and tokens > (length := min(self.seq_lengths.values())):
                raise RecipeError(
                    f"`image.tokens` ({tokens}) is more placeholders than `seq_length` ({length}) holds. "
                    "Raise `seq_length`."
                )

    def _processors(self) -> list[str]:
        return [name for each in (self, self.image, self.video, self.audio) if each and (name := each.processor)]

    @property
    def has_media(self) -> bool:
        return bool(self.processor or self.image or self.video or self.audio)

    @property
    def links_documents(self) -> bool:
        """Whether a document's last token is trained to predict the next document's first, unless it is `eod_id`."""
        return not self.eod_mask_loss or self.eod_id is not None

    @property
    def buckets(self) -> tuple[Bucket, ...]:
        """Those of pictures, or of video."""
        return next((each.buckets for each in (self.image, self.video) if each and each.buckets), ())

    @property
    def settled_packing(self) -> str:
        if self.packing != "auto":
            return self.packing
        return "best_fit" if self.layout == "thd" else "none"

    @property
    def bucket_run(self) -> int:
        """So many rows at a time come from one bucket."""
        return next((each.bucket_run for each in (self.image, self.video) if each and each.buckets), 1)

    @property
    def seq_lengths(self) -> dict[int, int]:
        """By the row of the training stream from which each holds."""
        found = {0: self.seq_length}
        for phase in self.phases:
            if phase.seq_length and phase.seq_length != found[max(found)]:
                found[phase.from_row] = phase.seq_length
        return found

    def seq_length_at(self, row: int) -> int:
        lengths = self.seq_lengths
        return lengths[max(start for start in lengths if start <= row)]

    def with_seq_length(self, seq_length: int) -> "Recipe":
        """With that length for every row, as for validating a run whose phases have changed it."""
        phases = tuple(replace(phase, seq_length=None) for phase in self.phases)
        return replace(self, seq_length=seq_length, phases=phases)

    def with_align(self, align: int) -> "Recipe":
        return replace(self, align=align)

    def sources_of(self, split: str) -> list[Source]:
        """The sources that may have documents in a split."""
        divided = split == "train" or getattr(self.split, split) > 0
        return [source for source in self.sources if source.split == split or (divided and source.split is None)]

    def blends(self, split: str, sources: Sequence[Source] | None = None) -> list[Blend]:
        """Only the training stream has phases. `sources` are the split's, if more is known of them."""
        lineages = [source.lineage() for source in sources or self.sources_of(split)]
        weights = dict(each for lineage in lineages for each in lineage)
        changes = [(phase.from_row, phase.weights) for phase in self.phases if phase.weights and split == "train"]
        found = []
        for row, changed in [(0, ()), *changes]:
            weights |= {name: weight for name, weight in changed if name in weights}
            used = (lineage for lineage in lineages if all(weights[each.name] != 0 for each in lineage))
            found.append((row, {each.name: weights[each.name] for lineage in used for each in lineage}))
        return found

    def retires(self, source: Source) -> bool:
        """Whether it is trained on, but not to the end."""
        used = [bool(weights) for _, weights in self.blends("train", [source])]
        return source.split in (None, "train") and any(used) and (not used[-1] or source.max_epochs is not None)

    def index_spec(self) -> IndexSpec:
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
            max_bad=self.max_bad,
        )

    def plan_spec(self, split: str, align: int, once: bool = False) -> PlanSpec:
        return PlanSpec(
            split=split,
            held_out=self.split,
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
    below = value // multiple * multiple
    return f"{below} or {below + multiple}" if below else str(multiple)
