"""The `image`, `video` and `audio` sections of a recipe."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import RecipeError
from .schema import Reader, Settings, choice, function_name, integer, read_fields, real, refuse, setting, several, text

KINDS = ("image", "video", "audio")
PIXEL_KEYS = ("processor", "min_pixels", "max_pixels")
FRAME_KEYS = ("size", "tokens", "resize", "mean", "std", "buckets", *PIXEL_KEYS)


def _size(value: Any, key: str) -> tuple[int, int]:
    sides = several(integer(1, 8192))(value, key)
    if len(sides) > 2:
        raise refuse(key, value, "Use one number, or [height, width].")
    return sides[0], sides[-1]


def _channels(read_one: Reader) -> Reader:
    def read(value: Any, key: str) -> tuple[float, ...]:
        values = several(read_one)(value, key)
        if len(values) not in (1, 3):
            raise refuse(key, value, "Use one number, or one each for red, green and blue.")
        return values * (3 // len(values))

    return read


@dataclass(frozen=True, kw_only=True)
class Bucket(Settings):
    _prefix = "image.buckets[]."
    size: tuple[int, int] = setting(_size)
    tokens: int | None = setting(integer(1), None)
    frames: int | None = setting(integer(1, 4096), None)


def _bucket(value: Any, key: str) -> Bucket:
    return read_fields(Bucket, value if isinstance(value, Mapping | Bucket) else {"size": value}, key)


@dataclass(frozen=True, kw_only=True)
class Image(Settings):
    _prefix = "image."
    size: tuple[int, int] | None = setting(_size, None)
    tokens: int | None = setting(integer(1), None)
    token_id: int | None = setting(integer(0, 2**31 - 2), None)
    resize: str | None = setting(choice("crop", "pad", "stretch"), None)
    mean: tuple[float, ...] | None = setting(_channels(real(0, 1)), None)
    std: tuple[float, ...] | None = setting(_channels(real(1e-6, 1)), None)
    processor: str | None = setting(text, None)
    min_pixels: int | None = setting(integer(1), None)
    max_pixels: int | None = setting(integer(1), None)
    buckets: tuple[Bucket, ...] = setting(several(_bucket), ())
    bucket_run: int = setting(integer(1), 64)
    augment: str | None = setting(function_name, None)
    decode: str = setting(choice("exact", "fast"), "exact")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.processor and (
            clash := next((key for key in ("size", "resize", "buckets") if getattr(self, key)), None)
        ):
            raise RecipeError(f"`image.{clash}` goes only without `image.processor`.")

    def check_alone(self) -> None:
        """For a recipe that has no `processor`."""
        if not self.processor and (clash := next((key for key in PIXEL_KEYS if getattr(self, key)), None)):
            raise RecipeError(f"`image.{clash}` goes only with `image.processor`.")
        if any(each.frames for each in self.buckets):
            raise RecipeError("A bucket of `image` has `frames`, which is for those of `video`. Remove it.")
        if not self.processor and not (self.size or self.buckets):
            raise RecipeError("`image` does not say how large pictures are. Add `size`, `buckets` or `processor`.")
        if not self.processor and not (self.tokens or (self.buckets and all(each.tokens for each in self.buckets))):
            raise RecipeError("`image.tokens` is missing. Add it: it is how many placeholders a picture takes.")


@dataclass(frozen=True, kw_only=True)
class Video(Settings):
    _prefix = "video."
    frames: int | None = setting(integer(1, 4096), None)
    fps: float | None = setting(real(1e-6), None)
    max_frames: int | None = setting(integer(1, 4096), None)
    token_id: int | None = setting(integer(0, 2**31 - 2), None)
    size: tuple[int, int] | None = setting(_size, None)
    tokens: int | None = setting(integer(1), None)
    resize: str | None = setting(choice("crop", "pad", "stretch"), None)
    mean: tuple[float, ...] | None = setting(_channels(real(0, 1)), None)
    std: tuple[float, ...] | None = setting(_channels(real(1e-6, 1)), None)
    processor: str | None = setting(text, None)
    min_pixels: int | None = setting(integer(1), None)
    max_pixels: int | None = setting(integer(1), None)
    buckets: tuple[Bucket, ...] = setting(several(_bucket), ())
    bucket_run: int = setting(integer(1), 64)
    augment: str | None = setting(function_name, None)
    frame_rate: float | None = setting(real(1e-6), None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.frames and self.fps:
            raise RecipeError("`video` needs either `frames` or `fps`. Give one.")
        if self.has_size() and (clash := next((key for key in PIXEL_KEYS if getattr(self, key)), None)):
            raise RecipeError(f"`video.{clash}` goes only without `video.size` and `video.buckets`. Remove one.")
        if self.buckets and not all(each.frames or self.frames for each in self.buckets):
            raise RecipeError("A bucket of `video` has no `frames`. Give it some, or give `video.frames` for all.")

    def has_size(self) -> bool:
        return bool(self.size or self.buckets)

    def rate_of_lists(self) -> float:
        return self.frame_rate or self.fps or 2.0

    def check_alone(self, image: Image | None) -> None:
        """For a recipe that has no `processor`."""
        if self.processor or (image and image.processor and not self.has_size()):
            return
        if not (self.frames or self.fps or self.buckets):
            raise RecipeError("`video` needs either `frames` or `fps`. Give one.")
        if clash := next((key for key in PIXEL_KEYS if getattr(self, key)), None):
            raise RecipeError(f"`video.{clash}` goes only with a processor. Name one, or remove the key.")
        if not self.has_size() and image is None:
            raise RecipeError("`video` does not say how large frames are. Add `size`, `buckets` or an `image` section.")
        frames = self.as_image(image)
        if not (frames.tokens or (frames.buckets and all(each.tokens for each in frames.buckets))):
            raise RecipeError(
                "`video.tokens` is missing. Add it: it is how many placeholders a frame takes, 1 or more."
            )

    def as_image(self, image: Image | None) -> Image:
        """How each frame is prepared: as pictures are, but for the keys that are given here."""
        own = {key: value for key in FRAME_KEYS if (value := getattr(self, key))}
        usual = {key: getattr(image, key) for key in FRAME_KEYS if image}
        if self.has_size() or self.processor:
            usual = {key: usual.get(key) for key in ("mean", "std", *(("tokens", "resize") if self.has_size() else ()))}
        return Image(**usual | own)


@dataclass(frozen=True, kw_only=True)
class Audio(Settings):
    _prefix = "audio."
    sample_rate: int = setting(integer(4000, 192_000), 16_000)
    mels: int = setting(integer(1, 256), 80)
    max_seconds: float = setting(real(0.1, 3600), 30.0)
    processor: str | None = setting(text, None)
    pool: int = setting(integer(1), 1)
    token_id: int | None = setting(integer(0, 2**31 - 2), None)
