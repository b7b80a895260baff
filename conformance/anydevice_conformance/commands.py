"""What each `hf-anydevice conformance` command does. Each function returns the exit status."""

from __future__ import annotations

import argparse
import math
import os
import sys
import time
from collections.abc import Collection
from pathlib import Path

from . import collection, dashboard, junit, printing, results
from .diff import compare
from .errors import ConformanceError

_INTERRUPTED = 130


def run(options: argparse.Namespace) -> int:
    from . import runner  # it needs more packages than `report` and `diff` do

    wanted = runner.Options(
        out=options.out,
        suites=options.suite,
        profiles=options.simulate,
        keywords=options.keywords,
        tests=[test.strip() for test in options.test],
        checkouts=options.checkout,
        known_failures=options.known_failures,
        jobs=options.jobs,
        timeout=options.timeout,
        deadline=time.monotonic() + 60 * (options.minutes or math.inf),
    )
    written = runner.run(wanted, printing.new_console(stderr=True))
    console = printing.new_console()
    for result in written.values():
        printing.show_result(result, console)
    in_folder = []
    for path in sorted(options.out.glob("*.json")):
        try:
            in_folder.append(results.read(path))
        except ConformanceError as error:
            print(f"hf-anydevice: left out of the dashboard: {error}", file=sys.stderr)
    page = dashboard.write(in_folder, options.out, from_one_machine=True)
    console.print("", *(f"Result: {path}" for path in written), f"Dashboard: {page}", sep="\n")
    if options.junit:
        junit.write(written.values(), options.junit)
    return _exit_status(written.values(), wanted.deadline)


def share(options: argparse.Namespace) -> int:
    import platformdirs

    from . import runner

    if not (options.out.is_dir() and os.access(options.out, os.W_OK)):
        raise ConformanceError(f"cannot write into {options.out}. Name a folder of yours with --out.")
    wanted = runner.Options(
        out=platformdirs.user_cache_path("hf-anydevice") / "share",  # the journal is private
        suites=("runtime", "kernels", "harmless", "fixes"),
        jobs=3,  # only on a simulated device: a real one gets one process at a time
        timeout=120,
        deadline=time.monotonic() + 60 * options.minutes,
        asks_questions=True,
    )
    progress = printing.new_console(stderr=True)
    progress.print(
        f"This takes about {options.minutes} min, and sends nothing. "
        "Ctrl-C stops it, and the same command then goes on from there."
    )
    [(cached, result)] = runner.run(wanted, progress).items()
    path = options.out / f"hf-anydevice-{cached.name}"
    results.write(result, path)
    cached.unlink()
    console = printing.new_console()
    printing.show_result(result, console)
    console.print(f'\nPlease attach this file to a "Hardware result" issue, whatever it shows:\n  {path}')
    return _exit_status([result], wanted.deadline)


def _exit_status(written: Collection[results.Result], deadline: float) -> int:
    if not all(result.finished for result in written) and time.monotonic() < deadline:
        return _INTERRUPTED
    return int(any(results.UNEXPECTED.intersection(result.verdicts()) for result in written))


def add(options: argparse.Namespace) -> int:
    for path in collection.add(options.results, options.into):
        print(f"Added: {path}")
    return 0


def report(options: argparse.Namespace) -> int:
    paths: list[Path] = []
    for named in options.results:
        if not (found := collection.files_in(named) if named.is_dir() else [named]):
            raise ConformanceError(f"{named} holds no result. `hf-anydevice conformance run` writes those.")
        paths += found
    print(f"Dashboard: {dashboard.write([results.read(path) for path in paths], options.out)}")
    return 0


def diff(options: argparse.Namespace) -> int:
    before, after = results.read(options.before), results.read(options.after)
    difference = compare(before, after)
    printing.show_difference(before, after, difference, printing.new_console())
    return int(bool(difference.new_failures))
