"""Runs in a fresh interpreter with the fixes off: `prover.py REQUEST ANSWER`, both JSON files.

It runs some fixes' conformance checks and some of upstream's tests, then turns the fixes on, asks what they
make of the libraries, and runs the checks again.
"""

import contextlib
import importlib
import json
import os
import sys
from pathlib import Path

import pytest
from _pytest.mark import KeywordMatcher
from _pytest.mark.expression import Expression

import hf_anydevice
from hf_anydevice._catalogue import catalogue


class Recorder:
    """Keeps the tests for which `group_of` has a name, and their outcomes by that name."""

    def __init__(self, group_of):
        self.group_of = group_of
        self.groups = {}
        self.outcomes = {}

    def pytest_collection_modifyitems(self, items):
        self.groups = {item.nodeid: self.group_of(item) for item in items}
        items[:] = [item for item in items if self.groups[item.nodeid]]

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            outcome = "error" if report.failed and report.when != "call" else report.outcome
            self.outcomes.setdefault(self.groups[report.nodeid], []).append(outcome)


def run_pytest(group_of, *arguments):
    recorder = Recorder(group_of)
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-c", os.devnull, "--import-mode=importlib"]
    pytest.main([*options, *arguments], plugins=[recorder])
    return recorder.outcomes


def main(request):
    def fix_of(item):
        for mark in item.iter_markers("fix"):
            if mark.args[0] in request["checks"]:
                wanted = request["checks"][mark.args[0]]
                if not wanted or Expression.compile(wanted).evaluate(KeywordMatcher.from_item(item)):
                    return mark.args[0]

    suites = Path(importlib.util.find_spec("anydevice_conformance").origin).with_name("suites")
    ours = f"--rootdir={suites.parents[1]}", str(suites / "fixes")
    checks = run_pytest(fix_of, *ours)
    tests = run_pytest(
        lambda item: request["tests"].get(item.name), "--noconftest", "--rootdir=.", *request["test_files"]
    )

    del os.environ["HF_ANYDEVICE"]
    hf_anydevice.activate()
    for fix in catalogue():
        for module in fix.waits_for if fix.name in request["checks"] else ():
            with contextlib.suppress(ImportError):
                importlib.import_module(module)
    return {
        "checks": checks,
        "tests": tests,
        "checks_with_fixes": run_pytest(fix_of, *ours),
        "states": {status.name: status.state for status in hf_anydevice.status()},
        "files": {
            name: importlib.import_module(name.replace("-", "_")).__file__ for name in request["libraries"]
        },
    }


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(main(json.loads(Path(sys.argv[1]).read_text()))))
