"""`hf-anydevice conformance`: tests what works on this device, with the fixes off and on."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import os
from pathlib import Path
from typing import Any

from .._installer import install_line
from .._messages import UsageError
from ._arguments import require, whole_number

_FOR_RESULTS = ("jinja2", "msgspec", "snowballstemmer")
_FOR_RUNS = (*_FOR_RESULTS, "accelerate", "pytest", "transformers")
_FOR_SOME_SUITES = ("cloudpickle", "dill", "expecttest", "parameterized")
_positive = whole_number(1, 1_000_000)


def add_to(commands: Any) -> None:
    parser = commands.add_parser("conformance", help="test a device with the fixes off and on")
    parser.set_defaults(handler=_run)
    actions = parser.add_subparsers(dest="action", title="commands", metavar="COMMAND", required=True)

    run = actions.add_parser("run", help="run tests on the CPU, and on the device with the fixes off and on")
    add_many = functools.partial(run.add_argument, action="append", default=[])
    add_many(
        "--suite",
        help="smoke (the default), fixes, runtime, kernels, harmless, architectures, a library, or all",
    )
    add_many("--simulate", metavar="PROFILE", help="test a simulated device in place of this machine's")
    add_many("--test", metavar="ID", help="run only this test, class or file, named as in a result")
    run.add_argument("-k", dest="keywords", default="", help="run only the tests that match, as in pytest")
    run.add_argument(
        "--out", type=_path, default="conformance-results", metavar="DIR", help="default: %(default)s"
    )
    run.add_argument("--junit", type=_path, metavar="FILE", help="also write JUnit XML")
    run.add_argument(
        "--known-failures", type=_path, metavar="FILE", help="a list of your own of expected failures"
    )
    add_many("--checkout", type=_path, metavar="DIR", help="read upstream's tests from this source tree")
    jobs = min(3, os.cpu_count() or 1)
    run.add_argument(
        "-j",
        "--jobs",
        type=_positive,
        default=jobs,
        metavar="N",
        help="how many processes run at once (default: %(default)s). A real device always gets one",
    )
    run.add_argument(
        "--timeout",
        type=_positive,
        default=300,
        metavar="SECONDS",
        help="the limit for one test (default: 300)",
    )
    run.add_argument(
        "--minutes", type=_positive, metavar="N", help="stop after this time, shared by the suites"
    )

    share = actions.add_parser("share", help="test this machine's device, and write one file to send us")
    share.add_argument("--minutes", type=_positive, default=9, metavar="N", help="time limit (default: 9)")
    share.add_argument("--out", type=_path, default=".", metavar="DIR", help="default: this folder")

    add = actions.add_parser("add", help="take results that you received into the repository")
    add.add_argument("results", nargs="+", type=_path, metavar="RESULT")
    add.add_argument("--into", type=_path, default="results", metavar="DIR", help="default: %(default)s")

    report = actions.add_parser("report", help="make one dashboard from many results")
    report.add_argument(
        "results", nargs="+", type=_path, metavar="RESULT", help="a result, or a folder of them"
    )
    report.add_argument("--out", type=_path, required=True, metavar="DIR")

    diff = actions.add_parser("diff", help="list the tests that changed from result A to result B")
    diff.add_argument("before", type=_path, metavar="A")
    diff.add_argument("after", type=_path, metavar="B")


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib raises for an unknown user)


def _missing(packages: tuple[str, ...]) -> list[str]:
    return [name for name in packages if importlib.util.find_spec(name) is None]


def _run(options: argparse.Namespace) -> int:
    runs_tests = options.action in ("run", "share")
    if runs_tests:
        require("torch")  # first, or accelerate would bring PyPI's torch whatever the device
    if missing := _missing(_FOR_RUNS if runs_tests else _FOR_RESULTS):
        missing += _missing(_FOR_SOME_SUITES if runs_tests else ())
        raise UsageError(
            f"this command needs the extra hf-anydevice[conformance]. Type: {install_line(*missing)}"
        )
    from anydevice_conformance import commands, errors

    try:
        return getattr(commands, options.action)(options)
    except errors.ConformanceError as error:
        raise UsageError(str(error)) from None
