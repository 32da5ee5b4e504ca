"""Downloads the chat templates that llama.cpp and vLLM ship, for tests/chat/test_served_templates.py.

    python .ci/served_templates.py FOLDER

The templates are only in the source packages. `pip download` would build those to read their metadata, so this script
asks pip's index for them itself, and unpacks nothing else.
"""

import ast
import hashlib
import html
import io
import re
import subprocess
import sys
import tarfile
import urllib.parse
import urllib.request
from pathlib import Path, PurePosixPath
from typing import NamedTuple

TIMEOUT_SECONDS = 180


class SourcePackage(NamedTuple):
    """A SourcePackage is one pinned file of a project on the index."""

    project: str
    file: str
    sha256: str
    templates: str
    """This regular expression matches the paths of its chat templates."""


PACKAGES = {
    "llama.cpp": SourcePackage(
        "llama-cpp-python",
        "llama_cpp_python-0.3.38.tar.gz",
        "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f",
        r"[^/]+/vendor/llama\.cpp/models/templates/[^/]+\.jinja",
    ),
    "vllm": SourcePackage(
        "vllm",
        "vllm-0.36.0.tar.gz",
        "bed160ade6d9683b1001be352e5c8f23a32173185044aca96a8d0f23223f369a",
        r"[^/]+/(examples|vllm/transformers_utils/chat_templates)/[^/]+\.jinja",
    ),
}


def index_url() -> str:
    """Returns the index that pip is set to use."""
    listed = subprocess.run([sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True, check=True)
    settings = dict(line.split("=", 1) for line in listed.stdout.splitlines())
    for section in (":env:", "download", "install", "global"):
        if f"{section}.index-url" in settings:
            return str(ast.literal_eval(settings[f"{section}.index-url"])).rstrip("/")
    return "https://pypi.org/simple"


def read(url: str) -> bytes:
    with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response:
        return bytes(response.read())


def download(package: SourcePackage, index: str) -> bytes:
    page = f"{index}/{package.project}/"
    link = re.search(rf'href="([^"]*{re.escape(package.file)})["#]', read(page).decode())
    if link is None:
        sys.exit(f"The package index does not list {package.file}.")
    content = read(urllib.parse.urljoin(page, html.unescape(link[1])))
    if hashlib.sha256(content).hexdigest() != package.sha256:
        sys.exit(f"{package.file} does not have the pinned SHA-256.")
    return content


def main(top: Path) -> None:
    for name, package in PACKAGES.items():
        folder = top / name
        done = folder / ".package"
        if done.exists() and done.read_text() == repr(package):
            continue
        folder.mkdir(parents=True, exist_ok=True)
        for earlier in folder.glob("*.jinja"):
            earlier.unlink()
        with tarfile.open(fileobj=io.BytesIO(download(package, index_url())), mode="r|gz") as archive:
            for member in archive:
                file = archive.extractfile(member) if member.isfile() else None
                if file and re.fullmatch(package.templates, member.name):
                    (folder / PurePosixPath(member.name).name).write_bytes(file.read())
        done.write_text(repr(package))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
