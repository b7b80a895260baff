"""A fix retires on evidence alone."""

import json
from pathlib import Path

import pytest

from interpreters import run, run_code


@pytest.mark.parametrize(
    "profile", ["mlu", *(pytest.param(name, marks=pytest.mark.slow) for name in ("mps", "rocm", "ocl"))]
)
def test_no_fix_retires_when_upstream_renames_or_moves_things(profile):
    outcomes = json.loads(run(Path(__file__).with_name("refactor_upstream.py"), simulate=profile).stdout)
    assert [(fix, what) for fix, what, state in outcomes if state == "not needed"] == []
    assert {state for *_, state in outcomes} == {"applied", "failed"}
    assert len(outcomes) > 40


@pytest.mark.slow
def test_a_module_that_is_only_not_imported_yet_is_not_taken_for_moved():
    code = """
        import hf_anydevice, transformers.processing_utils
        hf_anydevice.deactivate()
        hf_anydevice.activate()
        states = {status.name: status.state for status in hf_anydevice.status()}
        print(states["trainer-resume-rng"], "failed" in states.values())
    """
    assert run_code(code, simulate="mps").stdout == "waiting False\n"


@pytest.mark.parametrize("is_mended", [False, True])
def test_adaptive_pooling_retires_once_the_device_is_seen_to_pool_rightly(is_mended):
    code = f"""
        import torch, hf_anydevice
        if {is_mended}:
            kernels = torch.library.Library("aten", "IMPL")
            on_cpu = lambda images, size: torch._adaptive_avg_pool2d(images.cpu(), size).to(images.device)
            kernels.impl("_adaptive_avg_pool2d", on_cpu, "MPS")
        images = torch.randn(1, 2, 7, 5)
        from torch.utils._python_dispatch import BaseTorchDispatchMode
        with BaseTorchDispatchMode(), torch.inference_mode():  # the probe then runs below the mode
            pooled = torch.nn.functional.adaptive_avg_pool2d(images.to("mps"), 3)
        torch.testing.assert_close(pooled.cpu(), torch.nn.functional.adaptive_avg_pool2d(images, 3))
        print(*(status.state for status in hf_anydevice.status() if status.name == "adaptive-pooling"))
    """
    finished = run_code(code, simulate="mps")
    assert finished.stdout == ("not needed\n" if is_mended else "applied\n")
    assert ("runs on the CPU" in finished.stderr) != is_mended


@pytest.mark.parametrize("has_kernel", [False, True])
def test_experts_are_left_alone_on_a_device_with_a_grouped_kernel(has_kernel):
    pytest.importorskip("transformers", minversion="5.27")
    code = f"""
        import torch, hf_anydevice
        if {has_kernel}:
            kernels = torch.library.Library("aten", "IMPL")
            kernels.impl("_grouped_mm", print, "MPS")
        import transformers.integrations.moe
        states = {{status.name: status.state for status in hf_anydevice.status()}}
        print(states["experts-decoding"], states["experts-offsets"], sep=",")
    """
    expected = "not needed,not needed\n" if has_kernel else "applied,applied\n"
    assert run_code(code, simulate="mps").stdout == expected
