"""This module loads and calls a Transformers processor, and records the text into which it expands marks.

A mark, such as `<image>`, stands for an item in a processor's text. The processor replaces it with placeholders, and
perhaps with other tokens and words, before it calls its tokenizer. We take that tokenizer's place to see the result.
"""

import contextlib
import copy
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray

from ...errors import RecipeError
from ...keys import digest_of
from ...storage.hub import ModelFiles
from ..base import WRAPPERS, Pattern
from ..budget import KEYWORD_GROUPS
from ..decode import Pixels, Size
from ..sound import Samples
from . import voxtral
from .blanks import ShapesOnly, without_spectrogram
from .keywords import FRAME_LIMITS, HEARING_KEYWORDS, Keywords, KeywordTable, turns_hearing_off

SETTINGS_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
OTHER_FILES = (
    "config.json",
    "chat_template.json",
    "chat_template.jinja",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tekken.json",
)
PART_NAMES = {"image": "image_processor", "video": "video_processor", "audio": "feature_extractor"}
"""A processor keeps its part for each kind of media under these attributes."""
TEXT_FEATURES = ("input_ids", "attention_mask", "video_metadata")
TYPE_ID_FEATURES = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")
"""These have an entry for each token. Each needs a line in batch/fields.py."""
GLM_WRAPPERS = {
    "<|image|>": ("<|begin_of_image|>", "<|end_of_image|>"),
    "<|video|>": ("<|begin_of_video|>", "<|end_of_video|>"),
}
"""GLM's models expect these tokens around a mark. They serve if the processor comes without its chat template."""
SEPARATOR = "Qu3stion"
"""We write this word before and after each mark. No processor writes it by itself."""

Features = dict[str, Any]
"""What a processor returns, by name. Nearly all values are tensors, but some processors return lists."""


class Unsupported(RecipeError):
    """Unsupported says that what a processor does cannot be given as packed rows."""


class Medium(NamedTuple):
    """A Medium is one decoded item, in the form that a processor takes."""

    kind: str
    value: Any
    """A uint8 tensor of shape [3, height, width] or [frames, 3, height, width], or the array of a sound's samples."""
    metadata: Any = None
    """A video's `VideoMetadata`."""
    sound: Samples | None = None
    """A video's sound, if the model hears it."""
    is_stand_in: bool = False
    """Whether it is a blank in the place of a video that could not be decoded."""
    tiles: Sequence[Pixels] = ()
    """The tiles of each frame, if a fast path has resized a video. Its `value` then has a shape and no pixels."""

    def sampled(self) -> "Medium":
        """Returns a video that the processor has seen with only the frames that it chose. Other media is unchanged."""
        if self.metadata is None:
            return self
        return self._replace(value=self.value[[int(number) for number in self.metadata.frames_indices]])

    @classmethod
    def of_picture(cls, pixels: Pixels) -> "Medium":
        """Wraps a picture of shape [height, width, 3]."""
        return cls("image", torch.from_numpy(np.ascontiguousarray(pixels)).permute(2, 0, 1))

    def pixels(self) -> Pixels:
        """Returns a picture or a video's frames with the channels last."""
        pixels: Pixels = self.value.movedim(-3, -1).contiguous().numpy()
        return pixels


Sample = Sequence[Medium]
"""The media that a processor gets together with one text."""


class Output(NamedTuple):
    """An Output is the result of one call of a processor."""

    features: Features
    expansions: list[list[str]]
    """The text that each item's mark has become, for each sample."""
    texts: Sequence[str] = ()
    """The whole expanded text of each sample."""
    resizes: Sequence[Size] = ()
    """The sizes to which the processor has resized media without pixels, in order."""

    def media_features(self) -> Features:
        """Returns the features that describe the media, without those that describe the text."""
        return {name: value for name, value in self.features.items() if name not in TEXT_FEATURES + TYPE_ID_FEATURES}


