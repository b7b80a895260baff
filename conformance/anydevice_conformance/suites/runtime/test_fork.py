"""Which questions start the driver, and so leave a forked child without the device."""

from __future__ import annotations

import os
from collections.abc import Callable

import pytest
import torch

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system does not fork")
_ASK_THEN_FORK = """
    runtime = getattr(torch, DEVICE)
    assert (torch.backends.mps if DEVICE == "mps" else runtime).is_available()
    if (child := os.fork()) == 0:
        os._exit(int(runtime._is_in_bad_fork()))
    print("poisoned" if os.waitpid(child, 0)[1] else "clean")
"""
_SAFE_CHECK = {"cuda": "PYTORCH_NVML_BASED_CUDA_CHECK", "mlu": "PYTORCH_CNDEV_BASED_MLU_CHECK"}


@pytest.mark.of("mps", "rocm", "mlu", "vulkan")
def test_asking_whether_it_is_available_poisons_a_fork(in_new_process: Callable[..., str]) -> None:
    assert in_new_process(_ASK_THEN_FORK, **dict.fromkeys(_SAFE_CHECK.values(), "0")) == "poisoned"


@pytest.mark.of("rocm", "mlu")
def test_a_variable_makes_that_question_safe(
    device: torch.device, in_new_process: Callable[..., str]
) -> None:
    assert in_new_process(_ASK_THEN_FORK, **{_SAFE_CHECK[device.type]: "1"}) == "clean"
