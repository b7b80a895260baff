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


def new_console(stderr: bool = False) -> Console:
    """One that takes no text for markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def show_result(result: Result, console: Console) -> None:
    console.print(f"\n{_plain(result.device.label)}: {_plain(result.device.description)}", style="bold")
    is_short = len(result.tests) <= _MOST_ROWS_BY_TEST
    console.print(_by_test(result.tests) if is_short else _by_feature(result.tests), soft_wrap=False)
    for note in result.notes:
        console.print(_plain(note), style="yellow")
    if unexpected := [test for test in result.tests if test.verdict in UNEXPECTED]:
        _list("Unexpected failures", unexpected, console, "red")
    if passes := [test for test in result.tests if test.verdict is Verdict.UNEXPECTED_PASS]:
        _list("Unexpected passes, to take off the list of known failures", passes, console, "yellow")
    verdicts = result.verdicts()
    console.print(", ".join(f"{verdict}: {verdicts[verdict]}" for verdict in Verdict if verdicts[verdict]))
    if not is_short and (score := totals.score(result.tests)).applicable:
        console.print(str(score))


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
        statuses = [getattr(test, mode).status for mode in MODES]
        name = test.id.rpartition("::")[2].removeprefix("test_").replace("_", " ")
        cells = [Text(status.value, _colour([status])) for status in statuses]
        table.add_row(Text(_plain(name)), *cells, Text(_plain(_remark(test)), "dim"))
    return table


def _remark(test: Test) -> str:
    if test.verdict is Verdict.MENDED:
        why = test.stock.message.partition("\n")[0].removeprefix("AssertionError: ")
        return f"stock: {why if len(why) < 100 else why[:99] + '…'}"
    return "" if test.verdict in (Verdict.PASS, Verdict.SKIP, Verdict.NOT_RUN) else test.verdict.value


def _by_feature(tests: Sequence[Test]) -> Table:
    groups = collections.defaultdict(list)
    for test in tests:
        groups[f"{test.suite}: {test.feature}"].append(test)
    table = _table("Passed, of those that ran")
    for name, group in groups.items():
        table.add_row(
            Text(_plain(name)), *(_count([getattr(t, mode).status for t in group]) for mode in MODES)
        )
    return table


def _table(first: str, *more: Column) -> Table:
    modes = [Column(title, no_wrap=True) for title in ("CPU", "Stock", "Patched")]
    return Table(Column(first, overflow="fold"), *modes, *more, box=None, pad_edge=False)


def _count(statuses: Sequence[Status]) -> Text:
    ran = [status for status in statuses if status is Status.PASS or status in FAILING]
    return Text(f"{ran.count(Status.PASS)}/{len(ran)}" if ran else "-", _colour(ran))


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
    if len(tests) > _MOST_LISTED:
        console.print(f"  and {len(tests) - _MOST_LISTED} more")


def _plain(text: str) -> str:
    """A result may be a stranger's, and must not drive the terminal."""
    return "".join(character if character.isprintable() else "\ufffd" for character in text)
