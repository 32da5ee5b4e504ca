"""This module has a Transformers processor make the tensors of a micro-batch."""

import contextlib
import copy
import functools
import itertools
import json
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...errors import DataError, RecipeError
from ...formats.records import Bad, Blob
from ..base import (
    TIED,
    Measure,
    MediaItem,
    Modality,
    ModalityGroup,
    Pattern,
    Tensors,
    TokenLayout,
    items_of,
)
from .fast_paths import CompactPath, find_fast_path
from .joining import Unjoinable, joined
from .keywords import Keywords
from .modalities import AnyModality, ProcessorImages, outlines_of, own_modality
from .probes import Behaviour, Company, check_budget_has_effect, probe, probe_mixing
from .processor import TYPE_ID_FEATURES, Features, Medium, Processor, Unsupported, quiet
from .rope import find_rope
from .sounds import ProcessorSounds
from .token_types import TokenTypes
from .videos import ProcessorVideos

MAX_ITEMS_IN_MESSAGE = 8


class _Decoded(NamedTuple):
    """A _Decoded is an item of a micro-batch, with what the processor gets for it."""

    item: MediaItem
    medium: Medium


class ProcessorGroup(ModalityGroup):
    """A ProcessorGroup holds the modalities of one processor, and calls it for their items.

    A source with `processor_kwargs` of its own has another group behind this one, which loads that source's items.
    """

    def __init__(
        self,
        processor: Processor,
        wanted: Sequence[AnyModality],
        optional: Sequence[str],
        group_with: Callable[[Keywords], "ProcessorGroup"],
    ) -> None:
        """Probes the processor. If it fails on a kind that is `optional`, only a record that has one is refused.

        `group_with` makes the same group with other keywords.
        """
        self.processor = processor
        self.modalities: dict[str, AnyModality] = {}
        self._behaviours: dict[str, Behaviour] = {}
        self._token_types: dict[str, TokenTypes] = {}
        self._unmixable: list[tuple[str, str]] = []
        self._group_with = group_with
        self._groups_of_sources: dict[str, ProcessorGroup] = {}
        self._lock = threading.Lock()

        self._rope = find_rope(processor)
        with quiet():
            self._add_modalities(wanted, optional)
            self._probe_pairs_of_kinds()
            self._fast_paths = self._find_fast_paths()
        self._joints = {name: joint for each in self._behaviours.values() for name, joint in each.joints.items()}
        self._connect_video()
        first_ids = next(iter(self._behaviours.values())).outputs[0].features.get("input_ids")
        self.adds_bos = first_ids is not None and int(first_ids[0, 0]) == processor.tokenizer.bos_token_id

    # Probing

    def _add_modalities(self, wanted: Sequence[AnyModality], optional: Sequence[str]) -> None:
        """Probes each modality. Raises Unsupported if a required one fails, or all do."""
        refusals = []
        for modality in wanted:
            modality.group = modality.own_group = self
            convention = self.processor.convention
            try:
                self._add_modality(modality)
            except Unsupported as fault:
                self.processor.convention = convention
                refusals.append(f"{self.processor.name} cannot be used for {modality.name}: {fault}.")
                if modality.name not in optional:
                    raise Unsupported(refusals[-1]) from None
                if modality.refuse(refusals[-1]):
                    self.modalities[modality.name] = modality
        if not self._behaviours:
            raise Unsupported(refusals[0])

    def _add_modality(self, modality: AnyModality) -> None:
        behaviour = probe(modality)
        for output in behaviour.outputs:
            for name in output.features.keys() & TYPE_ID_FEATURES:
                types = self._token_types.setdefault(name, TokenTypes(self.processor, name))
                types.learn(modality.name, output, modality.pattern_of(output).ids)
        if self._rope:
            self._rope.learn(modality, behaviour.outputs)
        self._behaviours[modality.name] = behaviour
        self.modalities[modality.name] = modality

    def _probe_pairs_of_kinds(self) -> None:
        for kinds in itertools.combinations(self._behaviours, 2):
            behaviours = [self._behaviours[kind] for kind in kinds]
            company = probe_mixing([self.modalities[kind] for kind in kinds], behaviours)
            if company is None:
                self._unmixable.append(kinds)
            for behaviour in behaviours:
                if company is Company.NUMBERED and behaviour.company is Company.IGNORED:
                    behaviour.company = company

    def _find_fast_paths(self) -> dict[str, CompactPath]:
        """Returns the fast paths that match the processor, by the names of the compact tiles that they finish."""
        paths: dict[str, CompactPath] = {}
        images, videos = self.modalities.get("image"), self.modalities.get("video")
        of_pictures = None
        if "image" in self._behaviours and isinstance(images, ProcessorImages):
            is_tied = self._behaviours["image"].company is Company.TIED
            of_pictures = images.fast_path = find_fast_path(self.processor, is_tied)
        if of_pictures:
            paths[of_pictures.compact_name] = of_pictures
        if "video" in self._behaviours and isinstance(videos, ProcessorVideos):
            videos.find_fast_path(self._behaviours["video"], of_pictures)
            if videos.fast_path:
                paths.setdefault(videos.fast_path.compact_name, videos.fast_path)
        return paths

    def _connect_video(self) -> None:
        """Gives videos their sound if the model hears it, and refuses them if their positions would be a guess."""
        videos = self.modalities.get("video")
        sounds = self.modalities.get("audio")
        if "video" not in self._behaviours or not isinstance(videos, ProcessorVideos):
            return
        if self.processor.hears and "audio" in self._behaviours and isinstance(sounds, ProcessorSounds):
            videos.hear_with(sounds)
            if self._behaviours["audio"].company is Company.TIED:
                self._behaviours["video"].company = Company.TIED
        if self._rope and not self._rope.can_place_video:
            videos.refusal = (
                f"{self.processor.name} has no config.json, on which the positions of a video depend. "
                "Put the model's config.json beside it."
            )

    def check_budget(self, given: Keywords) -> None:
        """Refuses a limit among some of the group's keywords that has no effect."""
        with quiet():
            check_budget_has_effect(self.processor, [self.modalities[kind] for kind in self._behaviours], given)

    def written_tokens(self) -> dict[str, int]:
        """Returns the tokens that the processor wrote for the probes, with their ids."""
        ids: set[int] = set()
        for kind, behaviour in self._behaviours.items():
            if self.modalities[kind].mark:
                for output in behaviour.outputs:
                    ids.update(self.modalities[kind].pattern_of(output).ids.tolist())
        return {self.processor.tokenizer.convert_ids_to_tokens(token_id): token_id for token_id in sorted(ids)}

    def for_keywords(self, keywords: Keywords) -> "ProcessorGroup":
        """Returns the group for a source whose own `processor_kwargs` are these."""
        key = json.dumps(keywords, sort_keys=True)
        with self._lock:
            if key not in self._groups_of_sources:
                table = self.processor.keyword_table
                table.check(keywords, self.processor.name)
                group = self._group_with(table.overridden(self.processor.options, keywords))
                group.check_budget(keywords)
                self._adopt(group)
                self._groups_of_sources[key] = group
            return self._groups_of_sources[key]

    def _adopt(self, group: "ProcessorGroup") -> None:
        """Makes a source's group part of this one. Refuses it if their items cannot share a micro-batch."""
        for kind in group._behaviours.keys() - self._behaviours.keys():
            raise RecipeError(
                f"{self.processor.name} takes {kind} only with a source's `processor_kwargs`. Give them to the recipe."
            )
        for kind in group._behaviours:
            features = [each._behaviours[kind].outputs[0].media_features() for each in (self, group)]
            try:
                joined(features, self._joints)
            except Unjoinable as error:
                raise RecipeError(
                    f"A source's `processor_kwargs` give its {kind} a size that cannot share a micro-batch with the "
                    f"recipe's under {self.processor.name}: {error}. Give the recipe and its sources one size."
                ) from None
        for modality in group.modalities.values():
            modality.group = self

    # Indexing

    def measure_together(
        self, media: Sequence[tuple[Modality, Measure, Blob]], *, as_one: bool
    ) -> dict[int, tuple[Measure, Pattern]]:
        group = _group_of(media[0][0])
        kinds = {modality.name for modality, _, _ in media}
        for pair in group._unmixable:
            if kinds.issuperset(pair):
                both = " and ".join(pair).replace("image", "pictures")
                raise Bad(f"it has both {both}, which this processor cannot take in one sample")

        changing = (Company.NUMBERED, Company.TIED) if as_one else (Company.NUMBERED,)
        companies = [group._behaviours[modality.name].company for modality, _, _ in media]
        indices = [index for index, company in enumerate(companies) if company in changing]
        if len(indices) < 2:
            return {}
        modalities = [own_modality(media[index][0]) for index in indices]
        blanks = [each.blank_for(*media[index][1:]) for each, index in zip(modalities, indices, strict=True)]
        expansions = modalities[0].ask_about(blanks, is_sampled=True).expansions[0]
        patterns = [each.pattern_of_expansion(text) for each, text in zip(modalities, expansions, strict=True)]
        measures = [media[index][1] for index in indices]
        tokens = [len(pattern.ids) for pattern in patterns]
        has_changed = tokens != [measure.tokens for measure in measures]
        changes = {}
        for index, measure, pattern in zip(indices, measures, patterns, strict=True):
            # A picture's tensors may change though its tokens do not.
            is_tied = companies[index] is Company.TIED and (has_changed or media[index][0].name == "image")
            changes[index] = measure._replace(tokens=len(pattern.ids), bucket=TIED if is_tied else 0), pattern
        return changes

    # Loading

    def load(self, items: Sequence[MediaItem]) -> Tensors:
        runs = itertools.groupby(items, lambda item: _group_of(item.modality))
        try:
            calls = [(group, features) for group, run in runs for features in group._load_own(list(run))]
            is_compact = self._can_finish(calls)
            features = joined([each if is_compact else group._finished(each) for group, each in calls], self._joints)
        except Unjoinable as error:
            raise DataError(
                f"{self.processor.name} cannot put {_described(items)} in one micro-batch: {error}. "
                "Give them one size, for example with `video.frames`."
            ) from None
        return {**self._empty_tensors, **features}

    def check(self, items: Sequence[MediaItem]) -> None:
        for modality in dict.fromkeys(item.modality for item in items):
            own_modality(modality).check([item for item in items if item.modality is modality])

    def outline(self, items: Sequence[MediaItem]) -> Tensors:
        outlines = [outline for own in _by_document(items).values() for outline in outlines_of(own)]
        return {**self._empty_tensors, **joined(outlines, self._joints)}

    def _can_finish(self, calls: Sequence[tuple["ProcessorGroup", Features]]) -> bool:
        """Returns whether the calls' compact tiles can be joined, and then be finished by this group's fast paths."""
        forms: dict[str, set[str]] = {}  # The names under which each of the processor's tensors has come.
        for group, features in calls:
            for name in features:
                path, own_path = group._fast_paths.get(name), self._fast_paths.get(name)
                if path and not (own_path and own_path.finish_key() == path.finish_key()):
                    return False
                forms.setdefault(path.name if path else name, set()).add(name)
        return all(len(names) == 1 for names in forms.values())

    def _finished(self, features: Features) -> Features:
        for name, path in self._fast_paths.items():
            features = path.finish(features) if name in features else features
        return features

    def _load_own(self, items: Sequence[MediaItem]) -> list[Features]:
        """Returns the tensors of items that were measured with this group's keywords, in parts to be joined."""
        samples = self._samples_of(items)
        names = [self._behaviours[kind].feature_names for kind in _kinds_in(items)]
        if not any(one & other for one, other in itertools.combinations(names, 2)):
            return [self._load_by_kind(samples)]

        # Two kinds share a tensor, whose rows must stay in the order of the samples.
        return [
            self._load_by_kind([sample]) if len(_kinds_in(sample)) == 1 else self._run(self._decode([sample]))
            for sample in samples
        ]

    def _load_by_kind(self, samples: list[list[MediaItem]]) -> Features:
        """Returns the tensors of samples in which each kind of media has tensors of its own."""
        pictures = _with_kinds(samples, {"image"})
        features = self._load_pictures(pictures) if pictures else {}
        videos = [item for sample in _with_kinds(samples, {"video"}) for item in sample]
        paints = all(self._videos.can_paint(item) for item in videos)
        others = self._decode(_with_kinds(samples, {"video", "audio"}), paints)
        is_heard = any(each.medium.sound is not None for sample in others for each in sample)
        # The sounds of videos lie among the others.
        for of_call in [{"video", "audio"}] if is_heard else [{"video"}, {"audio"}]:
            parts = [[each for each in sample if each.medium.kind in of_call] for sample in others]
            if any(parts):
                features.update(self._load_samples(of_call, [part for part in parts if part]))
        return features

    def _samples_of(self, items: Sequence[MediaItem]) -> list[list[MediaItem]]:
        """Groups the items into the samples that the processor gets, in the way in which they were measured."""
        samples = []
        for of_document in _by_document(items).values():
            has_pictures = any(item.modality.name == "image" for item in of_document)
            could_be_tied = has_pictures and self._behaviours["image"].company is Company.TIED
            if could_be_tied and not any(item.measure.bucket == TIED for item in of_document):
                samples += [[item] for item in of_document]
            else:
                samples.append(of_document)
        return samples

    def _decode(self, samples: list[list[MediaItem]], paints: bool = False) -> list[list[_Decoded]]:
        """Decodes the samples' items, with a blank for each that fails. With `paints`, videos become tiles at once."""
        items = [item for sample in samples for item in sample]
        media = {
            kind: iter(self.modalities[kind].decode_all(items_of(self.modalities[kind], items), paints))
            for kind in sorted(_kinds_in(items))
        }
        return [[_Decoded(item, next(media[item.modality.name])) for item in sample] for sample in samples]

    def _load_pictures(self, samples: list[list[MediaItem]]) -> Features:
        images = self.modalities["image"]
        assert isinstance(images, ProcessorImages)
        path = images.fast_path
        if not path or not path.accepts([[images.shape_of(item.measure) for item in sample] for sample in samples]):
            return self._load_samples({"image"}, self._decode(samples))
        if any(images.is_augmented(item) for sample in samples for item in sample):
            return path.load(_media_in(self._decode(samples)))
        return path.load_items(samples, images.decode_item)

    def _load_samples(self, kinds: set[str], samples: list[list[_Decoded]]) -> Features:
        """Returns the tensors of samples that have these kinds of media, in as few calls as the processor allows."""
        decoded = [each for sample in samples for each in sample]
        if kinds == {"video"} and all(each.medium.tiles and each.item.measure.bucket != TIED for each in decoded):
            return self._recall(decoded)

        apart = []
        for sample in samples:
            is_tied = any(each.item.measure.bucket == TIED for each in sample)
            apart += [sample] if is_tied else [[each] for each in sample]
        if len(apart) > 1 and all(self._behaviours[kind].is_batched for kind in kinds):
            # If that fails or changes an item's tokens, a call for each item either works or shows which is at fault.
            with contextlib.suppress(DataError):
                return self._run(samples)
        return joined([self._run([sample]) for sample in apart], self._joints)

    def _run(self, samples: list[list[_Decoded]]) -> Features:
        """Calls the processor once, and checks that it makes as many tokens for each item as the index has."""
        decoded = [each for sample in samples for each in sample]
        try:
            output = self.processor.run(_media_in(samples), is_sampled=True)
        except MemoryError:
            raise
        except Exception as error:
            raise DataError(
                f"{self.processor.name} raised {type(error).__name__} ({error}) for a micro-batch with "
                f"{_described([each.item for each in decoded])}. Exclude the document that it cannot take."
            ) from error

        # An image processor without a tokenizer gives no expansions.
        for each, expansion in zip(decoded, itertools.chain(*output.expansions), strict=False):
            self._check_tokens(each, self.modalities[each.medium.kind].pattern_of_expansion(expansion))
        return self._with_tiles([output.media_features()], decoded)

    def _recall(self, decoded: list[_Decoded]) -> Features:
        """Does as `_run` for silent videos that a fast path has resized, about which the processor has been asked."""
        calls = []
        for each in decoded:
            features, pattern = self._videos.answer_for(each.item)
            self._check_tokens(each, pattern)
            calls.append(copy.deepcopy(features))  # The trainer may change a batch in place.
        return self._with_tiles(calls, decoded)

    def _check_tokens(self, decoded: _Decoded, pattern: Pattern) -> None:
        item, medium = decoded
        # An item's number may be another in its row, and the silence of a blank video may be a token longer.
        if self._behaviours[medium.kind].company is Company.NUMBERED or medium.is_stand_in:
            return
        if len(pattern.ids) != item.measure.tokens:
            raise DataError(
                f"{item.describe()} has {item.measure.tokens} tokens in the index, but {self.processor.name} now "
                f"makes {len(pattern.ids)}. Use the Transformers that indexed it, or index it again in a new "
                "`index_dir`."
            )

    def _with_tiles(self, calls: list[Features], decoded: list[_Decoded]) -> Features:
        """Joins the features of some calls, with the tiles of any videos that the fast path has resized."""
        tiles = [medium.tiles for _, medium in decoded if medium.tiles]
        if not tiles:
            return joined(calls, self._joints)
        assert self._videos.fast_path
        return self._videos.fast_path.with_tiles(calls, tiles)

    @property
    def _videos(self) -> ProcessorVideos:
        videos = self.modalities["video"]
        assert isinstance(videos, ProcessorVideos)
        return videos

    @functools.cached_property
    def _empty_tensors(self) -> Tensors:
        """The processor's tensors with no rows, so that every micro-batch has the same names."""
        empty = {}
        for behaviour in self._behaviours.values():
            for name, value in (each for output in behaviour.outputs for each in output.media_features().items()):
                if getattr(value, "ndim", 0) and name not in empty:
                    empty[name] = value.new_empty(0, *value.shape[1:])
        return empty

    def token_tensors(self, items: Sequence[MediaItem], layout: TokenLayout) -> Tensors:
        type_ids = {name: types.tensor(items, layout) for name, types in self._token_types.items()}
        if self._rope is None:
            return type_ids
        positions = self._rope.positions(_by_document(items), layout, type_ids)
        return {**type_ids, "mrope_position_ids": positions}


def _group_of(modality: Modality) -> ProcessorGroup:
    """Returns the group that has the keywords of a modality's source."""
    group = own_modality(modality).own_group
    assert isinstance(group, ProcessorGroup)
    return group


def _by_document(items: Sequence[MediaItem]) -> dict[int, list[MediaItem]]:
    return {document: list(own) for document, own in itertools.groupby(items, lambda item: item.document)}


def _kinds_in(items: Sequence[MediaItem]) -> set[str]:
    return {item.modality.name for item in items}


def _with_kinds(samples: list[list[MediaItem]], kinds: set[str]) -> list[list[MediaItem]]:
    """Returns the samples that have some of these kinds of media, without their other items."""
    parts = [[item for item in sample if item.modality.name in kinds] for sample in samples]
    return [part for part in parts if part]


def _media_in(samples: list[list[_Decoded]]) -> list[list[Medium]]:
    return [[each.medium for each in sample] for sample in samples]


def _described(items: Sequence[MediaItem]) -> str:
    return "; ".join(item.describe() for item in items[:MAX_ITEMS_IN_MESSAGE])
