"""Has a Transformers processor make the tensors of a micro-batch. Probes show how it must be called."""

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import DataError
from ..formats.records import Bad
from .base import TIED, Measure, MediaItem, Pattern, Tensors
from .processed import Processed, ProcessedImages
from .processor import Medium, Output, Processor, Unsupported, quiet
from .rope import Rope, rope_of
from .twins import Patches, twin_of

TEXT = ("input_ids", "attention_mask", "video_metadata")
TYPE_IDS = ("token_type_ids", "mm_token_type_ids")
Item = tuple[Any, MediaItem]
"""With its modality."""


class Processing:
    def __init__(self, processor: Processor, wanted: Sequence[Processed], optional: Sequence[str]) -> None:
        """The kinds of media that are `optional` are left out if the processor fails on them."""
        self.processor, self.modalities = processor, list[Processed]()
        self._probes: dict[str, list[Output]] = {}
        self._types: dict[str, tuple[int, dict[int, int]]] = {}
        """For each kind of type ids: that of text, and that of each id within media."""
        self._batched: set[str] = set()
        """The kinds of which it takes samples of different sizes in one call."""
        faults = []
        with quiet():
            for modality in wanted:
                try:
                    self._learn(modality)
                except Unsupported as fault:
                    faults.append(f"{processor.name} cannot be used for {modality.name}: {fault}.")
                    if modality.name not in optional:
                        self.modalities.clear()
                        break
            if not self.modalities:
                raise Unsupported(f"{faults[-1 if len(faults) == 1 else 0]} See docs/processors.md for what works.")
            self._names = {kind: set(_of_media(outputs[0])) for kind, outputs in self._probes.items()}
            self._ties = self._has_ties()
            self._mixes = self._can_mix()
            images = next((each for each in self.modalities if isinstance(each, ProcessedImages)), None)
            if images:
                images.twin = twin_of(processor, self._ties)
            self._twin = images and images.twin
        self.rope: Rope | None = rope_of(processor)
        if self.rope and images and isinstance(self._twin, Patches):
            self.rope.learn(self._probes["image"], images.token_id, self._twin.patches[1])
        ids = next(iter(self._probes.values()))[0].tensors.get("input_ids")
        self.adds_bos = ids is not None and int(ids[0, 0]) == getattr(processor.tokenizer, "bos_token_id", None)

    def _learn(self, modality: Processed) -> None:
        processor = self.processor
        forms = list(itertools.product((False, True), (True, False))) if modality.name == "image" else []
        for form in forms or [(processor.needs_pillow, processor.nests)]:
            processor.needs_pillow, processor.nests = form
            try:
                outputs = modality.learn()
                break
            except (Unsupported, MemoryError):
                raise
            except Exception as error:
                cause = f"it raises {type(error).__name__} on a blank ({error})"
        else:
            raise Unsupported(cause)
        if modality.mark:
            self._learn_types(modality, outputs)
            try:
                brief = processor.run([[modality.stub(modality.probes[0], "cpu")]])
                processor.needs_ids |= not _are_same(_of_media(brief), _of_media(outputs[0]))
            except Exception:
                processor.needs_ids = True
        if modality.name != "video":  # few can stack videos of different lengths
            with contextlib.suppress(Exception):
                processor.run([[modality.stub(shape, "cpu")] for shape in modality.probes])
                self._batched.add(modality.name)
        modality.processing, self._probes[modality.name] = self, outputs
        self.modalities.append(modality)

    def _learn_types(self, modality: Processed, outputs: list[Output]) -> None:
        for output in outputs:
            ids = output.tensors["input_ids"]
            own = set(modality.pattern_of(output).ids.tolist())
            for name, value in output.tensors.items():
                if name in TYPE_IDS:
                    _, known = self._types.setdefault(name, (int(value[0, -1]), {}))
                    known |= {a: b for a, b in zip(ids[0].tolist(), value[0].tolist(), strict=True) if a in own}
                elif name not in TEXT and all(_is_like_ids(each, name) for each in outputs):
                    raise Unsupported(f"its `{name}` has an entry for each token, and cannot be packed")

    def _has_ties(self) -> bool:
        """Whether a picture's tokens depend on the others of its sample, as LLaVA-OneVision's do."""
        images = self.modalities[0]
        if not isinstance(images, ProcessedImages) or not images.mark:
            return False
        try:
            together = images.ask(images.probes[:2]).texts[0]
        except Exception:  # then a sample with several is bad, and says why
            return True
        return together != [output.texts[0][0] for output in self._probes["image"][:2]]

    def _can_mix(self) -> bool:
        """SmolVLM's video takes the place of its pictures, without a word."""
        if not (shared := self._names.get("image", set()) & self._names.get("video", set())):
            return True
        alone = [self._probes[kind][0].tensors for kind in ("image", "video")]
        try:
            both = self.processor.run([[each.stub(each.probes[0], "cpu") for each in self.modalities[:2]]]).tensors
            return all(both[name].numel() >= sum(each[name].numel() for each in alone) for name in shared)
        except Exception:
            return False

    def tokens(self) -> dict[str, int]:
        """Those that it wrote for the probes."""
        found = (
            modality.pattern_of(each).ids
            for modality in self.modalities
            for each in self._probes[modality.name]
            if modality.mark
        )
        ids = sorted({number for each in found for number in each.tolist()})
        return {self.processor.inner.tokenizer.convert_ids_to_tokens(number): number for number in ids}

    def together(self, media: Sequence[tuple[Any, Measure]], *, as_one: bool) -> dict[int, tuple[Measure, Pattern]]:
        """Those of a document's media that change in each other's company, if it is given `as_one` sample."""
        places = [place for place, (modality, _) in enumerate(media) if modality.name == "image"]
        if places and not self._mixes and any(modality.name == "video" for modality, _ in media):
            raise Bad("it has both pictures and video, which this processor cannot take in one sample")
        if not (self._ties and as_one and len(places) > 1):
            return {}
        images, measures = media[places[0]][0], [media[place][1] for place in places]
        patterns = map(images.pattern_of_text, images.ask(list(map(images.shape_of, measures))).texts[0])
        return {
            place: (measure._replace(tokens=len(pattern.ids), bucket=TIED), pattern)
            for place, measure, pattern in zip(places, measures, patterns, strict=True)
        }

    def load(self, documents: Sequence[Sequence[Item]]) -> Tensors:
        samples = [sample for document in documents for sample in self._samples_of(document)]
        kinds = {modality.name for sample in samples for modality, _ in sample}
        empty = dict(self._empty)
        if not kinds:
            return empty
        if any(self._names[a] & self._names[b] for a, b in itertools.combinations(kinds, 2)):
            return empty | self._joined([self._run([self._decoded(sample)], [sample]) for sample in samples])
        for kind in sorted(kinds):
            own = [found for sample in samples if (found := [item for item in sample if item[0].name == kind])]
            empty |= self._of_one_kind(kind, own)
        return empty

    def _of_one_kind(self, kind: str, samples: list[list[Item]]) -> Tensors:
        decoded = list(map(self._decoded, samples))
        if kind == "image" and self._twin and self._twin.takes(decoded):
            return self._twin.load(decoded)
        if kind not in self._batched and not any(item.measure.bucket == TIED for each in samples for _, item in each):
            pairs = (pair for both in zip(decoded, samples, strict=True) for pair in zip(*both, strict=True))
            return self._joined([self._run([[medium]], [[item]]) for medium, item in pairs])
        return self._run(decoded, samples)

    def _samples_of(self, document: Sequence[Item]) -> list[list[Item]]:
        if self._ties and not any(item.measure.bucket == TIED for _, item in document):
            return [[item] for item in document]
        return [list(document)]

    @staticmethod
    def _decoded(sample: Sequence[Item]) -> list[Medium]:
        return [modality.decode_or_blank(item) for modality, item in sample]

    def _run(self, decoded: list[list[Medium]], samples: Sequence[Sequence[Item]]) -> Tensors:
        items = [item for sample in samples for item in sample]
        try:
            output = self.processor.run(decoded, sampled=True)
        except MemoryError:
            raise
        except Exception as error:
            raise DataError(
                f"{self.processor.name} raised {type(error).__name__} ({error}) for a micro-batch with "
                f"{'; '.join(item.describe() for _, item in items[:8])}. Exclude the document that it cannot take."
            ) from error
        for (modality, item), text in zip(items, itertools.chain(*output.texts), strict=False):
            made = len(modality.pattern_of_text(text).ids)
            if made != item.measure.tokens and modality.name != "video":  # a blank video has other times
                raise DataError(
                    f"{item.describe()} has {item.measure.tokens} tokens in the index, but {self.processor.name} now "
                    f"makes {made}. Use the Transformers that indexed it, or index it again in a new `index_dir`."
                )
        return _of_media(output)

    def _joined(self, parts: list[Tensors]) -> dict[str, Any]:
        joined: dict[str, Any] = {}
        for name in dict.fromkeys(itertools.chain(*parts)):
            values = [part[name] for part in parts if name in part]
            shapes = {getattr(value, "shape", (0, None))[1:] for value in values}
            if len(shapes) > 1 and name in self._padded:
                most = np.max([each.shape[1:] for each in values], 0)
                gaps = [[n for gap in (most - each.shape[1:])[::-1] for n in (0, int(gap))] for each in values]
                values = list(map(torch.nn.functional.pad, values, gaps))
            elif len(shapes) > 1 or (None,) in shapes:
                joined[name] = [each for value in values for each in value]
                continue
            joined[name] = values[0] if len(values) == 1 else torch.cat(values)
        return joined

    @functools.cached_property
    def _padded(self) -> set[str]:
        """The tensors that the processor itself pads to the largest sample's size."""
        shapes = {
            (name, value.shape[1:])
            for kind in self._batched
            for output in self._probes[kind]
            for name, value in _of_media(output).items()
            if isinstance(value, torch.Tensor)
        }
        return {name for name, shape in shapes if any(name == other and shape != each for other, each in shapes)}

    @functools.cached_property
    def _empty(self) -> dict[str, Any]:
        found = (each for outputs in self._probes.values() for each in _of_media(outputs[0]).items())
        return {name: value.new_empty(0, *value.shape[1:]) for name, value in found if getattr(value, "ndim", 0)}

    def type_ids(self, slots: int, media: Sequence[tuple[int, NDArray[Any]]]) -> Tensors:
        """`media` has the first slot and the ids of each item."""
        found = {}
        for name, (of_text, known) in self._types.items():
            types = np.full(slots, of_text, np.int8)
            for first, ids in media:
                for token in (token for token, kind in known.items() if kind != of_text):
                    types[first : first + len(ids)][ids == token] = known[token]
            found[name] = torch.from_numpy(types)
        return found


def _of_media(output: Output) -> dict[str, Any]:
    return {name: value for name, value in output.tensors.items() if name not in (*TEXT, *TYPE_IDS)}


def _is_like_ids(output: Output, name: str) -> bool:
    return bool(getattr(output.tensors.get(name), "shape", ())[:2] == output.tensors["input_ids"].shape)


def _are_same(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    try:
        torch.testing.assert_close(one, other, rtol=0, atol=0)
    except (AssertionError, TypeError):
        return False
    return True
