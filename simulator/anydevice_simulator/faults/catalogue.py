"""How a fault is declared, and which faults the option `faults` asks for."""

from __future__ import annotations

import dataclasses
import difflib
import fnmatch
import importlib
import pkgutil
from collections.abc import Callable

from packaging.specifiers import SpecifierSet

from .. import releases
from ..errors import SimulatorError
from ..settings import Settings
from .call import Act


@dataclasses.dataclass(frozen=True)
class Fault:
    id: str
    # Issues and pull requests: `owner/repo#1`, or a bare number for one in pytorch/pytorch.
    reports: tuple[str, ...]
    operators: tuple[str, ...]
    act: Act
    # Where real machines have it. `system` is the release of macOS or of ROCm, and `chips` are patterns.
    torch: str
    system: str
    chips: tuple[str, ...]
    # Whether one small call shows it every time, and the process lives on.
    probe: bool

    def is_known_on(self, settings: Settings) -> bool:
        is_mac = settings.profile == "mps"
        system = settings.macos if is_mac else settings.rocm
        chip = settings.chip if is_mac else settings.arch.partition(":")[0]
        return (
            releases.text(releases.installed()) in SpecifierSet(self.torch)
            and releases.text(system) in SpecifierSet(self.system)
            and any(fnmatch.fnmatch(chip, pattern) for pattern in self.chips)
        )

    def answers_to(self, name: str) -> bool:
        spellings = {text for report in self.reports for text in (report.lower(), report.rpartition("#")[2])}
        return name == self.id or name.removeprefix("pytorch/pytorch").removeprefix("#") in spellings


_declared: list[Fault] = []


def fault(
    reports: str, on: str, *, torch: str = "", system: str = "", chips: str = "*", probe: bool = True
) -> Callable[[Act], Act]:
    """Declare a fault, whose id is the function's name with hyphens.

    `on` names operators. Each name stands for the in-place and `out=` forms too. An empty `chips` means that
    no machine that the simulator can be has the fault.
    """

    def declare(act: Act) -> Act:
        lists = (tuple(text.split()) for text in (reports, on))
        name = act.__name__.replace("_", "-")
        _declared.append(
            Fault(name, next(lists), next(lists), act, torch, system, tuple(chips.split()), probe)
        )
        return act

    return declare


def of(profile: str) -> list[Fault]:
    """Every fault of this kind of device."""
    package = importlib.import_module(f"{__package__}.{profile}")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
    return [each for each in _declared if each.act.__module__.startswith(package.__name__)]


def choose(settings: Settings) -> list[Fault]:
    every = of(settings.profile)
    wanted = {each.id for name in _names(settings) for each in _named(name, every, settings)}
    return [each for each in every if each.id in wanted]


def _names(settings: Settings) -> list[str]:
    names = list(settings.faults)
    if settings.masked_nan:
        names += ["masked-row-gives-nan", "masked-row-gives-nan-in-training"]
    if settings.causal_leak:
        names += ["causal-mask-leaks"]
    if settings.m1:
        names += ["long-batched-product"]
        names += [] if releases.MPS_MENDS_FLAT_PRODUCTS() else ["long-product"]
    return names


def _named(name: str, every: list[Fault], settings: Settings) -> list[Fault]:
    if name in ("all", "known"):
        return [each for each in every if each.is_known_on(settings) or (name == "all" and each.probe)]
    if found := [each for each in every if each.answers_to(name)]:
        return found
    near = difflib.get_close_matches(name, [each.id for each in every], 1)
    raise SimulatorError(
        f"the {settings.profile} profile has no fault {name!r}. "
        + (f"Did you mean {near[0]}? " if near else "")
        + "Give all, known, an id from docs/simulator.md, or the number of a fault's report."
    )
