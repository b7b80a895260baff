"""`hf-anydevice conformance`: what works on this device, stock and patched."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import math
import os
import sys
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from .._messages import UsageError

_FOR_RESULTS = ("jinja2", "msgspec")
_FOR_RUNS = (*_FOR_RESULTS, "accelerate", "platformdirs", "pytest", "transformers")


def add_to(commands: Any) -> None:
    parser = commands.add_parser("conformance", help="test a device with the fixes off and on")
    actions = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    run = actions.add_parser("run", help="run suites on the CPU, stock and patched")
    run.set_defaults(handler=functools.partial(_handle, _run, _FOR_RUNS))
    add_many = functools.partial(run.add_argument, action="append", default=[])
    add_many(
        "--suite",
        help="smoke (the default), fixes, runtime, kernels, harmless, architectures, a library, or all",
    )
    add_many("--simulate", metavar="PROFILE", help="a simulated device, in place of this machine's")
    add_many("--test", metavar="ID", help="only this test, class or file, named as in a result")
    run.add_argument("-k", dest="keywords", default="", help="only tests that match, as in pytest")
    run.add_argument(
        "--out", type=_path, default="conformance-results", metavar="DIR", help="default: %(default)s"
    )
    run.add_argument("--junit", type=_path, metavar="FILE", help="also write JUnit XML")
    run.add_argument(
        "--known-failures", type=_path, metavar="FILE", help="your own list, beside the shipped one"
    )
    add_many("--checkout", type=_path, metavar="DIR", help="read upstream's tests from this source tree")
    jobs = min(3, os.cpu_count() or 1)
    run.add_argument("-j", "--jobs", type=_positive, default=jobs, metavar="N", help="default: %(default)s")
    run.add_argument(
        "--timeout", type=_positive, default=300, metavar="SECONDS", help="for a test; default: 300"
    )
    run.add_argument("--minutes", type=_positive, metavar="N", help="stop then, after a turn for each suite")

    share = actions.add_parser("share", help="test this machine's device, and write one file to send us")
    share.set_defaults(handler=functools.partial(_handle, _share, _FOR_RUNS))
    share.add_argument("--minutes", type=_positive, default=9, metavar="N", help="at most; default: 9")
    share.add_argument("--out", type=_path, default=".", metavar="DIR", help="default: this folder")

    report = actions.add_parser("report", help="make one dashboard from many results")
    report.set_defaults(handler=functools.partial(_handle, _report, _FOR_RESULTS))
    report.add_argument(
        "results", nargs="+", type=_path, metavar="RESULT", help="a result, or a folder of them"
    )
    report.add_argument("--out", type=_path, required=True, metavar="DIR")

    diff = actions.add_parser("diff", help="new failures, new passes and removed tests, from A to B")
    diff.set_defaults(handler=functools.partial(_handle, _diff, _FOR_RESULTS))
    diff.add_argument("before", type=_path, metavar="A")
    diff.add_argument("after", type=_path, metavar="B")


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib raises for an unknown user)


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"takes a whole number from 1, not {text!r}")
    return int(text)


def _handle(
    action: Callable[[argparse.Namespace], int], needs: tuple[str, ...], options: argparse.Namespace
) -> int:
    from anydevice_conformance.errors import ConformanceError

    if missing := [name for name in needs if importlib.util.find_spec(name) is None]:
        raise UsageError(
            f"this needs the extra `conformance` (missing: {', '.join(missing)}). "
            'Type: pip install "hf-anydevice[conformance]"'
        )
    if needs is _FOR_RUNS and importlib.util.find_spec("torch") is None:
        raise UsageError("torch is not installed. `hf-anydevice doctor` says which build suits this machine.")
    try:
        return action(options)
    except ConformanceError as error:
        raise UsageError(str(error)) from None


def _run(options: argparse.Namespace) -> int:
    from anydevice_conformance import dashboard, junit, printing, results, runner
    from anydevice_conformance.errors import ConformanceError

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
    page = dashboard.write(in_folder, options.out)
    console.print("", *(f"Result: {path}" for path in written), f"Dashboard: {page}", sep="\n")
    if options.junit:
        junit.write(written.values(), options.junit)
    return _exit_status(written.values(), wanted.deadline)


def _share(options: argparse.Namespace) -> int:
    import platformdirs

    from anydevice_conformance import printing, results, runner

    if not (options.out.is_dir() and os.access(options.out, os.W_OK)):
        raise UsageError(f"cannot write into {options.out}. Name a folder of yours with --out.")
    wanted = runner.Options(
        out=platformdirs.user_cache_path("hf-anydevice") / "share",  # the journal is not for sending
        suites=("runtime", "kernels", "harmless", "fixes"),
        jobs=3,  # the CPU, stock and patched side by side, so that all get equally far
        timeout=120,
        deadline=time.monotonic() + 60 * options.minutes,
    )
    [(cached, result)] = runner.run(wanted, printing.new_console(stderr=True)).items()
    path = options.out / f"hf-anydevice-{cached.name}"
    results.write(result, path)
    cached.unlink()
    console = printing.new_console()
    printing.show_result(result, console)
    console.print(f'\nPlease attach this file to a "Hardware result" issue, whatever it shows:\n  {path}')
    return _exit_status([result], wanted.deadline)


def _exit_status(written: Collection[Any], deadline: float) -> int:
    from anydevice_conformance.results import UNEXPECTED

    if not all(result.finished for result in written) and time.monotonic() < deadline:
        return 130
    return int(any(UNEXPECTED.intersection(result.verdicts()) for result in written))


def _report(options: argparse.Namespace) -> int:
    from anydevice_conformance import dashboard, results

    paths = []
    for named in options.results:
        if not (found := sorted(named.glob("*.json")) if named.is_dir() else [named]):
            raise UsageError(f"{named} holds no result. `hf-anydevice conformance run` writes those.")
        paths += found
    print(f"Dashboard: {dashboard.write([results.read(path) for path in paths], options.out)}")
    return 0


def _diff(options: argparse.Namespace) -> int:
    from anydevice_conformance import diff, printing, results

    before, after = results.read(options.before), results.read(options.after)
    difference = diff.compare(before, after)
    printing.show_difference(before, after, difference, printing.new_console())
    return int(bool(difference.new_failures))
