"""This module finds out how a processor behaves, by running it at the start on a few items of noise: the probes.

No family is known by its name. Rows are made from one call for each item at indexing, and from one for many items in
training. The probes show whether that gives what the processor gives for a whole sample. If not, it is refused.
"""

import enum
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from ...errors import RecipeError
from ...formats.records import Bad
from ..budget import KEYWORD_GROUPS
from .joining import Joint, Unjoinable, find_joint, joined
from .keywords import Keywords
from .modalities import AnyModality
from .processor import TEXT_FEATURES, TYPE_ID_FEATURES, Medium, Output, Processor, Unsupported, are_equal

BUDGET_KEYWORD = re.compile(r"(.*_)?(min|max|num)_.*(pixels|frames|patches|tokens|crops|tiles|slice_nums)|fps")
"""A keyword of such a name must change the size of what the processor makes."""


class Company(enum.Enum):
    """Company says how the other items of its sample change what stands for an item."""

    IGNORED = enum.auto()
    NUMBERED = enum.auto()
    """The item keeps its placeholders, but the text around them changes, as with MiniCPM-V's "<image_id>1"."""
    TIED = enum.auto()
    """The item's placeholders and tensors change, as with LLaVA-OneVision, which tiles only a lone picture."""


@dataclass
class Behaviour:
    """A Behaviour is what the probes have shown about one kind of media."""

    probes: list[Medium]
    """The probes, each with only the frames that the processor chose."""
    outputs: list[Output]
    """The output for each probe as a sample of its own."""
    company: Company = Company.IGNORED
    is_batched: bool = False
    """Whether one call takes samples of different sizes, and is worth trying for a whole micro-batch."""
    joints: dict[str, Joint | None] = field(default_factory=dict)

    @property
    def feature_names(self) -> set[str]:
        return {name for output in self.outputs for name in output.media_features()}


def probe(modality: AnyModality) -> Behaviour:
    """Returns how the processor behaves for a kind of media. Raises Unsupported if rows cannot reproduce that."""
    media = modality.probe_media()
    outputs = _find_calling_convention(modality, media)
    behaviour = Behaviour([medium.sampled() for medium in media], outputs)
    if modality.mark:
        for output in behaviour.outputs:
            _check_ids(modality, output)
        _check_features(behaviour.outputs)
        for token in modality.processor.replaced_template_tokens(media[0]):
            raise Unsupported(f"it replaces the {token} that its chat template writes. Use a template without it")
    _check_call_in_training(modality, media[0], behaviour.outputs[0])
    if modality.mark:
        modality.learn_from(behaviour.outputs)
    batch = _try(modality.processor, [[medium] for medium in behaviour.probes], is_sampled=True)
    if batch:
        behaviour.is_batched = True
        behaviour.joints = _find_joints(behaviour.outputs, batch)
    if modality.mark:
        behaviour.company = _probe_company(modality, behaviour)
    if batch and behaviour.company is Company.NUMBERED:  # Training cannot check these against the index.
        behaviour.is_batched = batch.expansions == [output.expansions[0] for output in behaviour.outputs]
    return behaviour


def _find_calling_convention(modality: AnyModality, media: Sequence[Medium]) -> list[Output]:
    """Returns the outputs for the probes. Each way to pass them is tried in turn, until one works."""
    processor = modality.processor
    causes = []
    for convention in processor.convention.alternatives(modality.name):
        processor.convention = convention
        try:
            return [processor.run([[medium]], with_ids=True) for medium in media]
        except (Unsupported, MemoryError):
            raise
        except Exception as error:
            causes.append(f"it raises {type(error).__name__} ({error})")
    raise Unsupported(causes[-1])


def _check_ids(modality: AnyModality, output: Output) -> None:
    """Refuses a processor whose ids are anything but the tokens of its expanded text."""
    ids = output.features["input_ids"]
    if len(ids) != 1:
        raise Unsupported(f"it makes {len(ids)} sequences of one sample")
    if ids[0].tolist() not in modality.processor.tokenizations(output.texts[0]):
        raise Unsupported("it changes the ids of its text after tokenizing it")
    if modality.pattern_of(output).ids.tobytes() not in ids[0].numpy().astype("uint32").tobytes():
        raise Unsupported("the tokens of its media depend on the text around them")


def _check_features(outputs: Sequence[Output]) -> None:
    for name in outputs[0].features:
        if name not in TEXT_FEATURES + TYPE_ID_FEATURES and all(_has_entry_per_token(each, name) for each in outputs):
            raise Unsupported(f"its `{name}` has an entry for each token, and cannot be packed")
    if not outputs[0].media_features():
        raise Unsupported("it makes no tensor of its media")


def _has_entry_per_token(output: Output, name: str) -> bool:
    shape = getattr(output.features.get(name), "shape", ())
    return bool(shape[:2] == output.features["input_ids"].shape)


def _check_call_in_training(modality: AnyModality, medium: Medium, expected: Output) -> None:
    """Checks the call that training makes, which skips tokenizing and has only the chosen frames of a video."""
    processor = modality.processor
    for needs_ids in (processor.convention.needs_ids, True):
        processor.convention = processor.convention._replace(needs_ids=needs_ids)
        output = _try(processor, [[medium.sampled()]], is_sampled=True)
        is_same_text = output is not None and output.expansions == expected.expansions
        if output and is_same_text and are_equal(output.media_features(), expected.media_features()):
            return
    raise Unsupported(f"it does not give the same tensors when it gets the same {modality.name} again")


