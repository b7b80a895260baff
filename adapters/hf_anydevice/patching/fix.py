"""One named repair of one gap, and the devices and releases that have the gap."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

from .evidence import NotNeeded, absent_before, mended_in
from .patcher import Patcher

if TYPE_CHECKING:
    from ..backends import Backend

# The module is `Any` because its names differ from one release of a library to the next.
Repair = Callable[[Any, "Backend", Patcher], None]
# What the user would notice without a fix, the worst first.
Trouble = Literal["wrong results", "errors", "out of memory", "slowness", "confusion"]

_RANGE = re.compile(r"(?:>=(?P<first>[\d.]+))?,?(?:<(?P<mended>[\d.]+))?")


class Condition(NamedTuple):
    """Something that must be true of the device. It is asked during imports, so it starts no driver."""

    holds: Callable[[Backend], bool]
    # The reason that `status()` gives where it does not hold.
    otherwise: str
    # The manual asks each built-in backend whether a condition holds. If that depends on the machine, and
    # not only on the kind of device, the manual prints these words instead.
    where: str = ""


class Range(NamedTuple):
    """The releases of one library that have a gap. Either end may be open."""

    package: str
    first: str | None
    mended: str | None


@dataclass(frozen=True)
class Fix:
    name: str
    # `repair` is called once with each of these modules, when it has been imported.
    # `transformers.models.*` stands for each module below that package; only this depth is understood.
    waits_for: tuple[str, ...]
    repair: Repair
    symptom: str = ""
    upstream: str = ""
    when: Sequence[Condition] = ()
    releases: Sequence[Range] = ()
    releases_on: Mapping[str, Sequence[Range]] = field(default_factory=dict)
    after: Sequence[str] = ()
    prevents: Trouble | None = None

    def require_gap(self, backend: Backend) -> None:
        """Raises NotNeeded unless this device and the installed releases have the gap."""
        for condition in self.when:
            if not condition.holds(backend):
                raise NotNeeded(condition.otherwise)
        for package, first, mended in (*self.releases, *self.releases_on.get(backend.name, ())):
            try:
                if first:
                    absent_before(package, first)
                if mended:
                    mended_in(package, mended)
            except PackageNotFoundError:
                raise NotNeeded(f"{package} is not installed") from None


def fix(
    name: str,
    *waits_for: str,
    symptom: str,
    upstream: str,
    prevents: Trouble | None = None,
    when: Sequence[Condition] = (),
    releases: Mapping[str, str] | None = None,
    releases_on: Mapping[str, Mapping[str, str]] | None = None,
    after: Sequence[str] = (),
    devices: str = "",
    versions: str = "",
) -> Callable[[Repair], Fix]:
    """Decorator that makes a fix of a repair. The repair is called only where the gap exists.

    `prevents` is the heading under which `hf-anydevice fixes` lists it.
    `when` lists the conditions on the device. `releases` says which releases have the gap, such as
    `{"accelerate": ">=1.6,<1.11"}`, and `releases_on` narrows that for single backends, by their names.
    `after` names the fixes whose wrappers this one's must enclose, where they wrap the same function.
    `devices` and `versions` are remarks for whoever reads the source, and decide nothing.
    """
    if prevents not in (None, *get_args(Trouble)):
        raise ValueError(f"`prevents` of the fix {name} is {prevents!r}, not one of {get_args(Trouble)}.")
    ranges = _ranges(releases or {})
    by_backend = {backend: _ranges(listed) for backend, listed in (releases_on or {}).items()}
    return lambda repair: Fix(
        name, waits_for, repair, symptom, upstream, when, ranges, by_backend, after, prevents
    )


def _ranges(releases: Mapping[str, str]) -> list[Range]:
    ranges = []
    for package, text in releases.items():
        if not (bounds := _RANGE.fullmatch(text.replace(" ", ""))):
            raise ValueError(f'Write the releases of {package} as ">=A", "<B" or ">=A,<B", not {text!r}.')
        ranges.append(Range(package, bounds["first"], bounds["mended"]))
    return ranges
