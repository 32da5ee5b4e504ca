"""Keeps credentials out of everything: the rest of the package sees a URL only without them."""

import re
from urllib.parse import unquote, urlsplit

from ..keys import digest_of

_REAL: dict[str, str] = {}


def is_url(path: str) -> bool:
    return re.match(r"[a-zA-Z][a-zA-Z0-9+]+://", path) is not None


def is_web(path: str) -> bool:
    return path.lower().startswith(("http://", "https://"))


def public(url: str) -> str:
    """The URL with no user, password or query. `real` gives them back."""
    bare = re.sub(r"(?<=://)[^/]*@", "", url, count=1)
    if is_web(url) and "?" in bare:
        bare = f"{bare.partition('?')[0]}?#{digest_of(url)[:8]}"  # a query may be all that tells two files apart
    if bare != url:
        _REAL[bare] = url
    return bare


def real(url: str) -> str:
    return _REAL.get(url, url)


def file_name(path: str) -> str:
    return (unquote(urlsplit(path).path) if is_web(path) else path).rpartition("/")[2]


def scrub(text: object) -> str:
    """Another library's message, which may quote a URL or a key."""
    cleaned = re.sub(r"\?[^\s'\"]*=[^\s'\"]*", "?...", re.sub(r"://[^/\s]*@", "://", str(text)))
    return re.sub(r"(?i)(AWSAccessKeyId>|Credential=|Signature=|Bearer )[^\s<,]+", r"\1...", cleaned)
