"""The `image`, `video` and `audio` sections of a recipe."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ..errors import RecipeError
from .schema import Reader, Settings, choice, function_name, integer, read_fields, real, refuse, setting, several, text

KINDS = ("image", "video", "audio")
PIXEL_KEYS = ("processor", "min_pixels", "max_pixels")
FRAME_KEYS = ("size", "tokens", "resize", "mean", "std", "buckets", *PIXEL_KEYS)
"""These keys of `image` say how a picture is prepared, and `video` has them for its frames."""
DEFAULT_FRAME_RATE = 2.0


def _size(value: object, key: str) -> tuple[int, int]:
    """Reads [height, width], or one number for a square."""
    sides = several(integer(1, 8192))(value, key)
    if len(sides) > 2:
        raise refuse(key, value, "Use one number, or [height, width].")
    return sides[0], sides[-1]


def _channels(read_one: Reader[float]) -> Reader[tuple[float, ...]]:
    """Returns the reader of a number for each colour channel, or of one number for all three."""

    def read(value: object, key: str) -> tuple[float, ...]:
        values = several(read_one)(value, key)
        if len(values) not in (1, 3):
            raise refuse(key, value, "Use one number, or one each for red, green and blue.")
        return values * 3 if len(values) == 1 else values

    return read


def _keys_set_in(section: Settings, keys: Iterable[str]) -> list[str]:
    return [key for key in keys if getattr(section, key)]


@dataclass(frozen=True, kw_only=True)
class Bucket(Settings):
    """A Bucket is one of the sizes that pictures or clips are sorted into. A micro-batch has only one."""

    _prefix = "image.buckets[]."
    size: tuple[int, int] = setting(_size)
    tokens: int | None = setting(integer(1), None)
    frames: int | None = setting(integer(1, 4096), None)


def _bucket(value: object, key: str) -> Bucket:
    if not isinstance(value, Mapping | Bucket):
        value = {"size": value}
    return read_fields(Bucket, value, key)


@dataclass(frozen=True, kw_only=True)
class Image(Settings):
    """The `image` section says how pictures become tensors, and how many placeholders each takes."""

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
        clashing = _keys_set_in(self, ("size", "resize", "buckets"))
        if self.processor and clashing:
            raise RecipeError(f"`image.{clashing[0]}` goes only without `image.processor`.")

    def has_token_counts(self) -> bool:
        """Returns whether the section says how many placeholders a picture of each size takes."""
        if self.tokens:
            return True
        return bool(self.buckets) and all(bucket.tokens for bucket in self.buckets)

    def check_complete(self) -> None:
        """Checks that the section says all that is needed in a recipe that has no top-level `processor`."""
        if self.processor:
            return
        clashing = _keys_set_in(self, PIXEL_KEYS)
        if clashing:
            raise RecipeError(f"`image.{clashing[0]}` goes only with `image.processor`.")
        if any(bucket.frames for bucket in self.buckets):
            raise RecipeError("A bucket of `image` has `frames`, which is for those of `video`. Remove it.")
        if not self.size and not self.buckets:
            raise RecipeError("`image` does not say how large pictures are. Add `size`, `buckets` or `processor`.")
        if not self.has_token_counts():
            raise RecipeError("`image.tokens` is missing. Add it: it is how many placeholders a picture takes.")


@dataclass(frozen=True, kw_only=True)
class Video(Settings):
    """The `video` section says which frames of a video are taken, and how they become tensors."""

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
    decode: str = setting(choice("exact", "keyframes"), "exact")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.frames and self.fps:
            raise RecipeError("`video` needs either `frames` or `fps`. Give one.")
        clashing = _keys_set_in(self, PIXEL_KEYS)
        if self.has_size() and clashing:
            raise RecipeError(f"`video.{clashing[0]}` goes only without `video.size` and `video.buckets`. Remove one.")
        if self.buckets and not all(bucket.frames or self.frames for bucket in self.buckets):
            raise RecipeError("A bucket of `video` has no `frames`. Give it some, or give `video.frames` for all.")

    def has_size(self) -> bool:
        return bool(self.size or self.buckets)

    def rate_of_lists(self) -> float:
        """Returns the frame rate that is assumed for a video that is stored as a list of pictures."""
        return self.frame_rate or self.fps or DEFAULT_FRAME_RATE

    def check_complete(self, image: Image | None) -> None:
        """Checks that the section says all that is needed in a recipe that has no top-level `processor`."""
        uses_image_processor = image is not None and image.processor and not self.has_size()
        if self.processor or uses_image_processor:
            return
        if not (self.frames or self.fps or self.buckets):
            raise RecipeError("`video` needs either `frames` or `fps`. Give one.")
        clashing = _keys_set_in(self, PIXEL_KEYS)
        if clashing:
            raise RecipeError(f"`video.{clashing[0]}` goes only with a processor. Name one, or remove the key.")
        if not self.has_size() and image is None:
            raise RecipeError("`video` does not say how large frames are. Add `size`, `buckets` or an `image` section.")
        if not self.as_image(image).has_token_counts():
            raise RecipeError(
                "`video.tokens` is missing. Add it: it is how many placeholders a frame takes, 1 or more."
            )

    def as_image(self, image: Image | None) -> Image:
        """Returns how each frame is prepared: as pictures are, except for the keys that this section sets."""
        inherited: tuple[str, ...]
        if self.has_size():
            inherited = ("mean", "std", "tokens", "resize")
        elif self.processor:
            inherited = ("mean", "std")
        else:
            inherited = FRAME_KEYS
        values = {key: getattr(image, key) for key in inherited} if image else {}
        for key in _keys_set_in(self, FRAME_KEYS):
            values[key] = getattr(self, key)
        return Image(**values)


@dataclass(frozen=True, kw_only=True)
class Audio(Settings):
    """The `audio` section says how sounds become spectrograms, and how many frames share a placeholder."""

    _prefix = "audio."
    sample_rate: int = setting(integer(4000, 192_000), 16_000)
    mels: int = setting(integer(1, 256), 80)
    max_seconds: float = setting(real(0.1, 3600), 30.0)
    processor: str | None = setting(text, None)
    pool: int = setting(integer(1), 1)
    token_id: int | None = setting(integer(0, 2**31 - 2), None)
