"""Loads and calls a Transformers processor, and overhears the text into which it expands the marks of media."""

import contextlib
import copy
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL.Image

from ..errors import RecipeError
from ..keys import digest_of
from ..recipe.schema import suggestion
from ..storage.hub import ModelFiles
from .base import WRAPPERS, Pattern

SETTINGS_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
OTHER_FILES = (
    *("config.json", "chat_template.json", "chat_template.jinja", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt"),
)
PARTS = {"image": "image_processor", "video": "video_processor", "audio": "feature_extractor"}
GROUPS = {"image": "images_kwargs", "video": "videos_kwargs", "audio": "audio_kwargs"}
WORD = "Qu3stion"
"""It stands around each mark, and no processor writes it by itself."""
INSTALL = "Run: pip install 'megatron-mmdata[processor]'"


class Unsupported(RecipeError):
    """What the processor does cannot be given as packed rows."""


class Medium(NamedTuple):
    kind: str
    value: Any
    """Pixels with their channels first, or the samples of a sound."""
    metadata: Any = None
    """Of a video."""


class Output(NamedTuple):
    tensors: dict[str, Any]
    texts: list[list[str]]
    """For each sample, what the mark of each of its media has become."""


class _Listener:
    """Takes the tokenizer's place. To tokenize thousands of placeholders takes as long as to resize their picture."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._lock, self.heard = tokenizer, threading.Lock(), threading.local()

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_tokenizer"], name)

    def __call__(self, text: Any = None, *arguments: Any, **options: Any) -> Any:
        from transformers import BatchEncoding

        texts = [text] if isinstance(text, str) else list(text)
        if WORD in str(texts[0]):
            self.heard.texts = texts
            if self.heard.only:
                ones = [[1]] * len(texts)
                return BatchEncoding({"input_ids": ones, "attention_mask": ones}, None, options.get("return_tensors"))
        with self._lock:  # each call sets its padding
            return self._tokenizer(text, *arguments, **options)

    def ids(self, text: str) -> list[int]:
        with self._lock:
            return list(self._tokenizer(text, add_special_tokens=False)["input_ids"])


class Processor:
    """Any thread may call it."""

    def __init__(self, files: ModelFiles, options: Mapping[str, Any]) -> None:
        """`options` are the keywords of each call."""
        self.files, self.options = files, copy.deepcopy(dict(options))
        self.folder = _folder_of(files)
        self.inner = loaded = _load(files, self.folder)
        self.digest = digest_of([files.settings(name) for name in SETTINGS_FILES])[:16]
        self.name = f"`{files.key}` {files.name!r} ({type(loaded).__name__})"
        self.parts = _parts_of(loaded)
        self.tokenizer = getattr(loaded, "tokenizer", None)
        marks = {kind: getattr(loaded, f"{kind}_token", None) for kind in self.parts} if self.tokenizer else {}
        self.marks = {kind: str(mark) for kind, mark in marks.items() if mark}
        """What stands for each kind of media in its text. A bare image processor has none."""
        self.nests, self.needs_pillow, self.needs_ids = True, False, False
        """Whether it takes a list of pictures for each sample, takes no tensors, and looks at the ids that it makes."""
        self.wrapped: dict[str, str] = {}
        """Each mark, with the tokens that a chat template writes around it."""
        if self.marks:
            self._check_options()
            added = loaded.tokenizer.added_tokens_decoder.values()
            special = {token.content for token in added if token.special} | set(self.marks.values())
            self._special = "|".join(map(re.escape, sorted(special, key=len, reverse=True)))
            self.wrapped = {kind: self._wrapped(kind) for kind in self.marks}
            self._listener, self._listening = _Listener(loaded.tokenizer), copy.copy(loaded)
            vars(self._listening).update(tokenizer=self._listener, _check_special_mm_tokens=lambda *_, **__: None)

    def run(self, samples: Sequence[Sequence[Medium]], *, ids: bool = False, sampled: bool = False) -> Output:
        """With `ids`, the tensors include those of the text. Videos that are `sampled` have only the wanted frames."""
        options = {**self.options, "return_tensors": "pt"}
        if self.needs_pillow:
            samples = [[_for_pillow(each) if each.kind == "image" else each for each in sample] for sample in samples]
        media = {kind: [[each for each in sample if each.kind == kind] for sample in samples] for kind in PARTS}
        given = {kind: [each.value for sample in own for each in sample] for kind, own in media.items()}
        if not self.marks:
            flat = {**options.pop(GROUPS["image"], {}), **options}
            with _full_precision():
                return Output(dict(self.parts["image"](given["image"], **flat)), [])
        if given["image"]:
            nested = [[each.value for each in sample] for sample in media["image"]]
            options["images"] = nested if self.nests else given["image"]
        if given["video"]:
            options["videos"] = [[each.value for each in sample] for sample in media["video"] if sample]
            options["video_metadata"] = [each.metadata for sample in media["video"] for each in sample]
            if sampled:
                options.pop("do_sample_frames", None)
                options[GROUPS["video"]] = options.get(GROUPS["video"], {}) | {"do_sample_frames": False}
        if given["audio"]:
            options["audio"] = given["audio"]
        heard = self._listener.heard
        heard.texts, heard.only = [], not (ids or self.needs_ids)
        if len(samples) > 1 and not heard.only:
            options["text_kwargs"] = {"padding": True}
        texts = [WORD + "".join(self.wrapped[each.kind] + WORD for each in sample) for sample in samples]
        with _full_precision():
            tensors = dict(self._listening(text=texts, **options))
        pieces = [text.removeprefix(self.tokenizer.bos_token or "").split(WORD) for text in heard.texts]  # type: ignore[union-attr]
        if [len(each) - 2 for each in pieces] != list(map(len, samples)) or any(each[0] or each[-1] for each in pieces):
            found = re.sub(r"(.{5,}?)\1{2,}", r"\1...", heard.texts[0]).replace(WORD, "TEXT") if heard.texts else "ids"
            raise Unsupported(f"it rewrites the text around its media, as {found[:200]!r}")
        return Output(tensors, [each[1:-1] for each in pieces])

    def pattern(self, text: str) -> Pattern:
        if not (found := re.fullmatch(f"(?s)(.*?)((?:{self._special})(?:.*(?:{self._special}))?)(.*)", text)):
            raise Unsupported(f"it writes no special token for its media, only {text[:99]!r}")
        return Pattern(np.array(self._listener.ids(found[2]), np.uint32), found[1], found[3])

    def settings(self, kind: str) -> dict[str, Any]:
        """Return all that its part for a kind of media is called with."""
        part, options = self.parts[kind], self.options
        if self.marks:  # Transformers 5.17 needs the first argument, which later became optional
            options = self.inner._merge_kwargs(self.inner.valid_processor_kwargs, **options)
        defaults = {name: getattr(part, name, None) for name in part.valid_kwargs.__annotations__}
        return dict(part._standardize_kwargs(**defaults | options.get(GROUPS[kind], {})))

    def keywords(self, kind: str) -> set[str]:
        annotations = getattr(getattr(self.inner, "valid_processor_kwargs", None), "__annotations__", {})
        owners = (getattr(self.parts[kind], "valid_kwargs", None), annotations.get(GROUPS[kind]))
        return {name for owner in owners for name in getattr(owner, "__annotations__", ())}

    def _check_options(self) -> None:
        """Transformers would only log one that it does not know."""
        known = {GROUPS[kind]: self.keywords(kind) for kind in self.parts}
        outer = {*getattr(self.inner.valid_processor_kwargs, "__annotations__", ())} - {"text_kwargs"}
        names = [(name, outer.union(*known.values())) for name in self.options]
        names += [(name, known[group]) for group in known for name in self.options.get(group, ())]
        for name, valid in ((name, valid) for name, valid in names if name not in valid):
            raise RecipeError(
                f"`processor_kwargs` has `{name}`, which {self.name} does not take for media."
                f"{suggestion(name, valid)} Remove it."
            )

    def _wrapped(self, kind: str) -> str:
        mark, words = self.marks[kind], {"type": "text", "text": WORD}
        with contextlib.suppress(Exception), quiet():  # it may have no template, or one that takes only strings
            without, text = (
                self.inner.apply_chat_template([{"role": "user", "content": parts}], tokenize=False).partition(WORD)[0]
                for parts in ([words], [{"type": kind}, words])
            )
            around = f"(?:{self._special})*{re.escape(mark)}(?:{self._special})*"
            if text.startswith(without) and (found := re.search(around, text[len(without) :])) and found[0] != mark:
                return found[0]
        before, after = WRAPPERS.get(mark, ("", ""))
        return before + mark + after if before in self.inner.tokenizer.get_added_vocab() else mark


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """What Transformers says of our probes is not about the user's data."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


def _full_precision() -> contextlib.AbstractContextManager[Any]:
    """A processor's torch code would follow the autocast of a trainer that reads in its own thread."""
    import torch

    return torch.autocast("cpu", enabled=False)


def _for_pillow(medium: Medium) -> Medium:
    return medium._replace(value=PIL.Image.fromarray(medium.value.permute(1, 2, 0).contiguous().numpy()))


def _folder_of(files: ModelFiles) -> Path:
    """Transformers would ask the Hub on every rank, at every start."""
    found = [path for name in (*SETTINGS_FILES, *OTHER_FILES) if (path := files.find(name))]
    if not any(path.name in SETTINGS_FILES for path in found):
        raise RecipeError(
            f"`{files.key}` {files.name!r} has no {' or '.join(SETTINGS_FILES[:2])}. Name a model with a processor, "
            "or save one with `processor.save_pretrained(...)`."
        )
    return found[0].parent


def _load(files: ModelFiles, folder: Path) -> Any:
    where = f"`{files.key}` {files.name!r}"
    try:
        import torchvision  # noqa: F401  (without it, Transformers takes another backend, with other pixels)
        import transformers
    except (ImportError, RuntimeError) as error:
        raise RecipeError(f"{where} needs Transformers and torchvision ({error}). {INSTALL}") from None
    try:
        return transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    except ImportError as error:
        raise RecipeError(f"{where} needs another package. {' '.join(str(error).split())}") from error
    except Exception as error:
        raise Unsupported(
            f"{where} cannot be loaded by Transformers {transformers.__version__} ({type(error).__name__}: {error}). "
            "Code that comes with a model is never run, so use a version of it that Transformers has built in."
        ) from error


def _parts_of(loaded: Any) -> dict[str, Any]:
    import transformers

    if isinstance(loaded, transformers.BaseImageProcessor):
        return {"image": loaded}
    parts = {kind: getattr(loaded, name, None) for kind, name in PARTS.items()}
    parts["audio"] = parts["audio"] or getattr(loaded, "audio_processor", None)
    return {kind: part for kind, part in parts.items() if part is not None}
