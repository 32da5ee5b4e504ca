"""Finds which stretch of a recording or a video a record means.

    {"audio_filepath": "a.wav", "offset": 2, "duration": 1}         seconds 2 to 3
    {"video": "a.mp4", "start_time": "00:01:00", "end_time": 75}    seconds 60 to 75
    {"audio": {"path": "a.wav", "start_ms": 500, "end_ms": 900}}    an item may have its own

Many datasets store a clip that is already cut, with its times in the original. Such a file is used whole.
"""

import enum
import math
import numbers
import re
from collections.abc import Mapping
from typing import NamedTuple

from ..errors import shown
from ..formats.records import Bad, Blob
from ..media.blobs import WHOLE, Stretch
from ..media.tracks import extent_of

ROUNDING_SECONDS = 0.1
"""A time that is within so many seconds of a file's end means that end."""
MAX_OVERSHOOT_SECONDS = 1.0
MAX_OVERSHOOT_SHARE = 0.05
"""A stretch may end after its file by these seconds and this share of its length. A cut video may miss by half."""
CLOCK_TIME = re.compile(r"(?:(\d+):)?(\d+):(\d\d(?:[.,]\d*)?)")


class Role(enum.Enum):
    START = enum.auto()
    END = enum.auto()
    DURATION = enum.auto()


class Unit(enum.Enum):
    SECONDS = enum.auto()
    MILLISECONDS = enum.auto()
    FRAMES = enum.auto()
    SAMPLES = enum.auto()


class _Meaning(NamedTuple):
    """A _Meaning is what the name of a field says of its value."""

    role: Role
    unit: Unit
    kind: str | None
    """This is None if the field is for sounds and videos alike."""


ROLE_WORDS = {"offset": Role.START, "start": Role.START, "begin": Role.START, "end": Role.END, "stop": Role.END}
SECOND_WORDS = ("", "time", "timestamp", "s", "sec", "secs", "second", "seconds")
UNIT_WORDS = dict.fromkeys(SECOND_WORDS, Unit.SECONDS) | {"ms": Unit.MILLISECONDS, "time_ms": Unit.MILLISECONDS}


def _meanings() -> dict[str, _Meaning]:
    """Returns the meaning of each name. Those that name a kind of media come first, and so win."""
    meanings = {}
    for prefix in ("video", "audio", "clip", "segment", ""):
        kind = prefix if prefix in ("video", "audio") else None
        for role_word, role in {**ROLE_WORDS, "duration": Role.DURATION}.items():
            if kind and role is Role.DURATION:  # `video_duration` is the length of the whole file.
                continue
            for unit_word, unit in UNIT_WORDS.items():
                meanings["_".join(filter(None, (prefix, role_word, unit_word)))] = _Meaning(role, unit, kind)
    for word, role in (("start", Role.START), ("end", Role.END)):
        for name in (f"{word}time", f"{word} time", f"time_{word}", f"timestamp_{word}", f"t_{word}"):
            meanings[name] = _Meaning(role, Unit.SECONDS, None)
        meanings[f"{word}_frame"] = meanings[f"frame_{word}"] = _Meaning(role, Unit.FRAMES, "video")
        meanings[f"{word}_sample"] = _Meaning(role, Unit.SAMPLES, "audio")
    return meanings


STRETCH_FIELDS = _meanings()
_RANKS = {name: rank for rank, name in enumerate(STRETCH_FIELDS)}


class Time(NamedTuple):
    """A Time is the value of one field that bounds a stretch."""

    field: str
    value: float
    unit: Unit

    def seconds(self, rate: float) -> float:
        return self.value / {Unit.SECONDS: 1, Unit.MILLISECONDS: 1000}.get(self.unit, rate)


Times = Mapping[Role, Time]


