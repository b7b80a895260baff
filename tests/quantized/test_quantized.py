"""Starts the tests of packed models in an interpreter that has a simulated device."""

from pathlib import Path

import pytest

from interpreters import run


@pytest.mark.parametrize(
    "profile", ["mps", *(pytest.param(p, marks=pytest.mark.slow) for p in ("rocm", "mlu"))]
)
def test_packed_models(profile):
    pytest.importorskip("transformers", minversion="5.27")
    run(
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "packed_on_device.py",
        simulate=profile,
        cwd=Path(__file__).parent,
    )
