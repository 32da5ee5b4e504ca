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

from ...errors import RecipeError
from ...keys import digest_of
from ...recipe.schema import suggestion
from ...storage.hub import ModelFiles
from ..base import WRAPPERS, Pattern
from ..decode import Pixels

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
)
PART_NAMES = {"image": "image_processor", "video": "video_processor", "audio": "feature_extractor"}
"""A processor keeps its part for each kind of media under these attributes."""
KEYWORD_GROUPS = {"image": "images_kwargs", "video": "videos_kwargs", "audio": "audio_kwargs"}
"""A processor takes the keywords for each kind of media under these names."""
SEPARATOR = "Qu3stion"
"""We write this word before and after each mark. No processor writes it by itself."""

Keywords = dict[str, Any]
"""The keyword arguments of a call into Transformers."""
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


class _Recording(threading.local):
    """A _Recording holds one thread's exchange with the _RecordingTokenizer."""

    texts: Sequence[str] = ()
    skips_tokenizing = False


class _RecordingTokenizer:
    """A _RecordingTokenizer takes the place of a processor's tokenizer, and records the texts that it is given.

    It can skip the tokenizing itself, which for thousands of placeholders takes as long as resizing their picture.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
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
                ones = [[1]] * len(texts)
                return BatchEncoding({"input_ids": ones, "attention_mask": ones}, None, options.get("return_tensors"))
        with self._lock:
            return self._tokenizer(text, *arguments, **options)

    def ids(self, text: str) -> list[int]:
        """Returns the ids of a text, without BOS or EOS."""
        with self._lock:
            return list(self._tokenizer(text, add_special_tokens=False)["input_ids"])


class Processor:
    """A Processor wraps a Transformers processor, or an image processor with no tokenizer. It is thread-safe."""

    def __init__(self, files: ModelFiles, options: Mapping[str, object]) -> None:
        """Loads the processor. `options` is the recipe's `processor_kwargs`, which every call passes on."""
        self.options: Keywords = copy.deepcopy(dict(options))
        self.folder = _local_folder(files)
        self.inner = _load(files, self.folder)
        self.digest = digest_of([files.settings(name) for name in SETTINGS_FILES])[:16]
        self.name = f"`{files.key}` {files.name!r} ({type(self.inner).__name__})"
        self.parts = _parts_of(self.inner)
        self.tokenizer = getattr(self.inner, "tokenizer", None)
        self.marks = self._find_marks()
        """The mark of each kind of media. An image processor without a tokenizer has none."""
        self.wrapped_marks: dict[str, str] = {}
        """Each mark, with the tokens that a chat template writes around it."""

        # The probes in group.py find out these three.
        self.nests_images = True
        """Whether it takes a list of pictures for each sample, and not one flat list."""
        self.needs_pillow = False
        """Whether it refuses tensors as pictures."""
        self.needs_ids = False
        """Whether it looks at the ids that it makes, so that tokenizing cannot be skipped."""

        if self.marks:
            self._check_options()
            self._special_token = self._special_token_regex()
            self.wrapped_marks = {kind: self._wrapped_mark(kind) for kind in self.marks}
            self._recorder = _RecordingTokenizer(self.inner.tokenizer)
            self._recorded = copy.copy(self.inner)
            # Transformers' check would count the placeholders among ids that we have not made.
            vars(self._recorded).update(tokenizer=self._recorder, _check_special_mm_tokens=lambda *_, **__: None)

    def run(self, samples: Sequence[Sample], *, with_ids: bool = False, is_sampled: bool = False) -> Output:
        """Calls the processor on some samples.

        `with_ids` asks for the real ids of the text too. `is_sampled` says that videos have only their chosen frames.
        """
        options = {**self.options, "return_tensors": "pt"}
        if not self.marks:
            return self._run_image_processor(samples, options)

        self._add_media(options, samples, is_sampled)
        recording = self._recorder.recording
        recording.texts = ()
        recording.skips_tokenizing = not (with_ids or self.needs_ids)
        if len(samples) > 1 and not recording.skips_tokenizing:
            options["text_kwargs"] = {"padding": True}
        texts = [self._text_for(sample) for sample in samples]
        with _full_precision():
            features = dict(self._recorded(text=texts, **options))
        return Output(features, self._expansions_in(recording.texts, samples))

    def _run_image_processor(self, samples: Sequence[Sample], options: Keywords) -> Output:
        """Calls an image processor that has no tokenizer. It takes its keywords in one flat list."""
        pictures = [picture for sample in samples for picture in self._pictures_in(sample)]
        grouped = options.pop(KEYWORD_GROUPS["image"], {})
        with _full_precision():
            return Output(dict(self.parts["image"](pictures, **{**grouped, **options})), [])

    def _pictures_in(self, sample: Sample) -> list[object]:
        pictures = [medium for medium in sample if medium.kind == "image"]
        if self.needs_pillow:
            return [PIL.Image.fromarray(picture.pixels()) for picture in pictures]
        return [picture.value for picture in pictures]

    def _add_media(self, options: Keywords, samples: Sequence[Sample], is_sampled: bool) -> None:
        """Adds the samples' media to the keywords of a call."""
        pictures = [self._pictures_in(sample) for sample in samples]
        if any(pictures):
            options["images"] = pictures if self.nests_images else [each for sample in pictures for each in sample]

        videos = [[medium for medium in sample if medium.kind == "video"] for sample in samples]
        if any(videos):
            options["videos"] = [[video.value for video in sample] for sample in videos if sample]
            options["video_metadata"] = [video.metadata for sample in videos for video in sample]
            if is_sampled:
                options.pop("do_sample_frames", None)
                group = KEYWORD_GROUPS["video"]
                options[group] = {**options.get(group, {}), "do_sample_frames": False}

        sounds = [medium.value for sample in samples for medium in sample if medium.kind == "audio"]
        if sounds:
            options["audio"] = sounds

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
        return Pattern(np.array(self._recorder.ids(middle), np.uint32), lead, trail)

    def settings(self, kind: str) -> Keywords:
        """Returns all the keywords with which the part for one kind of media is called, defaults included."""
        part = self.parts[kind]
        options = self.options
        if self.marks:  # Transformers 5.17 needs the first argument, which later became optional.
            options = self.inner._merge_kwargs(self.inner.valid_processor_kwargs, **options)
        settings = {name: getattr(part, name, None) for name in part.valid_kwargs.__annotations__}
        settings.update(options.get(KEYWORD_GROUPS[kind], {}))
        return dict(part._standardize_kwargs(**settings))

    def keywords(self, kind: str) -> set[str]:
        """Returns the names of the keywords that the processor takes for one kind of media."""
        groups = _annotations_of(getattr(self.inner, "valid_processor_kwargs", None))
        of_part = _annotations_of(getattr(self.parts[kind], "valid_kwargs", None))
        return {*of_part, *_annotations_of(groups.get(KEYWORD_GROUPS[kind]))}

    def _find_marks(self) -> dict[str, str]:
        if not self.tokenizer:
            return {}
        marks = {kind: getattr(self.inner, f"{kind}_token", None) for kind in self.parts}
        return {kind: str(mark) for kind, mark in marks.items() if mark}

    def _special_token_regex(self) -> str:
        """Returns a regular expression that matches any special token or mark, preferring the longest."""
        tokens = {token.content for token in self.inner.tokenizer.added_tokens_decoder.values() if token.special}
        tokens.update(self.marks.values())
        return "|".join(re.escape(token) for token in sorted(tokens, key=len, reverse=True))

    def _check_options(self) -> None:
        """Refuses a key of `processor_kwargs` that the processor does not know. Transformers would only log it."""
        by_group = {KEYWORD_GROUPS[kind]: self.keywords(kind) for kind in self.parts}
        groups = set(_annotations_of(self.inner.valid_processor_kwargs)) - {"text_kwargs"}
        at_top_level = groups.union(*by_group.values())
        for name in self.options:
            self._check_option(name, at_top_level)
        for group, valid in by_group.items():
            for name in self.options.get(group, ()):
                self._check_option(name, valid)

    def _check_option(self, name: str, valid: set[str]) -> None:
        if name not in valid:
            raise RecipeError(
                f"`processor_kwargs` has `{name}`, which {self.name} does not take for media."
                f"{suggestion(name, valid)} Remove it."
            )

    def _wrapped_mark(self, kind: str) -> str:
        """Returns a mark with the special tokens that the chat template, or else Qwen's custom, puts around it."""
        mark = self.marks[kind]
        special_tokens = f"(?:{self._special_token})*"
        match = re.search(special_tokens + re.escape(mark) + special_tokens, self._template_text_for(kind))
        if match and match[0] != mark:
            return match[0]
        before, after = WRAPPERS.get(mark, ("", ""))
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


def _annotations_of(typed_dict: object) -> Mapping[str, object]:
    return getattr(typed_dict, "__annotations__", {})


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
    try:
        return transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    except ImportError as error:
        raise RecipeError(f"{where} needs another package. {' '.join(str(error).split())}") from error
    except Exception as error:
        raise Unsupported(
            f"{where} cannot be loaded by Transformers {transformers.__version__} ({type(error).__name__}: {error}). "
            "Code that comes with a model is never run, so use a version of it that Transformers has built in."
        ) from error


def _parts_of(processor: object) -> dict[str, Any]:
    """Returns a processor's image processor, video processor and feature extractor, by kind, as far as it has them."""
    import transformers

    if isinstance(processor, transformers.BaseImageProcessor):
        return {"image": processor}
    parts = {kind: getattr(processor, name, None) for kind, name in PART_NAMES.items()}
    if not parts["audio"]:
        parts["audio"] = getattr(processor, "audio_processor", None)
    return {kind: part for kind, part in parts.items() if part is not None}
