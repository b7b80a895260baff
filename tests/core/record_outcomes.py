"""A pytest plug-in: writes each check's outcome, and then each fix's state, to the file $REPORT."""

import json
import os
from pathlib import Path

import pytest

checks = []


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.when == "call" or not report.passed:
        fixes = [name for mark in item.iter_markers("fix") for name in mark.args]
        message = report.longreprtext[-600:]
        checks.append({"name": item.name, "outcome": report.outcome, "fixes": fixes, "message": message})
    return report


def pytest_sessionfinish():
    import hf_anydevice
    from hf_anydevice.cli.fixes import _import_libraries

    _import_libraries()
    states = {status.name: status.state for status in hf_anydevice.status()}
    Path(os.environ["REPORT"]).write_text(json.dumps({"checks": checks, "states": states}))
