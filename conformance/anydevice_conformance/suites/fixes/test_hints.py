"""What a script for CUDA is told when it is started with plain `python`."""

from __future__ import annotations

import sys
import traceback
from pathlib import Path

import pytest
import torch

from . import _tiny


def _needs_a_device_in_place_of_cuda(device: torch.device) -> None:
    if device.type == "cpu" or torch.cuda.is_available():
        pytest.skip("is about a device that does not answer to the name cuda")


@pytest.mark.fix("idle-device-hint", fails_with="AssertionError: 0 hints")
def test_a_script_that_falls_back_to_the_cpu_is_told_once(device: torch.device, tmp_path: Path) -> None:
    _needs_a_device_in_place_of_cuda(device)
    if device.type not in ("mps", "mlu"):
        pytest.skip("a plug-in's device may be the CPU itself")
    code = """
        import torch
        layer = torch.nn.Linear(512, 512).to("cuda" if torch.cuda.is_available() else "cpu")
        for _ in range(40):
            layer(torch.ones(256, 512))
    """
    finished = _tiny.run_script(tmp_path, code)
    assert finished.returncode == 0, finished.stderr[-600:]
    hints = finished.stderr.count("hf-anydevice run")
    assert hints == 1, f"{hints} hints"


@pytest.mark.fix("cuda-error-hint", fails_with="AssertionError: no way out")
def test_an_error_for_want_of_cuda_names_the_way_out(device: torch.device) -> None:
    _needs_a_device_in_place_of_cuda(device)
    if sys.version_info < (3, 11):
        pytest.skip("this Python shows no notes, so the way out is named only as the program ends")
    with pytest.raises((AssertionError, RuntimeError)) as raised:
        torch.ones(1).cuda()
    assert "anydevice" not in str(raised.value)
    assert "hf-anydevice run" in "".join(traceback.format_exception_only(raised.value)), "no way out"
