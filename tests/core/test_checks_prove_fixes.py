"""Every check passes with all fixes on. With any one fix off, a check fails as its mark says."""

import json
import os
import re
import tempfile
from pathlib import Path

import pytest

from hf_anydevice._catalogue import catalogue
from interpreters import run
from stored_passes import assert_still_pass

# For each machine: what is simulated, and which checks run on it, as for `pytest -k`.
# torchvulkan is not simulated: it runs on a software driver.
MACHINES = {
    "mps": ("mps,memory=4GiB,m1=1,causal_leak=1", ""),
    "rocm": ("rocm,devices=2", ""),
    "mlu": ("mlu,devices=2", ""),
    "ocl": ("ocl", ""),
    "rocm-gfx1030": (
        "rocm,memory=1GiB,arch=gfx1030,distributed=0",
        "not_sized or long_sdpa or without_distributed",
    ),
    "mlu-370": ("mlu,capability=3.0", "really_runs_or_is_refused or has_bf16"),
    "vulkan": (None, "is_promoted"),
}
FIXES = [fix.name for fix in catalogue()]
ENVIRONMENT = os.environ.get("TOX_ENV_NAME", "line-n")
# Whose marks count. `make test` is on line N, and the newest releases are held to the same marks.
JOB = "line-n" if ENVIRONMENT == "newest" else ENVIRONMENT
if ENVIRONMENT != "line-n":
    del MACHINES["vulkan"]  # the other jobs install no driver
ROOT = Path(__file__).parents[2]

# The check that has proven each fix so far. One machine is enough.
proofs = {}
reports = {}


def run_checks(machine, selection, **variables):
    simulated, _ = MACHINES[machine]
    if not simulated:
        variables["HF_ANYDEVICE_DEVICE"] = machine
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        run(
            *("-m", "pytest", "-p", "record_outcomes", "-p", "no:cacheprovider", "--tb=short"),
            *("-k", selection, "--pyargs", "anydevice_conformance.suites.fixes"),
            simulate=simulated,
            cwd=folder,
            ANYDEVICE_CONFORMANCE_DEVICE=(simulated or machine).partition(",")[0].replace("rocm", "cuda"),
            PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
            PYTHONPATH=str(Path(__file__).parent),
            REPORT=str(report),
            **variables,
        )
        return json.loads(report.read_text())


@pytest.fixture
def report_of(request):
    def report_if_usable(machine):
        if machine == "vulkan":
            request.getfixturevalue("vulkan")  # skips without a driver, and under CI fails
        return cached_report(machine)

    return report_if_usable


def cached_report(machine):
    if machine not in reports:
        reports[machine] = None  # so that a run that crashes is not tried again for every fix
        unproven = " ".join(fix for fix in FIXES if fix not in proofs)
        reports[machine] = run_checks(machine, MACHINES[machine][1], PROVE=unproven, PROVE_IN=JOB)
        proofs.update(reports[machine]["proofs"])
    assert reports[machine], f"The checks crashed on {machine}: see the first failure."
    return reports[machine]


def marks():
    return cached_report(next(iter(MACHINES)))["marks"]


def jobs_that_prove(fix):
    return {mark.get("tox", "line-n") for mark in marks() if mark["fix"] == fix and mark.get("fails_with")}


@pytest.mark.stores_passes
@pytest.mark.parametrize("machine", MACHINES)
def test_every_check_passes_patched(machine, report_of):
    report = report_of(machine)
    checks = report["checks"].items()
    failed = [f"{name}\n{check['traceback']}" for name, check in checks if check["outcome"] == "failed"]
    if failed:
        pytest.fail("\n\n".join(failed), pytrace=False)
    assert set(report["states"].values()) <= {"applied", "not needed"}
    assert_still_pass(f"fixes-{machine}", [name for name, check in checks if check["outcome"] == "passed"])


def test_every_mark_names_a_real_fix():
    assert {mark["fix"] for mark in marks()} <= set(FIXES)
    assert {key for mark in marks() for key in mark} <= {"check", "fix", "fails_with", "tox"}


@pytest.mark.parametrize("fix", FIXES)
def test_a_check_fails_without(fix, report_of):
    jobs = jobs_that_prove(fix)
    assert jobs, f"No check has the mark fix({fix!r}, fails_with=...)."
    assert jobs <= {"line-n", *pinned_tox_environments_in_ci()}
    if JOB not in jobs:
        pytest.skip(f"is proven in {', '.join(sorted(jobs))}")
    failures = {}
    for machine in MACHINES:
        attempts = report_of(machine)["attempts"].get(fix, {})
        if fix in proofs or fails_in_a_new_process(fix, machine, attempts):
            return
        failures |= {f"{check} on {machine}": ended["error"] or "passes" for check, ended in attempts.items()}
    if not failures and ENVIRONMENT == "newest":
        pytest.skip("is not applied on the newest releases")
    assert failures, (
        f"{fix} is applied on no machine where a check of it passes. "
        'If only older releases need it, name their environment in the mark, as in tox="line-m".'
    )
    pytest.fail(f"No check fails as its mark says:\n{json.dumps(failures, indent=1)}")


def fails_in_a_new_process(fix, machine, checks):
    """For a fix that cannot be taken back whole, such as one that acts while a library is imported."""
    if not checks:
        return False
    selection = " or ".join({re.search(r"::(\w+)", check)[1] for check in checks})
    ended = run_checks(machine, selection, HF_ANYDEVICE_SKIP=fix)["checks"]
    return any(fix in ended[check]["fails_as_without"] for check in checks)


def pinned_tox_environments_in_ci():
    listed = re.search(r"environment: \[(.*)\]", (ROOT / ".github/workflows/ci.yml").read_text())[1]
    return [name for name in listed.split(", ") if name.startswith("line-")]
