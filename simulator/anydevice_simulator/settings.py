"""Parse `PROFILE[,key=value…]`. Imports no torch, so that a command can check its arguments at once."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from .errors import SimulatorError

GIB = 2**30
MAX_CARDS = 16
MAX_MEMORY = 2**50


class Corruption(NamedTuple):
    operator: str
    kind: str
    # Only calls with a longer dimension than this are wrong.
    above: int


@dataclasses.dataclass(frozen=True)
class Settings:
    profile: str
    memory: int
    devices: int = 1
    missing: tuple[str, ...] = ()
    macos: tuple[int, int] = (15, 0)
    chip: str = "m3"
    max_buffer: int | None = None
    masked_nan: bool = False
    causal_leak: bool = False
    m1: bool = False
    arch: str = "gfx1100"
    rocm: tuple[int, int] = (7, 2)
    amdsmi: bool = True
    distributed: bool = True
    capability: tuple[int, int] = (5, 0)
    autoload: bool = True
    fp64: bool = False
    quirks: bool = False
    corrupt: tuple[Corruption, ...] = ()
    faults: tuple[str, ...] = ()
    shrink: int = 1
    reverse_threads: bool = False
    sanitize: bool = False

    @property
    def has_faults(self) -> bool:
        return bool(self.faults) or self.masked_nan or self.causal_leak or self.m1

    def may_spoil(self, word: str) -> bool:
        """Whether an operator with this word in its name may be wrong, so calls must reach its kernel."""
        return self.has_faults or any(word in each.operator for each in self.corrupt)

    @property
    def dispatch_key(self) -> str:
        return {"mps": "MPS", "rocm": "CUDA"}.get(self.profile, "PrivateUse1")


_DEFAULT_MEMORY = {"mps": 16 * GIB, "rocm": 24 * GIB, "mlu": 48 * GIB, "ocl": 8 * GIB}
_OPTIONS = {
    "mps": (
        *("memory", "max_buffer", "macos", "chip", "missing", "faults", "shrink"),
        *("masked_nan", "causal_leak", "m1", "distributed", "corrupt", "reverse_threads", "sanitize"),
    ),
    "rocm": ("memory", "devices", "arch", "rocm", "amdsmi", "distributed", "faults", "shrink", "corrupt"),
    "mlu": ("memory", "devices", "capability", "missing", "autoload", "corrupt"),
    "ocl": ("memory", "devices", "fp64", "quirks", "autoload", "corrupt"),
}
PROFILES = tuple(_OPTIONS)


def _match(pattern: str, text: str) -> re.Match[str]:
    if found := re.fullmatch(pattern, text, re.ASCII):
        return found
    raise ValueError(text)


def _within(number: int, highest: int) -> int:
    if 1 <= number <= highest:
        return number
    raise ValueError(number)


def _size(text: str) -> int:
    number, prefix, binary = _match(r"(\d{1,16}(?:\.\d{1,16})?)(?:([kmgt])(i?))?b?", text).groups()
    unit = (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1) if prefix else 1
    return _within(int(float(number) * unit), MAX_MEMORY)


def _version(text: str) -> tuple[int, int]:
    major, minor = _match(r"(\d{1,3})(?:\.(\d{1,3}))?(?:\.\d+)?", text).groups()
    return int(major), int(minor or 0)


def _switch(text: str) -> bool:
    return _match("(1|true|yes|on)|0|false|no|off", text)[1] is not None


def _operators(text: str) -> tuple[str, ...]:
    return tuple(_match(r"(?:aten::)?([\w.]+)", name)[1] for name in text.split("+"))


def _corruptions(text: str) -> tuple[Corruption, ...]:
    pattern = r"(?:aten::)?(\w+)(?::(scaled|nan|row|unwritten))?(?::(\d{1,18}))?"
    parts = (_match(pattern, entry).groups() for entry in text.split("+"))
    return tuple(Corruption(name, kind or "scaled", int(above or 0)) for name, kind, above in parts)


def _faults(text: str) -> tuple[str, ...]:
    return tuple(_match(r"[\w/#.-]+", name)[0].replace("_", "-") for name in text.split("+"))


_READERS: dict[str, tuple[Callable[[str], Any], str]] = {
    "memory": (_size, "a size such as 256MiB or 16GB"),
    "max_buffer": (_size, "a size such as 64MiB"),
    "devices": (lambda text: _within(int(text), MAX_CARDS), f"a number from 1 to {MAX_CARDS}"),
    "missing": (_operators, "operator names such as cumsum+topk"),
    "corrupt": (_corruptions, "OPERATOR[:scaled|nan|row|unwritten][:SIZE], such as mm:row:512+gelu"),
    "macos": (_version, "a version such as 14.5"),
    "rocm": (_version, "a version such as 7.1"),
    "chip": (
        lambda text: _match(r"(?:apple)?(m\d{1,2}(pro|max|ultra)?)", text)[1],
        "a chip such as M1 or M4 Max",
    ),
    "faults": (_faults, "all, known, or ids such as cpu-scalar-offset,causal-mask-leaks"),
    "shrink": (lambda text: int(_match(r"[1-9]\d{0,9}", text)[0]), "a whole number such as 65536"),
    "capability": (_version, "a version such as 3.0 or 5.0"),
    "arch": (lambda text: _match(r"gfx\d{1,2}[0-9a-f]{2}(:\S+)?", text)[0], "a target such as gfx1030"),
    **dict.fromkeys(
        (
            "amdsmi",
            "autoload",
            "distributed",
            "quirks",
            "fp64",
            "masked_nan",
            "causal_leak",
            "m1",
            "reverse_threads",
            "sanitize",
        ),
        (_switch, "0 or 1"),
    ),
}


def parse(text: str) -> Settings:
    """Letter case and spaces do not matter."""
    profile, *pairs = "".join(text.lower().split()).split(",")
    if profile not in _OPTIONS:
        raise SimulatorError(
            f"there is no simulator profile {profile!r}. Choose from: {', '.join(PROFILES)}."
        )
    values: dict[str, Any] = {}
    for pair in _with_lists_joined(filter(None, pairs)):
        key, _, value = pair.partition("=")
        if key not in _OPTIONS[profile]:
            raise SimulatorError(
                f"the {profile} profile has no option {key!r}. Choose from: {', '.join(_OPTIONS[profile])}."
            )
        if key in values:
            raise SimulatorError(f"the option {key!r} is given twice. Give it once.")
        read, expected = _READERS[key]
        try:
            values[key] = read(value)
        except ValueError:
            raise SimulatorError(f"cannot read {key}={value!r}. It takes {expected}.") from None
    if values.get("m1"):
        values.setdefault("chip", "m1")
    return Settings(profile, **{"memory": _DEFAULT_MEMORY[profile], **values})


def _with_lists_joined(pairs: Iterable[str]) -> list[str]:
    """Commas part the ids in `faults=one,two` as they part the options."""
    joined: list[str] = []
    for pair in pairs:
        if "=" not in pair and joined and joined[-1].startswith("faults="):
            joined[-1] += f"+{pair}"
        else:
            joined.append(pair)
    return joined
