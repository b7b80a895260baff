"""Results and differences on a terminal."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from . import totals
from .diff import Difference
from .results import FAILING, MODES, UNEXPECTED, Result, Status, Test, Verdict

_MOST_ROWS_BY_TEST = 25
_MOST_LISTED = 20
_MOST_CAUSES = 5
_WIDTH = 80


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
    for total in totals.totals(result.tests):
        _show_total(total, console)


def _show_total(total: totals.Total, console: Console) -> None:
    console.print(f"\n{total.title}", style="bold")
    if not total.tallies:
        return
    table = Table(
        "", *(Column(title, justify="right") for title in totals.HEADINGS), box=None, pad_edge=False
    )
    for mode, tally in total.tallies.items():
        table.add_row(mode, *(f"{figure:,}" for figure in tally.figures))
    console.print(table, soft_wrap=False)
    for mode, tally in total.tallies.items():
        causes = tally.reasons(totals.Standing.FAILED)
        for cause, count in causes[:_MOST_CAUSES]:
            line = f"{count:>6,} {mode}: {_plain(cause)}"
            console.print(line, style="dim", soft_wrap=False, no_wrap=True, overflow="ellipsis", width=_WIDTH)
        if others := causes[_MOST_CAUSES:]:
            console.print(f"{sum(count for _, count in others):>6,} {mode}: other causes", style="dim")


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
    table = _table("Test", Column("", overflow="fold"))
    for test in tests:
        statuses = [getattr(test, mode).counted for mode in MODES]
        name = test.id.rpartition("::")[2].removeprefix("test_").replace("_", " ")
        cells = [Text(status.value, _colour([status])) for status in statuses]
        table.add_row(Text(_plain(name)), *cells, Text(_plain(_remark(test)), "dim"))
    return table


def _remark(test: Test) -> str:
    return "" if test.verdict in (Verdict.PASS, Verdict.SKIP, Verdict.NOT_RUN) else test.verdict.value


def _by_feature(tests: Sequence[Test]) -> Table:
    groups = collections.defaultdict(list)
    for test in tests:
        groups[f"{test.suite}: {test.feature}"].append(test)
    table = _table("Passed", Column("Of all", no_wrap=True))
    for name, group in groups.items():
        counts = (_count([getattr(test, mode).counted for test in group]) for mode in MODES)
        table.add_row(Text(_plain(name)), *counts, str(len(group)))
    return table


def _table(first: str, *more: Column) -> Table:
    modes = [Column(title, no_wrap=True) for title in ("CPU", "Stock", "Patched")]
    return Table(Column(first, overflow="fold"), *modes, *more, box=None, pad_edge=False)


def _count(statuses: Sequence[Status]) -> Text:
    return Text(str(statuses.count(Status.PASS)), _colour(statuses))


def _colour(statuses: Sequence[Status]) -> str:
    if FAILING.intersection(statuses):
        return "red"
    return "green" if Status.PASS in statuses else "dim"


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