class Convention(NamedTuple):
    """A Convention is a way to call a processor. None of them says which it needs, so probes.py tries them."""

    nests_images: bool = True
    """Whether it takes a list of pictures for each sample, and not one flat list."""
    needs_pillow: bool = False
    """Whether it refuses tensors as pictures."""
    needs_metadata: bool = False
    """Whether it must be asked to return a video's metadata, because it reads that itself."""
    needs_ids: bool = False
    """Whether it looks at the ids that it makes, so that tokenizing cannot be skipped."""

    def alternatives(self, kind: str) -> list["Convention"]:
        """Returns the conventions to try for a kind of media, the cheapest first."""
        if kind == "image":
            ways = [(True, False), (False, False), (False, True), (True, True)]
            return [self._replace(nests_images=nests, needs_pillow=pillow) for nests, pillow in ways]
        return [self, self._replace(needs_metadata=True)] if kind == "video" else [self]


class _Recording(threading.local):
    """A _Recording holds one thread's exchange with the _RecordingTokenizer."""

    texts: Sequence[str] = ()
    skips_tokenizing = False


class _RecordingTokenizer:
    """A _RecordingTokenizer takes the place of a processor's tokenizer, and records the texts that it is given.

    It can skip the tokenizing itself, which for thousands of placeholders takes as long as resizing their picture.
    """

    def __init__(self, tokenizer: Any, marks: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        added = sorted(tokenizer.get_added_vocab().keys() & marks, key=len, reverse=True)
        self._id_of_mark = {mark: tokenizer.convert_tokens_to_ids(mark) for mark in added}
        # The regular expression takes 64 marks in a step where it can, which is ten times as fast as one.
        runs = [f"({re.escape(mark)})(?:{re.escape(mark * 64)})*(?:{re.escape(mark)})*" for mark in added]
        self._run_of_marks = re.compile("|".join(runs) or "(?!)")
        self._lock = threading.Lock()  # Each call sets the tokenizer's padding.
        self.recording = _Recording()

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self)["_tokenizer"], name)

    def __call__(self, text: Any = None, *arguments: object, **options: Any) -> object:
        from transformers import BatchEncoding

        texts = [text] if isinstance(text, str) else list(text)
        if SEPARATOR in str(texts[0]):
            self.recording.texts = texts
            if self.recording.skips_tokenizing:
                ids = np.full((len(texts), 1), -1)
                values = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
                return BatchEncoding(values, None, options.get("return_tensors"))
        with self._lock:
            return self._tokenizer(text, *arguments, **options)

    def ids(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Returns the ids of a text, by default without BOS or EOS."""
        with self._lock:
            return list(self._tokenizer(text, add_special_tokens=add_special_tokens)["input_ids"])

    def ids_with_runs(self, text: str) -> NDArray[np.uint32]:
        """Returns the same as `ids`, but tokenizes only one placeholder of each run. A video has many thousands."""
        lengths = []

        def first_of(run: re.Match[str]) -> str:
            mark = run[run.lastindex or 0]
            lengths.append(len(run[0]) // len(mark))
            return mark

        ids = self.ids(self._run_of_marks.sub(first_of, text))
        runs = [index for index, token_id in enumerate(ids) if token_id in self._id_of_mark.values()]
        if len(runs) != len(lengths):  # A mark is part of a longer token.
            return np.array(self.ids(text), np.uint32)
        repeats = np.ones(len(ids), np.int64)
        repeats[runs] = lengths
        return np.array(ids, np.uint32).repeat(repeats)


class _RecordingPart:
    """A _RecordingPart takes the place of an image or video processor, and records the keywords of its call."""

    def __init__(self, part: Any) -> None:
        self._part = part
        self.keywords: Keywords = {}

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self)["_part"], name)

    def __call__(self, *media: object, **keywords: object) -> object:
        self.keywords = keywords
        return self._part(*media, **keywords)


class Processor:
    """A Processor wraps a Transformers processor, or an image processor with no tokenizer. It is thread-safe."""

    def __init__(self, files: ModelFiles) -> None:
        """Loads the processor. `with_options` makes it ready to be called."""
        self.folder = _local_folder(files)
        self.inner = _load(files, self.folder)
        self.digest = digest_of([files.settings(name) for name in SETTINGS_FILES])[:16]
        self.name = f"`{files.key}` {files.name!r} ({type(self.inner).__name__})"
        self.parts = _parts_of(self.inner)
        self.tokenizer: Any = getattr(self.inner, "tokenizer", None)
        self.marks = self._find_marks()
        """The mark of each kind of media. An image processor without a tokenizer has none."""
        self.wrapped_marks: dict[str, str] = {}
        """Each mark, with the tokens that a chat template writes around it."""

        self.keyword_table = KeywordTable(self.inner, self.parts)
        self.convention = Convention()
        if self.marks:
            self._special_token = self._special_token_regex()
            self.wrapped_marks = {kind: self._wrapped_mark(kind) for kind in self.marks}
            # Gemma's placeholder is not its mark.
            ids = [getattr(self.inner, f"{kind}_token_id", None) for kind in self.marks]
            placeholders = self.inner.tokenizer.convert_ids_to_tokens([each for each in ids if each is not None])
            self._recorder = _RecordingTokenizer(self.inner.tokenizer, [*self.marks.values(), *placeholders])

        self.options: Keywords = {}
        """The keywords as the recipe gives them."""
        self.call_options: Keywords = {}
        """The keywords that every call passes on."""
        self.hears = False
        """Whether it is given the sound of each video."""
        self._called: Any = None
        self._called_for_shapes: Any = None

    def with_options(self, options: Mapping[str, object]) -> "Processor":
        """Returns a Processor that passes these keywords to each call. It shares the tokenizer with this one."""
        other = copy.copy(self)
        other.options = copy.deepcopy(dict(options))
        other.call_options = self.keyword_table.for_calls(other.options)
        other.hears = bool(self.keyword_table.hearing_keyword()) and not turns_hearing_off(other.options)
        if not self.marks:
            return other

        is_voxtral = type(self.inner).__name__ == "VoxtralProcessor"
        other._called = voxtral.VoxtralCall(self.inner) if is_voxtral else copy.copy(self.inner)
        other._called.tokenizer = self._recorder
        # This counts the placeholders among the ids, in case they were truncated. Our calls make no ids, or all.
        other._called._check_special_mm_tokens = lambda *arguments, **keywords: None
        of_video = other.call_options.get(KEYWORD_GROUPS["video"], {})
        limits = {name: of_video[name] for name in FRAME_LIMITS if of_video.get(name)}
        if limits:  # Qwen3-VL accepts them in a call, but reads them only from its video processor.
            other._called.video_processor = copy.copy(self.parts["video"])
            vars(other._called.video_processor).update(limits)
        other._called_for_shapes = without_spectrogram(other._called)
        return other

    def run(
        self, samples: Sequence[Sample], *, with_ids: bool = False, is_sampled: bool = False, is_silent: bool = False
    ) -> Output:
        """Calls the processor on some samples.

        `with_ids` asks for the real ids of the text too. `is_sampled` says that videos have only their chosen frames.
        `is_silent` says that all sounds are blanks, whose features need no values. Pictures and videos that need none
        lie on the device `meta`.
        """
        if not any(getattr(medium.value, "is_meta", False) for sample in samples for medium in sample):
            return self._run(samples, with_ids, is_sampled, is_silent)
        with ShapesOnly() as mode:
            return self._run(samples, with_ids, is_sampled, is_silent)._replace(resizes=mode.resizes)

    def _run(self, samples: Sequence[Sample], with_ids: bool, is_sampled: bool, is_silent: bool) -> Output:
        options = {**copy.deepcopy(self.call_options), "return_tensors": "pt"}
        if not self.marks:
            return self._run_image_processor(samples, options)

        self._add_pictures(options, samples)
        self._add_videos(options, samples, is_sampled)
        self._add_sounds(options, samples)
        recording = self._recorder.recording
        recording.texts = ()
        recording.skips_tokenizing = not (with_ids or self.convention.needs_ids)
        if len(samples) > 1 and not recording.skips_tokenizing:
            options["text_kwargs"] = {"padding": True}
        texts = [self._text_for(sample) for sample in samples]
        called = self._called_for_shapes if is_silent else self._called
        with _full_precision():
            features = dict(called(text=texts, **options))
        return Output(features, self._expansions_in(recording.texts, samples), recording.texts)

    def _run_image_processor(self, samples: Sequence[Sample], options: Keywords) -> Output:
        """Calls an image processor that has no tokenizer. It takes its keywords in one flat list."""
        pictures = [picture for sample in samples for picture in self._pictures_in(sample)]
        grouped = {name: options.pop(name, {}) for name in KEYWORD_GROUPS.values()}[KEYWORD_GROUPS["image"]]
        with _full_precision():
            return Output(dict(self.parts["image"](pictures, **{**grouped, **options})), [])

    def _pictures_in(self, sample: Sample) -> list[object]:
        pictures = [medium for medium in sample if medium.kind == "image"]
        if self.convention.needs_pillow:
            return [PIL.Image.fromarray(picture.pixels()) for picture in pictures]
        return [picture.value for picture in pictures]

    def _add_pictures(self, options: Keywords, samples: Sequence[Sample]) -> None:
        pictures = [self._pictures_in(sample) for sample in samples]
        if any(pictures):
            flat = [each for sample in pictures for each in sample]
            options["images"] = pictures if self.convention.nests_images else flat

    def _add_videos(self, options: Keywords, samples: Sequence[Sample], is_sampled: bool) -> None:
        videos = [[medium for medium in sample if medium.kind == "video"] for sample in samples]
        if not any(videos):
            return
        options["videos"] = [[video.value for video in sample] for sample in videos if sample]
        of_video = options[KEYWORD_GROUPS["video"]]
        of_video["video_metadata"] = [video.metadata for sample in videos for video in sample]
        if is_sampled:
            of_video["do_sample_frames"] = False
        if self.convention.needs_metadata:
            of_video["return_metadata"] = True

    def _add_sounds(self, options: Keywords, samples: Sequence[Sample]) -> None:
        """Adds the sounds in the order of the text, with those of the videos among them."""
        sounds = []
        owners: list[int | None] = []  # The number of each sound's video.
        video_count = 0
        for medium in (medium for sample in samples for medium in sample):
            if medium.kind == "audio" or medium.sound is not None:
                sounds.append(medium.value if medium.sound is None else medium.sound)
                owners.append(None if medium.sound is None else video_count)
            video_count += medium.kind == "video"
        if sounds:
            options["audio"] = sounds

        heard_count = len(owners) - owners.count(None)
        if not heard_count:
            return
        if self.keyword_table.hearing_keyword() == HEARING_KEYWORDS[0]:
            options.update(load_audio_from_video=True, audio_from_video_indices=owners)
        elif heard_count == video_count:
            options[KEYWORD_GROUPS["video"]]["use_audio_in_video"] = True
        else:
            raise ValueError("this Transformers hears all the videos of a call, or none")

    def _text_for(self, sample: Sample) -> str:
        return SEPARATOR + "".join(self.wrapped_marks[medium.kind] + SEPARATOR for medium in sample)

    def _expansions_in(self, texts: Sequence[str], samples: Sequence[Sample]) -> list[list[str]]:
        """Splits the texts that the tokenizer was given into what each mark has become."""
        bos = self.inner.tokenizer.bos_token or ""
        pieces = [text.removeprefix(bos).split(SEPARATOR) for text in texts]
        expansions = [of_sample[1:-1] for of_sample in pieces]
        # Our texts start and end with the separator, so the first and the last piece must be empty.
        has_other_text = any(of_sample[0] or of_sample[-1] for of_sample in pieces)
        if has_other_text or [len(each) for each in expansions] != [len(sample) for sample in samples]:
            found = _abbreviated(texts[0]) if texts else "ids"
            raise Unsupported(f"it rewrites the text around its media, as {found!r}")
        return expansions

    def pattern(self, expansion: str) -> Pattern:
        """Returns the pattern of an expanded mark. Its ids run from the first special token to the last."""
        special = f"(?:{self._special_token})"
        match = re.fullmatch(f"(.*?)({special}(?:.*{special})?)(.*)", expansion, re.DOTALL)
        if not match:
            raise Unsupported(f"it writes no special token for its media, only {expansion[:99]!r}")
        lead, middle, trail = match.groups()
        return Pattern(self._recorder.ids_with_runs(middle), lead, trail)

    def tokenizations(self, text: str) -> list[list[int]]:
        """Returns the ids of a text without the tokenizer's BOS and EOS, and with them."""
        return [self._recorder.ids(text, add_special_tokens) for add_special_tokens in (False, True)]

    def settings_for(self, medium: Medium) -> Keywords:
        """Returns all the keywords with which the image or video processor is called for an item, defaults included."""
        from transformers.image_processing_utils import get_size_dict
        from transformers.image_utils import SizeDict

        part = self.parts[medium.kind]
        recording = _RecordingPart(part)
        recorded = copy.copy(self)
        recorded.parts = {medium.kind: recording}
        if self.marks:
            recorded._called = copy.copy(self._called)
            setattr(recorded._called, PART_NAMES[medium.kind], recording)
        recorded.run([[medium]], is_sampled=True)

        settings = {name: getattr(part, name, None) for name in self.keyword_table.of_kind[medium.kind]}
        settings.update(recording.keywords)
        for name in ("size", "crop_size"):
            if settings.get(name) is not None and not isinstance(settings[name], SizeDict):
                settings[name] = SizeDict(**get_size_dict(settings[name]))
        return settings

    def replaced_template_tokens(self, medium: Medium) -> list[str]:
        """Returns the special tokens, other than its mark, that the template writes for an item and a call replaces."""
        in_template = self._template_text_for(medium.kind)
        beside_mark = in_template.replace(self.wrapped_marks[medium.kind], "")
        tokens = re.findall(self._special_token, beside_mark)
        if not tokens or beside_mark == in_template:
            return []
        as_in_chat = copy.copy(self)
        as_in_chat.wrapped_marks = {medium.kind: in_template}
        [text] = as_in_chat.run([[medium]], with_ids=True).texts
        return [token for token in tokens if token not in text]

    def _find_marks(self) -> dict[str, str]:
        if not self.tokenizer:
            return {}
        marks = {kind: getattr(self.inner, f"{kind}_token", None) for kind in self.parts}
        found = {kind: str(mark) for kind, mark in marks.items() if mark}
        # In some processors `image_token` is the placeholder, and the chat template writes another token as the mark.
        in_template = self._template_text_for("image") if "image" in found else ""
        for name in ("image_placeholder_token", "boi_token"):
            other = getattr(self.inner, name, None)
            if other and str(other) in in_template and found["image"] not in in_template:
                found["image"] = str(other)
        return found

    def _special_token_regex(self) -> str:
        """Returns a regular expression that matches any special token or mark, preferring the longest."""
        tokens = {token.content for token in self.inner.tokenizer.added_tokens_decoder.values() if token.special}
        tokens.update(self.marks.values())
        return "|".join(re.escape(token) for token in sorted(tokens, key=len, reverse=True))

    def _wrapped_mark(self, kind: str) -> str:
        """Returns a mark with the special tokens that the chat template, or else Qwen's custom, puts around it."""
        mark = self.marks[kind]
        special_tokens = f"(?:{self._special_token})*"
        in_template = self._template_text_for(kind)
        match = re.search(special_tokens + re.escape(mark) + special_tokens, in_template)
        if match and match[0] != mark:
            return match[0]
        before, after = (WRAPPERS if match else WRAPPERS | GLM_WRAPPERS).get(mark, ("", ""))
        if before in self.inner.tokenizer.get_added_vocab():
            return before + mark + after
        return mark

    def _template_text_for(self, kind: str) -> str:
        """Returns what the chat template writes for an item at the start of a question, or "" if that is unknown."""

        def text_before_question(*media: dict[str, str]) -> str:
            message = {"role": "user", "content": [*media, {"type": "text", "text": SEPARATOR}]}
            rendered: str = self.inner.apply_chat_template([message], tokenize=False)
            return rendered.partition(SEPARATOR)[0]

        try:
            with quiet():
                without_item = text_before_question()
                with_item = text_before_question({"type": kind})
        except Exception:  # It may have no template, or one that takes only strings.
            return ""
        return with_item.removeprefix(without_item) if with_item.startswith(without_item) else ""


def are_equal(one: Any, other: Any) -> bool:
    """Returns whether two features, or two mappings of them, have the same values."""
    if isinstance(one, dict):
        features: Features = other
        return one.keys() == features.keys() and all(are_equal(one[name], features[name]) for name in one)
    if isinstance(one, torch.Tensor):
        return isinstance(other, torch.Tensor) and torch.equal(one, other)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(are_equal, one, other))
    return bool(torch.equal(torch.as_tensor(one), torch.as_tensor(other))) if one is not None else other is None


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silences Transformers' warnings, since what it says about our probes is not about the user's data."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


