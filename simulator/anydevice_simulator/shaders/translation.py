"""Turns preprocessed Metal into C++, and refuses what Metal's compiler would and a C++ compiler would not."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

SPACES = ("device", "constant", "threadgroup", "thread")
MOST_BUFFERS = 31
# What `#include <metal_stdlib>` is preprocessed to.
LIBRARY_MARK = "__has_metal_library__"

_SPACE = "|".join(SPACES)
_ATTRIBUTE = r"\[\[.*?\]\]"
_KERNEL = re.compile(
    r"(?P<template>\btemplate\s*(?P<generic><[^;{}()]*?>)?\s*)?"
    r"(?:\[\[\s*host_name\((?P<host_name>[^()]*)\)\s*\]\]\s*)?"
    r"(?:\bkernel\b|\[\[\s*kernel\s*\]\])\s*void\s+(?P<function>\w+\s*(?:<[^;{}()]*>)?)\s*"
    r"\((?P<parameters>(?:[^()]|\([^()]*\))*)\)"
)
_BUILT_IN = r"(?:packed_)?(?:u?(?:char|short|int|long)|half|bfloat|float|bool)[234]?|u?int\d+_t|void"
_FORBIDDEN = r"\b(double|long\s+long|goto|new|delete|virtual|throw|try|typeid|dynamic_cast|register|asm)\b"


class Kernel(NamedTuple):
    name: str
    # The call in C++, from `buffers` and `place`.
    call: str
    buffers: int


class Shader(NamedTuple):
    text: str
    kernels: list[Kernel]

    def as_cpp(self, marked: str | None = None) -> str:
        """C++ has no address spaces. One may be marked as volatile, which no pointer can shed unnoticed."""

        def without_spaces(text: str) -> str:
            # A variable of the program is left unmarked, since it may be needed as a constant expression.
            text = re.sub(r"\bconstant\b(?=[^;=(){}*&]*=)", "__constant", text)
            text = re.sub(rf"\b{marked}\b", "volatile", text) if marked else text
            text = re.sub(r"\bconst\s+(?:__)?constant\b|\b(?:__)?constant\b(?:\s+const\b)?", "const", text)
            return re.sub(rf"\b(?:{_SPACE})\b", "", text)

        cases = (
            f"case {number}: return [](const simulator::Place& place, void* const* buffers) "
            f"{{ {one.call}; }};"
            for number, one in enumerate(self.kernels)
        )
        entries = [
            "simulator::Entry find_kernel(unsigned number) { switch (number) {",
            *cases,
            "} return 0; }",
        ]
        return without_spaces("\n".join(['#include "metal_library.h"', self.text, *entries, ""]))


def translate(text: str) -> Shader:
    """Raises SyntaxError, as torch does."""
    # Spaces take the place of what the preprocessor says about lines, which keeps every offset.
    bare = re.sub(r"(?m)^#.*$", lambda line: " " * len(line[0]), text)
    for offset, complaint in _complaints(bare):
        raise SyntaxError(f"program_source:{_line(text, offset)}: error: {complaint}")
    kernels = [_kernel(found) for found in _KERNEL.finditer(bare) if not found["generic"]]
    text = re.sub(rf"{_ATTRIBUTE}|\bkernel\b|{LIBRARY_MARK}", "", text)
    variable = r"\bthreadgroup\s+([\w:<>, ]+?)\s+(\w+)\s*((?:\[[^;]*\])?)\s*;"
    shared = r"static threadgroup \1 \2\3; simulator::share((void*)&\2, sizeof \2);"
    return Shader(re.sub(variable, shared, text), kernels)


def _line(text: str, offset: int) -> int:
    *_, mark = re.finditer(r"(?m)^# (\d+) .*$", text[:offset])
    return int(mark[1]) + text.count("\n", mark.end(), offset) - 1


def _complaints(text: str) -> Iterator[tuple[int, str]]:
    for found in re.finditer(_FORBIDDEN, text):
        yield found.start(), f"'{found[1]}' is not supported in Metal"
    if LIBRARY_MARK not in text and (use := re.search(r"\bmetal\s*::|\bnamespace\s+metal\b", text)):
        yield use.start(), "<metal_stdlib> is not included"

    named = re.findall(r"\b(?:struct|class|typename|using)\s+(\w+)|\btypedef\b[^;]*?(\w+)\s*;", text)
    types = "|".join([_BUILT_IN, *{first or second for first, second in named}])
    qualifiers = rf"(?:(?:const|volatile|unsigned|{_SPACE})\s+)*"
    for found in re.finditer(rf"\b{qualifiers}(?:{types})\b\s*{qualifiers}[*&](?!&)", text):
        if not re.search(rf"\b(?:{_SPACE})\b", found[0]):
            yield found.start(), "pointer and reference types must have an explicit address space qualifier"

    for offset, statement in _statements_of_program(text):
        is_variable = re.match(r"\s*[\w:<>, ]+\s\w+\s*(\[[^=]*\]\s*)?(=|$)", statement)
        words = set(re.findall(r"\w+", statement.partition("=")[0]))
        if is_variable and words.isdisjoint({"constant", "using", "typedef", "struct", "class", "template"}):
            yield offset, "program scope variable must reside in constant address space"


def _statements_of_program(text: str) -> Iterator[tuple[int, str]]:
    """Those that end with a semicolon outside all braces."""
    depth = start = 0
    for mark in re.finditer(r"[{};]", text):
        depth += {"{": 1, "}": -1, ";": 0}[mark[0]]
        statement = text[start : mark.start()] if depth == 0 else "="
        if depth == 0 and mark[0] == ";":
            yield mark.start(), statement.replace(LIBRARY_MARK, "")
        if depth == 0 and (mark[0] == ";" or "=" not in statement.partition("{")[0] or "(" in statement):
            start = mark.end()


def _kernel(found: re.Match[str]) -> Kernel:
    arguments, index, buffers = [], -1, 0
    # A comma within angle brackets parts no parameters.
    for parameter in filter(str.strip, re.split(r",(?![^<]*>)", found["parameters"])):
        declaration = re.sub(r"\w+\s*$", "", re.sub(_ATTRIBUTE, "", parameter)).strip()
        attribute = re.search(r"\[\[\s*(\w+)\s*(?:\(\s*(\d+)\s*\))?\s*\]\]", parameter)
        if attribute and attribute[1] != "buffer":
            origin = f"place.{attribute[1]}"
        else:
            index = int(attribute[2]) if attribute else index + 1
            origin, buffers = f"buffers[{index}]", max(buffers, index + 1)
            if index >= MOST_BUFFERS or not re.search(r"\b(device|constant)\b", declaration):
                raise SyntaxError(
                    f"program_source: error: '{parameter.strip()}' must be one of {MOST_BUFFERS} buffers in "
                    "the device or constant address space"
                )
        arguments.append(f"simulator::Parameter<{declaration}>::from({origin})")
    name = "".join(re.findall(r'"([^"]*)"', found["host_name"] or "")) or found["function"].strip()
    return Kernel(name, f"{found['function']}({', '.join(arguments)})", buffers)