def times_in(fields: Mapping[str, object], kind: str, number: int = 0, count: int = 1) -> Times:
    """Returns the times that a record or an item gives for the item of that number, of `count` of its kind."""
    given = {str(key).strip().lower(): value for key, value in fields.items()}
    times: dict[Role, Time] = {}
    for name in sorted(given.keys() & STRETCH_FIELDS.keys(), key=_RANKS.__getitem__):
        role, unit, own_kind = STRETCH_FIELDS[name]
        value = given[name]
        if isinstance(value, list):
            if len(value) != count:  # These are the times of its words or its events.
                continue
            value = value[number]
        if role in times or own_kind not in (None, kind):
            continue
        amount = _as_number(value)
        if amount is None:
            if isinstance(value, str) and value.strip() and (own_kind or name == "offset"):
                raise Bad(f"its {name!r} is {shown(value)}, which is not a time")
            continue  # A `start_time` may be a date, and a `duration` a word.
        if amount < 0 and role is Role.START:
            raise Bad(f"its {name!r} is {amount:g}, which is before the start of its {kind}")
        if amount > 0 or role is Role.START or (amount == 0 and role is Role.END):  # Less means "to the end".
            times[role] = Time(name, amount, unit)
    return times


def _as_number(value: object) -> float | None:
    """Returns a number, or a string such as `1.5` or `00:01:02.5`, as a float. Anything else gives None."""
    if isinstance(value, str) and (clock := CLOCK_TIME.fullmatch(value.strip())):
        return 3600 * float(clock[1] or 0) + 60 * float(clock[2]) + float(clock[3].replace(",", "."))
    if hasattr(value, "total_seconds"):
        return float(value.total_seconds())
    if isinstance(value, bool) or not isinstance(value, numbers.Number | str):
        return None
    try:
        amount = float(value)  # type: ignore[arg-type]
    except (ValueError, OverflowError, TypeError):
        return None
    return amount if math.isfinite(amount) else None


def stretch_in(blob: Blob, kind: str, times: Times, *, is_nemo: bool) -> Stretch:
    """Returns the stretch of a file that some times mean, and raises Bad if they do not fit it.

    A duration with no start only describes the file. In a NeMo manifest it cuts, and no file is already cut.
    """
    if not times or (times.keys() == {Role.DURATION} and not is_nemo):
        return WHOLE
    if times.keys() == {Role.DURATION} and _wav_seconds(blob) <= times[Role.DURATION].seconds(1) + ROUNDING_SECONDS:
        return WHOLE  # This spares the usual manifest a second look at each file.
    length, rate = extent_of(blob, kind)
    start = times[Role.START].seconds(rate) if Role.START in times else 0.0
    end = math.inf
    if Role.END in times:
        end = times[Role.END].seconds(rate)
    elif Role.DURATION in times:
        end = start + times[Role.DURATION].seconds(rate)

    if start == 0 and end >= length - ROUNDING_SECONDS and Role.END not in times:
        return WHOLE
    if start < end <= length or (start < length and end == math.inf):
        return WHOLE if start == 0 and end >= length - ROUNDING_SECONDS else Stretch(start, end)
    if start < end < math.inf:
        tolerance = MAX_OVERSHOOT_SECONDS + MAX_OVERSHOOT_SHARE * (end - start)
        overshoot = end - length
        error_if_cut = abs(length - (end - start))
        cut_tolerance = 2 * ROUNDING_SECONDS if kind == "audio" else tolerance / 2
        is_cut = not is_nemo and error_if_cut <= min(overshoot, cut_tolerance, (end - start) / 2)
        if is_cut or (start == 0 and overshoot <= tolerance):
            return WHOLE
        if start < length and overshoot <= min(tolerance, length - start):
            return Stretch(start)
    listed = " and ".join(f"{time.field!r} {time.value:g}" for time in times.values())
    raise Bad(
        f"its {kind} has {length:.2f} seconds, which do not hold the stretch of {listed} "
        "(with `map`, give the times in seconds, or leave them out if the file is already cut)"
    )


def _wav_seconds(blob: Blob) -> float:
    """Returns the most that a plain WAV file of this size can hold, and infinity for any other file."""
    head = blob.head(32)
    bytes_per_second = int.from_bytes(head[28:32], "little")
    is_wav = head.startswith(b"RIFF") and head[8:16] == b"WAVEfmt "
    return blob.size / bytes_per_second if is_wav and bytes_per_second else math.inf
