"""The suites, and what each needs before pytest can run it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

from ..errors import ConformanceError

_OWN = Path(__file__).parents[1] / "suites"


def _no_variables(torch_type: str) -> dict[str, str]:
    return {}


@dataclasses.dataclass(frozen=True)
class Part:
    """What one pytest process collects."""

    suite: str
    root: Path
    # Relative to `root`, as they stand in the ids.
    files: tuple[str, ...]
    is_upstream: bool = False
    variables: Callable[[str], dict[str, str]] = _no_variables
    notes: tuple[str, ...] = ()
    keywords: str = ""
    only: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.suite} (upstream)" if self.is_upstream else self.suite

    def pytest_arguments(self) -> list[str]:
        # Upstream's conftest.py would put its own source in place of the installed library.
        scope = ["--noconftest"] if self.is_upstream else [f"--confcutdir={_OWN}"]
        files = [str(self.root / file) for file in self.files]
        return [f"--rootdir={self.root if self.is_upstream else _OWN}", *scope, "-k", self.keywords, *files]

    def selects(self, test_id: str) -> bool:
        return not self.only or any(is_under(test_id, start) for start in self.only)


def is_under(test_id: str, start: str) -> bool:
    return test_id == start or test_id.startswith((f"{start}/", f"{start}::", f"{start}["))


def _own(suite: str) -> Part:
    return Part(suite, _OWN / suite, tuple(sorted(path.name for path in (_OWN / suite).glob("test_*.py"))))


def _smoke(checkouts: Sequence[Path]) -> list[Part]:
    from ..suites.smoke import pretrained

    folder = pretrained.download()
    notes = (
        () if folder else (f"{pretrained.NAME} could not be downloaded, so smoke used a small random model.",)
    )
    variables = {pretrained.VARIABLE: str(folder or "")}
    return [dataclasses.replace(_own("smoke"), variables=lambda _: variables, notes=notes)]


_SUITES: dict[str, Callable[[Sequence[Path]], list[Part]]] = {
    "smoke": _smoke,
    "fixes": lambda _: [_own("fixes")],
}


def choose(suites: Sequence[str], tests: Sequence[str]) -> list[str]:
    """The suites named, or else those of the tests named, or else `smoke`."""
    names = " ".join(suites).lower().replace(",", " ").split() or [""] * bool(suites)
    names = names or [test.partition("/")[0] for test in tests] or ["smoke"]
    for name in names:
        if name not in (*_SUITES, "all"):
            raise ConformanceError(f"there is no suite {name!r}. Choose from: {', '.join(_SUITES)}, all.")
    return [suite for suite in _SUITES if suite in names or "all" in names]


def prepare(suite: str, checkouts: Sequence[Path], keywords: str, tests: Sequence[str]) -> list[Part]:
    """Downloads what the suite needs. Files that hold none of `tests` are left out."""
    parts = []
    for part in _SUITES[suite](checkouts):
        files = tuple(
            file
            for file in part.files
            if not tests or any(is_under(f"{suite}/{file}", test.partition("::")[0]) for test in tests)
        )
        both = " and ".join(f"({text})" for text in (part.keywords, keywords) if text.strip())
        if files:
            keywords_used = both if part.keywords else keywords
            parts.append(dataclasses.replace(part, files=files, keywords=keywords_used, only=tuple(tests)))
    return parts
