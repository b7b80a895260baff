"""A pytest plug-in: runs the checks, tries to prove the fixes that $PROVE lists, and writes the file $REPORT.

A fix is proven by a check that passes, fails as its mark says once that fix alone is off, and passes again
once the fix is back. The last run shows that the failure did not come from what another check left behind.
Only the marks for the tox environment $PROVE_IN count.
"""

import gc
import json
import os
import re
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol

import hf_anydevice

marks = []
checks = {}
states = {}
proofs = {}
# For each fix, how the checks ended that ran without it.
attempts = defaultdict(dict)
frozen_modules = 0


def name_of(item):
    return f"{item.path.name}::{item.name}"


def marks_of(item):
    return [
        {"check": name_of(item), "fix": fix, **mark.kwargs}
        for mark in item.iter_markers("fix")
        for fix in mark.args
    ]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    marks.extend(mark for item in items for mark in marks_of(item))


def pytest_collectreport(report):
    if report.failed:
        checks[report.nodeid] = {"outcome": "failed", "traceback": report.longreprtext[-600:]}


def pytest_runtest_setup():
    """The libraries collect garbage at every turn, and each time would walk all that they imported."""
    global frozen_modules
    if len(sys.modules) > frozen_modules + 200:
        gc.collect()
        gc.freeze()
        frozen_modules = len(sys.modules)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    report = yield
    report.error = f"{call.excinfo.typename}: {call.excinfo.value}" if call.excinfo else ""
    return report


def run(item, next_item=None):
    reports = runtestprotocol(item, log=False, nextitem=next_item)
    last = next((report for report in reports if not report.passed), reports[-1])
    expected = [mark for mark in marks_of(item) if last.failed and mark.get("fails_with")]
    return {
        "outcome": last.outcome,
        "error": last.error[:600],
        "traceback": last.longreprtext[-600:],
        "fails_as_without": [
            mark["fix"] for mark in expected if re.search(mark["fails_with"], last.error, re.DOTALL)
        ],
        "seconds": sum(report.duration for report in reports),
    }


def switch_off(fix):
    """In this process, since a new one would spend many seconds on imports."""
    hf_anydevice.deactivate()
    os.environ["HF_ANYDEVICE_SKIP"] = fix
    hf_anydevice.activate()


def first_that_fails_without(fix, items):
    switch_off(fix)
    for item in items:
        attempts[fix][name_of(item)] = ended = run(item)
        if fix in ended["fails_as_without"]:
            return item
    return None


def prove(fixes, items):
    passed = [item for item in items if checks[name_of(item)]["outcome"] == "passed"]
    candidates = defaultdict(list)
    for item in sorted(passed, key=lambda item: checks[name_of(item)]["seconds"]):
        for mark in marks_of(item):
            is_due = mark.get("fails_with") and mark.get("tox", "line-n") == os.environ["PROVE_IN"]
            if is_due and mark["fix"] in fixes and states.get(mark["fix"]) == "applied":
                candidates[mark["fix"]].append(item)
    failed = {fix: first_that_fails_without(fix, items) for fix, items in candidates.items()}
    switch_off("")
    for fix, item in failed.items():
        if item and run(item)["outcome"] == "passed":
            proofs[fix] = name_of(item)


def pytest_runtestloop(session):
    from hf_anydevice.cli.fixes import _import_libraries

    for item, next_item in zip(session.items, [*session.items[1:], None], strict=False):
        checks[name_of(item)] = run(item, next_item)
    _import_libraries()
    states.update({status.name: status.state for status in hf_anydevice.status()})
    if fixes := os.environ.get("PROVE", "").split():
        prove(fixes, session.items)
    report = {"marks": marks, "checks": checks, "states": states, "proofs": proofs, "attempts": attempts}
    Path(os.environ["REPORT"]).write_text(json.dumps(report))
    return True
