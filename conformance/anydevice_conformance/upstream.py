"""Upstream's own tests, at the installed version: from its sdist, cached, or from a checkout."""

from __future__ import annotations

import hashlib
import http.client
import importlib.metadata
import io
import re
import tarfile
import tempfile
import urllib.parse
import urllib.request
import zlib
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import msgspec
import platformdirs

from .errors import ConformanceError

LIBRARIES = ("accelerate", "diffusers", "peft", "transformers")
_INDEX = "https://pypi.org/simple"
_MAX_BYTES = 256 * 2**20


class _File(msgspec.Struct):
    filename: str
    url: str
    hashes: dict[str, str]


class _Project(msgspec.Struct):
    files: list[_File]


def by_library(checkouts: Sequence[Path]) -> dict[str, Path]:
    found = {}
    for checkout in checkouts:
        libraries = [name for name in LIBRARIES if (checkout / "src" / name / "__init__.py").is_file()]
        if not libraries or not (checkout / "tests").is_dir():
            raise ConformanceError(
                f"{checkout} is no checkout of {', '.join(LIBRARIES[:-1])} or {LIBRARIES[-1]}. "
                "Name the folder with src and tests."
            )
        found[libraries[0]] = checkout.resolve()
    return found


def describe_checkout(library: str, checkout: Path) -> str:
    source = (checkout / "src" / library / "__init__.py").read_text(errors="replace")
    version = (
        match[1] if (match := re.search(r'^__version__ = "(.{1,40})"', source, re.MULTILINE)) else "unknown"
    )
    installed = importlib.metadata.version(library)
    mismatch = "" if version == installed else f", though {installed} is installed and tested"
    return f"The {library} tests came from a checkout of version {version}{mismatch}."


def fetch(library: str, index: str = _INDEX) -> Path:
    """The folder that holds the `tests` of the installed release."""
    version = importlib.metadata.version(library)
    folder = platformdirs.user_cache_path("hf-anydevice") / "upstream" / f"{library}-{version}"
    if not (folder / "tests").is_dir():
        try:
            unpack_tests(_download(index, library, version), folder)
        except (
            OSError,
            ValueError,
            EOFError,
            msgspec.DecodeError,
            http.client.HTTPException,
            tarfile.TarError,
            zlib.error,
        ) as error:
            raise ConformanceError(
                f"cannot get the tests of {library} {version} ({error}). Name a checkout instead:\n"
                f"  git clone --depth 1 --branch v{version} https://github.com/huggingface/{library}\n"
                f"  hf-anydevice conformance run --suite {library} --checkout {library}"
            ) from None
    if library == "peft":  # its tests import each other, and its sdist leaves this out
        (folder / "tests" / "__init__.py").touch()
    return folder


def unpack_tests(archive: bytes, folder: Path) -> None:
    """Only plain files under `tests`, so no link or device is ever made. All of them, or none."""
    folder.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=folder) as staging,
        tarfile.open(fileobj=io.BytesIO(archive)) as sdist,
    ):
        size = 0
        for member in sdist:
            name = PurePosixPath(member.name)
            if name.is_absolute() or ".." in name.parts or re.search(r"[\\:]", member.name):
                raise ValueError(f"the archive's {member.name!r} lies outside its folder")
            if (size := size + member.size) > _MAX_BYTES:
                raise ValueError(f"the archive unpacks to more than {_MAX_BYTES >> 20} MiB")
            if member.isfile() and name.parts[1:2] == ("tests",) and (content := sdist.extractfile(member)):
                target = Path(staging, *name.parts[1:])
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(content.read())
        if not Path(staging, "tests").is_dir():
            raise ValueError("the archive holds no tests")
        try:
            Path(staging, "tests").rename(folder / "tests")
        except OSError:
            if not (folder / "tests").is_dir():  # or else another run was quicker
                raise


def _download(index: str, library: str, version: str) -> bytes:
    page = f"{index}/{library}/"
    listing = msgspec.json.decode(_get(page, "application/vnd.pypi.simple.v1+json"), type=_Project)
    for file in listing.files:
        if file.filename == f"{library.replace('-', '_')}-{version}.tar.gz":
            archive = _get(urllib.parse.urljoin(page, file.url), "*/*")
            if hashlib.sha256(archive).hexdigest() != file.hashes.get("sha256"):
                raise ValueError("the download does not match its checksum")
            return archive
    raise ValueError("PyPI has no source archive of this version")


def _get(url: str, accept: str) -> bytes:
    with urllib.request.urlopen(
        urllib.request.Request(url, headers={"Accept": accept}), timeout=60
    ) as response:
        return response.read(_MAX_BYTES)
