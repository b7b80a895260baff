"""The terms that are known to be public, because they occur in the code of this package or of a library."""

from __future__ import annotations

import builtins
import collections
import errno
import functools
import itertools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..._libraries import MENDED

SEPARATORS = " \t\n\"'`()[]{}<>,;=|*&!?#$"
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
PLAIN_WORD = re.compile(r'"?([A-Z]?[a-z]+|[A-Z]+)\d*"?')

_OUR_PACKAGES = ("hf_anydevice", "anydevice_conformance", "anydevice_simulator")
_LIBRARIES = (*MENDED, "huggingface_hub", "safetensors", "_pytest", "torch_mlu", "torchvulkan", "pytorch_ocl")
# Any word turns up somewhere in a large library, so a plain word counts only if this many files use it.
_FILES_FOR_A_PLAIN_WORD = 3
# Comments and docstrings are left out, because that is where authors and examples name people and places.
_PROSE = re.compile(r'"""[^"]*(?:"(?!"")[^"]*)*"""|# .*')
_TO_SPACES = str.maketrans(SEPARATORS, " " * len(SEPARATORS))


class Vocabulary(NamedTuple):
    terms: set[str]
    # The words that those terms are made of, such as `layer` and `norm` for `LayerNorm`.
    words: set[str]
    # Each source file, named from its package on.
    files: set[str]


def has(term: str) -> bool:
    """The libraries take seconds to read, so they are read only for a term that this package lacks."""
    return term.lower() in _our_terms() or term.lower() in of_the_libraries().terms


@functools.cache
def our_source() -> str:
    files = [*_files(_OUR_PACKAGES, sys.path, "*.py"), *_files(_OUR_PACKAGES, sys.path, "*.toml")]
    return "\n".join(_code(file) for file, _ in files)


@functools.cache
def of_the_libraries() -> Vocabulary:
    """A library counts only if it is in site-packages, because a checkout may hold the user's own changes."""
    installed = [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]
    files = dict(_files(_LIBRARIES, installed, "*.py"))
    uses: collections.Counter[str] = collections.Counter()
    for file in files:
        if not file.stem.endswith("version"):  # whoever builds the package writes such a file
            uses.update(_terms_in(_code(file)))
    terms = {
        term
        for term, count in uses.items()
        if (count >= _FILES_FOR_A_PLAIN_WORD or not PLAIN_WORD.fullmatch(term)) and term[0] not in "/\\~"
    }
    words = set(" ".join(WORD.findall(" ".join(terms | _our_terms()))).lower().split())
    names = {*files.values(), *(name for _, name in _files(_OUR_PACKAGES, sys.path, "*.py"))}
    return Vocabulary({term.lower() for term in terms}, words, names)


@functools.cache
def _our_terms() -> set[str]:
    """With what Python and the system say, and what only drivers and their makers say."""
    more = [*dir(builtins), *Path(__file__).with_name("more_words.txt").read_text(encoding="utf-8").split()]
    text = " ".join([our_source(), *(f'"{word}"' for word in more), *map(os.strerror, errno.errorcode)])
    return _terms_in(text.lower())


def _terms_in(code: str) -> set[str]:
    """A word that the code has in quotes is listed a second time, with its quotes."""
    terms = {term.rstrip(".:") for term in set(code.translate(_TO_SPACES).split())}
    attributes = [part for term in terms if "." in term and "/" not in term for part in term.split(".")]
    return {*terms, *attributes, *re.findall(r'"\w+"', code)} - {""}


def _files(packages: tuple[str, ...], folders: list[str], pattern: str) -> Iterator[tuple[Path, str]]:
    for folder, package in itertools.product(folders, packages):
        for file in Path(folder, package).rglob(pattern):
            if os.access(file, os.R_OK):
                yield file, file.relative_to(folder).as_posix()


def _code(file: Path) -> str:
    return _PROSE.sub(" ", file.read_text(encoding="ascii", errors="ignore"))