def _full_precision() -> torch.autocast:
    """Turns autocast off. A processor's torch code would follow that of a trainer which reads in its own thread."""
    return torch.autocast("cpu", enabled=False)


def _abbreviated(text: str) -> str:
    """Shortens an expanded text for a message, writing each run of placeholders once."""
    return re.sub(r"(.{5,}?)\1{2,}", r"\1...", text).replace(SEPARATOR, "TEXT")[:200]


def _local_folder(files: ModelFiles) -> Path:
    """Returns a local folder with the processor's files. Given a name, Transformers would ask the Hub on every rank."""
    paths = [files.find(name) for name in (*SETTINGS_FILES, *OTHER_FILES)]
    found = [path for path in paths if path]
    if not any(path.name in SETTINGS_FILES for path in found):
        raise RecipeError(
            f"`{files.key}` {files.name!r} has no {' or '.join(SETTINGS_FILES[:2])}. Name a model with a processor, "
            "or save one with `processor.save_pretrained(...)`."
        )
    of_video = files.settings(SETTINGS_FILES[0]).get("video_processor") or files.settings(SETTINGS_FILES[2])
    if of_video.get("font"):  # Ernie writes the time on each frame.
        files.find(Path(of_video["font"]).name)
    return found[0].parent


def _load(files: ModelFiles, folder: Path) -> Any:
    """Returns the Transformers processor that is saved in a folder."""
    where = f"`{files.key}` {files.name!r}"
    try:
        import torchvision  # noqa: F401  (Without it, Transformers takes another backend, which gives other pixels.)
        import transformers
    except (ImportError, RuntimeError) as error:
        raise RecipeError(
            f"{where} needs Transformers and torchvision ({error}). Run: pip install 'megatron-mmdata[processor]'"
        ) from None
    # Transformers would prefer mistral-common's tokenizer, to which special tokens in a text are plain text.
    options = {"mistral_format": False} if (folder / "tekken.json").is_file() else {}
    try:
        processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False, **options)
    except ImportError as error:
        raise RecipeError(f"{where} needs another package. {' '.join(str(error).split())}") from error
    except Exception as error:
        raise Unsupported(
            f"{where} cannot be loaded by Transformers {transformers.__version__} ({type(error).__name__}: {error}). "
            "Code that comes with a model is never run, so use a version of it that Transformers has built in."
        ) from error
    if options and not processor.tokenizer.bos_token:  # Transformers does not find these in a tekken.json.
        processor.tokenizer.add_special_tokens({"bos_token": "<s>", "pad_token": "<pad>"})
        processor.tokenizer.add_bos_token = True
    return processor


def _parts_of(processor: object) -> dict[str, Any]:
    """Returns a processor's image processor, video processor and feature extractor, by kind, as far as it has them."""
    import transformers

    if isinstance(processor, transformers.BaseImageProcessor):
        return {"image": processor}
    parts = {kind: getattr(processor, name, None) for kind, name in PART_NAMES.items()}
    if not parts["audio"]:
        parts["audio"] = getattr(processor, "audio_processor", None)
    return {kind: part for kind, part in parts.items() if part is not None}
