"""A pretrained model, tuned on the simulated Mac and by the stock libraries on the CPU."""

import json
from pathlib import Path

import pytest

from interpreters import run

pytestmark = pytest.mark.slow


def tuned(place, **options):
    return json.loads(
        run(Path(__file__).with_name("qlora_script.py"), place, **options).stdout.splitlines()[-1]
    )


def test_the_loss_follows_the_cpus():
    got, expected = tuned("device", simulate="mps"), tuned("cpu", HF_ANYDEVICE="0")
    print(got, expected)
    assert got["places"] == ["mps"]
    assert got["losses"] == pytest.approx(expected["losses"], abs=0.03)
    assert got["losses"][-1] < got["losses"][0] / 2
