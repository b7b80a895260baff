"""Results and differences on a terminal."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from . import totals
from .diff import Difference
from .results import FAILING, MODES, UNEXPECTED, Result, Status, Test, Verdict
from .totals import Standing

_MOST_ROWS_BY_TEST = 25
_MOST_LISTED = 20
_MOST_CAUSES = 5
_WIDTH = 80
_COLOURS = dict(zip(Standing, ("green", "cyan", "red", "dim", "yellow"), strict=True))


def new_console(stderr: bool = False) -> Console:
    """A console that prints text as it is, without reading markup in it."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def show_result(result: Result, console: Console) -> None:
    console.print(f"\n{_plain(result.device.label)}: {_plain(result.device.description)}", style="bold")
    is_short = len(result.tests) <= _MOST_ROWS_BY_TEST
    console.print(
        _by_test(result.tests) if is_short else _by_feature(result.tests), soft_wrap=False, width=_WIDTH
    )
    for note in result.notes:
        console.print(_plain(note), style="yellow")
    if unexpected := [test for test in result.tests if test.verdict in UNEXPECTED]:
        _list("Unexpected failures", unexpected, console, "red")
    if passes := [test for test in result.tests if test.verdict is Verdict.UNEXPECTED_PASS]:
        _list("Unexpected passes, to take off the list of known failures", passes, console, "yellow")
    _show_totals(result.tests, console)


def _show_totals(tests: Sequence[Test], console: Console) -> None:
    whole = totals.tally(tests)
    rows = {f"Tests that {group.value}": tally for group, tally in totals.by_group(tests).items()}
    console.print()
    console.print(_tallies(rows | {"All tests": whole}), soft_wrap=False, width=_WIDTH)
    for standing in (Standing.MENDED, Standing.FAILED):
        if causes := whole.reasons(standing):
            console.print(f"\nCauses of the {standing.value} tests: {len(causes):,}")
        for cause, count in causes[:_MOST_CAUSES]:
            line = f"{count:>6,} {_plain(cause)}"
            console.print(line, style="dim", soft_wrap=False, no_wrap=True, overflow="ellipsis", width=_WIDTH)
        if others := causes[_MOST_CAUSES:]:
            console.print(f"{sum(count for _, count in others):>6,} other causes", style="dim")


def show_difference(before: Result, after: Result, difference: Difference, console: Console) -> None:
    for side, result in (("Before", before), ("After", after)):
        packages = ", ".join(f"{name} {version}" for name, version in result.environment.packages.items())
        state = "" if result.finished else ", unfinished"
        console.print(_plain(f"{side}: {result.device.label}, {packages}{state}"))
    _list("New failures", difference.new_failures, console, "red")
    _list("New passes", difference.new_passes, console, "green")
    _list("Removed tests", difference.removed, console, "yellow")
    _list("No longer run", difference.no_longer_run, console, "yellow")
    _list("Added tests that do not fail", difference.added, console, "none")


def _by_test(tests: Sequence[Test]) -> Table:
    modes = [Column(title, no_wrap=True) for title in ("CPU", "Stock", "Patched")]
    table = Table(Column("Test", overflow="fold"), *modes, Column("", no_wrap=True), box=None, pad_edge=False)
    for test in tests:
        statuses = [getattr(test, mode).counted for mode in MODES]
        name = test.id.rpartition("::")[2].removeprefix("test_").replace("_", " ")
        cells = [Text(status.value, _colour(status)) for status in statuses]
        standing = totals.place_of(test).standing
        table.add_row(Text(_plain(name)), *cells, Text(standing.value, _COLOURS[standing]))
    return table


def _by_feature(tests: Sequence[Test]) -> Table:
    features = collections.defaultdict(list)
    for test in tests:
        features[f"{test.suite}: {test.feature}"].append(test)
    return _tallies({name: totals.tally(members) for name, members in features.items()})


def _tallies(rows: Mapping[str, totals.Tally]) -> Table:
    titles = ("tests", *(standing.value for standing in Standing))
    figures = [Column(title, justify="right", no_wrap=True) for title in titles]
    table = Table(Column("", overflow="fold"), *figures, box=None, pad_edge=False)
    for name, tally in rows.items():
        counts = [
            Text(f"{count:,}", _COLOURS[standing] if count else "dim")
            for standing, count in zip(Standing, tally.figures, strict=True)
        ]
        table.add_row(Text(_plain(name)), f"{tally.size:,}", *counts)
    return table


def _colour(status: Status) -> str:
    if status in FAILING:
        return "red"
    return "green" if status is Status.PASS else "dim"


def _list(title: str, tests: Sequence[Test], console: Console, colour: str) -> None:
    console.print(f"{title}: {len(tests)}", style=colour if tests else "dim")
    for test in tests[:_MOST_LISTED]:
        console.print(f"  {_plain(test.id)}")
        if test.judged.status in FAILING:
            first_line = test.judged.message.partition("\n")[0]
            console.print(f"    {test.judged.status}: {_plain(first_line[:200])}", style="dim")
        if test.doubt:
            console.print(f"    {_plain(test.doubt)}", style="dim")
    if len(tests) > _MOST_LISTED:
        console.print(f"  and {len(tests) - _MOST_LISTED} more")


def _plain(text: str) -> str:
    """A result may come from a stranger, so its control characters must not reach the terminal."""
    return "".join(character if character.isprintable() else "\ufffd" for character in text)
