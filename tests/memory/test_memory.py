"""Starts the tests that need a device in an interpreter that has a simulated one."""

import json
from pathlib import Path

import pytest

from interpreters import run


@pytest.mark.parametrize(
    "profile", ["mps", *(pytest.param(p, marks=pytest.mark.slow) for p in ("rocm", "mlu"))]
)
def test_the_loss_the_scans_and_experts_in_4_bits(profile):
    run(
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "on_device_loss.py",
        "on_device_scans.py",
        "on_device_four_bits.py",
        simulate=profile,
        cwd=Path(__file__).parent,
    )


@pytest.mark.slow
def test_more_scans_and_experts():
    arguments = ("-q", "-p", "no:cacheprovider", "-m", "slow", "on_device_scans.py", "on_device_four_bits.py")
    run("-m", "pytest", *arguments, simulate="mps", cwd=Path(__file__).parent)


@pytest.mark.slow
def test_no_architecture_gets_another_loss():
    swept = run(Path(__file__).with_name("loss_sweep.py"), simulate="mps", HF_HUB_OFFLINE="1")
    verdicts = json.loads(swept.stdout.splitlines()[-1])
    assert not {"causal wrong", "masked wrong"} & verdicts.keys(), swept.stderr
    assert len(verdicts["causal chunked"]) > 150
