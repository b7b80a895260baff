"""Each fix that says "applied" has a check that fails without it, and every check passes with the fixes."""

import functools
import json
import tempfile
from pathlib import Path

import pytest

from hf_anydevice._catalogue import catalogue
from interpreters import run

SUITE = "anydevice_conformance.suites.fixes"
MACHINES = {
    "mps": "mps,memory=4GiB,m1=1,causal_leak=1",
    "rocm": "rocm,devices=2",
    "mlu": "mlu,devices=2",
    "ocl": "ocl",
}
# Gaps that only some cards show: (machine, the checks to run on it).
RARER_CARDS = {
    "rocm": [("rocm,memory=1GiB,arch=gfx1030", "not_sized or long_sdpa")],
    "mlu": [("mlu,capability=3.0", "really_runs_or_is_refused or has_bf16")],
}


def outcomes(machine, fixes_on, selection=""):
    device = machine.partition(",")[0].replace("rocm", "cuda")
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        run(
            *("-m", "pytest", "-p", "record_outcomes", "-p", "no:cacheprovider", "-k", selection),
            *("--pyargs", SUITE),
            simulate=machine,
            status=None,
            cwd=folder,
            HF_ANYDEVICE=str(int(fixes_on)),
            ANYDEVICE_CONFORMANCE_DEVICE=device,
            PYTHONPATH=str(Path(__file__).parent),
            REPORT=str(report),
        )
        return json.loads(report.read_text())


@functools.cache
def runs(profile, fixes_on):
    machines = [(MACHINES[profile], ""), *RARER_CARDS.get(profile, [])]
    return [outcomes(machine, fixes_on, selection) for machine, selection in machines]


@pytest.mark.parametrize("profile", MACHINES)
def test_every_check_passes_patched(profile):
    checks = [check for report in runs(profile, True) for check in report["checks"]]
    assert {check["name"]: check["message"] for check in checks if check["outcome"] == "failed"} == {}
    assert sum(check["outcome"] == "passed" for check in checks) > 30


@pytest.mark.parametrize("profile", MACHINES)
def test_every_applied_fix_has_a_check_that_fails_stock(profile):
    states = runs(profile, True)[0]["states"]
    stock = [check for report in runs(profile, False) for check in report["checks"]]
    proven = {name for check in stock if check["outcome"] == "failed" for name in check["fixes"]}
    assert {name for name, state in states.items() if state == "applied"} - proven == set()
    assert set(states.values()) <= {"applied", "not needed"}


def test_every_fix_has_a_check_and_every_check_a_real_fix():
    named = {name for check in runs("mps", True)[0]["checks"] for name in check["fixes"]}
    assert named == {fix.name for fix in catalogue()}
