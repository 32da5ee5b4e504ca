"""Recognises URLs, and keeps their credentials apart: the rest of the package sees a URL only without them."""

import re
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from ..errors import LOGIN
from ..keys import digest_of

SIGNING_PARAMETER = re.compile(
    r"x-(amz|goog|oss)-.*|(aws|oss)accesskeyid|googleaccessid|signature|expires|policy|key-pair-id|(access_)?token"
    r"|sig|s[eiprstv]|s[ip][pr]|srt|sk(oid|tid|[etsv])|download",
    re.IGNORECASE,
)
"""These parameters grant access to an object. They change from one start to the next, and do not say which it is."""
AZURE_SCHEMES = ("az", "abfs", "abfss")

real_by_public: dict[str, str] = {}


def is_url(path: str) -> bool:
    return re.match(r"[a-zA-Z][a-zA-Z0-9+]+://", path) is not None


def is_web(path: str) -> bool:
    return path.lower().startswith(("http://", "https://"))


def scheme_of(url: str) -> str:
    return url.partition("://")[0].lower()


def file_name(path: str) -> str:
    """Returns the last component of a path or a URL, without a query."""
    if is_web(path):
        path = unquote(urlsplit(path).path)
    return path.rpartition("/")[2]


def public(url: str) -> str:
    """Returns the URL with no user, password or query, and remembers those for `real`.

    A query may be all that tells two files apart, so a short hash stands for the part of it that is no signature.
    """
    if "?#" in url:  # It is public already.
        return url
    scheme, separator, rest = url.partition("://")
    found = LOGIN.match(url, len(scheme + separator))
    login = found[0] if found else ""
    if scheme.lower() in AZURE_SCHEMES and ":" not in login:  # There, the "user" is a container.
        login = ""
    bare = scheme + separator + rest[len(login) :]
    name, has_query, query = bare.partition("?")
    # Outside the web, a question mark is usually a wildcard.
    if has_query and (is_web(url) or any(SIGNING_PARAMETER.fullmatch(key) for key, _ in parse_qsl(query))):
        bare = f"{name}?#{digest_of(_naming_parameters(query))[:16]}"
    if bare != url:
        escaped_login = quote(login[:-1], safe="%:") + login[-1:]
        real_by_public[bare] = scheme + separator + escaped_login + rest[len(login) :]
    return bare


def _naming_parameters(query: str) -> list[tuple[str, str]]:
    parameters = parse_qsl(query, keep_blank_values=True)
    return sorted((key, value) for key, value in parameters if not SIGNING_PARAMETER.fullmatch(key))


def real(url: str) -> str:
    """Returns the URL that `public` was given, for a request and for nothing else."""
    return real_by_public.get(url, url)


def url_below(folder: str, name: str) -> str:
    """Returns the public URL of an object in a folder, which is reached with the folder's credentials."""
    base, mark, query = real(folder).partition("?") if is_web(folder) else (real(folder), "", "")
    return public(f"{base.rstrip('/')}/{name}{mark}{query}")


def object_name(url: str) -> str:
    """Returns a name that tells one object from another, however each is signed. It shows nothing of the query."""
    name, has_query, _ = url.partition("?")
    if not has_query or not is_web(url):
        return name
    naming = _naming_parameters(urlsplit(real(url)).query)
    return f"{name}?{digest_of(naming)}" if naming else name
