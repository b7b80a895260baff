"""Makes a text safe to post in public, by keeping only the terms that are known to be public.

The doctor's report and every conformance result pass through `public_text`. See docs/conformance.md.
"""

from __future__ import annotations

import re

from . import _vocabulary
from ._terms import is_public, own_names

HIDDEN = "<hidden>"

_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|\r")
# A term is kept or hidden as a whole, so that no part of a host name or a mail address is left over.
_NEXT = re.compile(
    r"(?P<chip>\bApple M\d+( Pro| Max| Ultra)?(?![^\s,)]))"
    r"""|(?<!\w)(?P<mark>["'`])(?P<quoted>.{0,500}?)(?P=mark)(?!\w)"""
    rf"|[^{re.escape(_vocabulary.SEPARATORS)}]*[^{re.escape(_vocabulary.SEPARATORS)}.:]"
)
# A path may hold spaces and brackets, so it runs on to the suffix of a file or to the end of the clause.
_END_OF_PATH = re.compile(
    r"\.(py|so[.\d]*?|dylib|cpp|mm|bin|json|pt|safetensors)(:\d+)*(?=[.:,)\]]*(\s|$))(?![^\s:]* \S*[/\\])"
    r"""|(?=:\s|\.?$|([.,;]\s|["'`)\]]\B)(?!.*[/\\]))""",
    re.MULTILINE,
)
_PUBLIC_KIND_OF_FILE = re.compile(r"test_\w+\.py|.+\.(so[.\d]*|dylib|mm)")
_PHRASE_LETTERS = 12


def public_text(text: str) -> str:
    """Replace each private path with `<path>`, and each other term that is not public with `<hidden>`."""
    text = _TERMINAL_CODE.sub("", text)
    return _rewritten(text, 0, len(text), own_names())


def _rewritten(text: str, done: int, stop: int, names: frozenset[str]) -> str:
    pieces = []
    while found := _NEXT.search(text, done, stop):
        term, (start, end) = found[0], found.span()
        if found["mark"]:
            term = found["mark"] + _quotation(found, names) + found["mark"]
        elif not (found["chip"] or is_public(term, names) or _is_in_our_sentence(found)):
            folders = re.match(r".*[/\\]", term)
            if folders and (tail := _END_OF_PATH.search(text, start + folders.end(), stop)):
                end = max(end, tail.end())
                term = _path(text[start:end], names)
            else:
                version = re.match(r"\d+(\.\d+){1,2}(a\d|\.dev\d+)?\+", term)
                term = version[0] + HIDDEN if version else HIDDEN
        pieces += [text[done:start], term]
        done = end
    return "".join([*pieces, text[done:stop]])


def _quotation(found: re.Match[str], names: frozenset[str]) -> str:
    """Programs put the user's values in quotes, so a quotation is kept whole or not at all."""
    quoted = found["quoted"]
    if _rewritten(found.string, *found.span("quoted"), names) != quoted:
        return _path(quoted, names) if re.search(r"[/\\]", quoted) else HIDDEN
    is_word_in_quotes = found["mark"] != "`" and _vocabulary.PLAIN_WORD.fullmatch(quoted)
    return HIDDEN if is_word_in_quotes and not _vocabulary.has(f'"{quoted}"') else quoted


def _is_in_our_sentence(found: re.Match[str]) -> bool:
    """A user whose folder is called `code` must still be able to read "torch has no code for gfx1031"."""
    text, (start, end) = found.string, found.span()
    phrases = text[max(0, start - _PHRASE_LETTERS) : end], text[start : end + _PHRASE_LETTERS]
    shortest = len(found[0]) + _PHRASE_LETTERS - 1  # so that indentation does not pass for a phrase
    whole = [phrase for phrase in phrases if len(" ".join(phrase.split())) >= shortest]
    return _vocabulary.has(found[0]) and any(phrase in _vocabulary.our_source() for phrase in whole)


def _path(path: str, names: frozenset[str]) -> str:
    """Keep the line number, and the end of the path if that names a library's file."""
    line = found[0] if (found := re.search(r"(:\d+)+$", path)) else ""
    parts = re.split(r"[/\\]+", path.removesuffix(line))
    for start in range(max(0, len(parts) - 10), len(parts)):
        if (file := "/".join(parts[start:])) in _vocabulary.of_the_libraries().files:
            return f"<path>/{file}{line}"
    is_torch_source = re.search(r"/(aten/src/ATen|c10|torch/csrc)/[\w/]+\.(cpp|cu|h|mm)$", "/".join(parts))
    if is_torch_source or (_PUBLIC_KIND_OF_FILE.fullmatch(parts[-1]) and is_public(parts[-1], names)):
        return f"<path>/{parts[-1]}{line}"
    return f"<path>{line}" if parts[-1].endswith(".py") else "<path>"