def _find_joints(alone: Sequence[Output], batch: Output) -> dict[str, Joint | None]:
    """Returns how the processor joins each tensor of several samples."""
    joints = {}
    for name, value in batch.media_features().items():
        apart = [output.features[name] for output in alone if name in output.features]
        if len(apart) > 1 and all(isinstance(each, torch.Tensor) for each in [value, *apart]):
            joints[name] = find_joint(apart, value)
    return joints


def _probe_company(modality: AnyModality, behaviour: Behaviour) -> Company:
    """Returns what a second item in the sample changes. Few processors can stack videos of different lengths."""
    for pair in ((0, 1), (0, 0)):
        together = _try(modality.processor, [[behaviour.probes[index] for index in pair]], is_sampled=True)
        if together:
            break
    else:  # A record with several items will then be bad, with the processor's reason.
        return Company.TIED
    alone = [behaviour.outputs[index] for index in pair]
    for name, joint in behaviour.joints.items():
        if joint == Joint() and together.features[name].shape[1:] != alone[0].features[name].shape[1:]:
            behaviour.joints[name] = Joint(fill=0)  # It has a row for each sample, padded to the most items.
    company = _company_of([modality] * 2, alone, together)
    if modality.name == "audio" and _shapes_in(alone[0]) != _shapes_in(alone[1]):
        # Padding to the longest sound gives a shorter one another frame, and at some lengths another token.
        return Company.TIED
    if not behaviour.is_batched and company is not Company.TIED:
        # Training will call it for each item, and join the results.
        try:
            is_joinable = are_equal(joined([each.media_features() for each in alone], {}), together.media_features())
        except Unjoinable:
            is_joinable = False
        if not is_joinable:
            raise Unsupported("it cannot take several samples in one call, and their tensors cannot be joined")
    return company


def _shapes_in(output: Output) -> list[object]:
    return [getattr(value, "shape", None) for value in output.media_features().values()]


def _company_of(modalities: Sequence[AnyModality], alone: Sequence[Output], together: Output) -> Company:
    company = Company.IGNORED
    for modality, output, expansion in zip(modalities, alone, together.expansions[0], strict=True):
        if modality.count_placeholders(expansion) != modality.count_placeholders(output.expansions[0][0]):
            return Company.TIED
        if expansion != output.expansions[0][0]:
            company = Company.NUMBERED
    return company


def probe_mixing(modalities: Sequence[AnyModality], behaviours: Sequence[Behaviour]) -> Company | None:
    """Returns what two kinds in one sample change, or None if it cannot have both. SmolVLM drops the pictures."""
    media = [modality.probe_media()[0] for modality in modalities]
    together = _try(modalities[0].processor, [media])
    alone = [behaviour.outputs[0] for behaviour in behaviours]
    if together is None:
        return None
    for name in set.union(*(behaviour.feature_names for behaviour in behaviours)):
        if _count_values(together.features.get(name)) < sum(_count_values(each.features.get(name)) for each in alone):
            return None
    company = _company_of(modalities, alone, together)
    return None if company is Company.TIED else company


def _count_values(value: object) -> int:
    return value.numel() if isinstance(value, torch.Tensor) else 0


def _try(processor: Processor, samples: Sequence[Sequence[Medium]], is_sampled: bool = False) -> Output | None:
    try:
        return processor.run(samples, is_sampled=is_sampled)
    except MemoryError:
        raise
    except Exception:  # Each processor has errors of its own.
        return None


def check_budget_has_effect(processor: Processor, modalities: Sequence[AnyModality], given: Keywords) -> None:
    """Refuses a limit on pixels or frames among the `given` keywords that the processor accepts and then ignores."""
    options = processor.keyword_table.grouped(processor.options)
    has_effect: dict[str, bool] = {}
    for modality in modalities:
        group = KEYWORD_GROUPS[modality.name]
        for name, value in processor.keyword_table.grouped(given)[group].items():
            if not BUDGET_KEYWORD.fullmatch(name) or not value or has_effect.get(name):
                continue
            others = (
                processor.with_options({**options, group: {**options[group], name: other}}) for other in _unlike(value)
            )
            usual = _sizes_made(processor, modality)
            has_effect[name] = any(_sizes_made(other, modality) != usual for other in others)
    for name in [name for name, found in has_effect.items() if not found]:
        key = "`video.frames` or `num_frames`" if name == "num_frames" else f"`{name}`"
        hint = " Choose frames by `fps`." if "frames" in name else ""
        raise RecipeError(
            f"{key} has no effect, since {processor.name} ignores it with these settings. Remove it.{hint}"
        )


def _unlike(value: float) -> Iterator[float]:
    """Yields values of the same type, at least one of which must give another result if the keyword has an effect."""
    yield from (max(1, value // 16) if isinstance(value, int) else value / 16, value * 16)
    yield from map(type(value), (4, 24, 4096))


def _sizes_made(processor: Processor, modality: AnyModality) -> list[object]:
    """Returns the texts and the shapes that a processor makes of blanks which are at the edges of any budget."""
    made: list[object] = []
    for shape in modality.extreme_shapes():
        try:
            output = modality.ask([shape], processor)
        except (Bad, Unsupported) as error:
            made.append(str(error))
            continue
        made += [output.expansions, _shapes_in(output)]
    return made
