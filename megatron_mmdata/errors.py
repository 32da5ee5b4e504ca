"""The package's errors, and helpers for their messages. A message names the file or key, the cause and the remedy."""

import numbers
import re
import reprlib


class MMDataError(Exception):
    """The base of every error that this package raises on purpose."""


class RecipeError(MMDataError, ValueError):
    """The recipe or an argument is wrong, or does not suit the topology or the checkpoint."""


class DataError(MMDataError):
    """A file is missing or damaged, or too many of its samples are unusable."""


class Unreachable(DataError):
    """A file cannot be reached: it is missing, the right to it is refused, or its server is down."""


class PastLimit(ValueError):
    """A reader refuses input that may be sound, but is too large. This reaches the user as a DataError."""


LOGIN = re.compile(r"(?<=://)(?:[^/:@\[\s]*:(?!\d+(?:[/?#\s]|$))[^@\n]{0,256}@(?:[^/\n]{0,256}@)?|[^/?\s]*@)?")
"""This matches a URL's user and password, if it has them. People paste passwords with slashes and spaces unescaped."""
_QUERY = re.compile(r"(https?://[^\s?]*)\?(?!#)[^\s'\"]+|\?[^\s'\"]*=[^\s'\"]*", re.IGNORECASE)
_KEY = re.compile(r"(AWSAccessKeyId>|Credential=|Signature=|AccountKey=|Bearer )[^\s<,]+", re.IGNORECASE)


def scrub(text: object) -> str:
    """Returns any text, such as another library's message, without the credentials that it may quote."""
    return _KEY.sub(r"\1...", _QUERY.sub(r"\1?...", LOGIN.sub("", str(text))))


class _ShortRepr(reprlib.Repr):
    """_ShortRepr removes credentials before it shortens a value, since half a URL no longer shows where they end."""

    def repr_str(self, text: str, level: int) -> str:
        return super().repr_str(scrub(text) if "://" in text else text, level)

    def repr_instance(self, value: object, level: int) -> str:
        if isinstance(value, str):
            return self.repr_str(str(value), level)
        return scrub(super().repr_instance(value, level))


_SHORT_REPR = _ShortRepr()
_SHORT_REPR.maxstring = 80
_SHORT_REPR.maxother = 80
_SHORT_REPR.maxlevel = 2


def shown(value: object) -> str:
    """Returns a user's value for a message: shortened, with control characters escaped and no URL's credentials."""
    return _SHORT_REPR.repr(value)


def check_count(name: str, value: object, minimum: int) -> int:
    """Returns an argument as an int, or raises RecipeError unless it is a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise RecipeError(f"{name} is {shown(value)}. Use a whole number, {minimum} or more.")
    return int(value)
