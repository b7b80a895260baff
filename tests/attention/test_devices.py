"""Starts the tests that need a device, each set in an interpreter that has a simulated one."""

import json
from pathlib import Path

import pytest

from interpreters import run, run_code

HERE = Path(__file__).parent


def run_tests(*arguments, simulate, **variables):
    run("-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments, simulate=simulate, cwd=HERE, **variables)


def run_model_tests(profile, folder):
    files = "on_device_packing.py", "on_device_models.py"
    run_tests(*files, simulate=profile, HF_HUB_OFFLINE="1", HF_MODULES_CACHE=str(folder))


def test_transformers_on_a_mac(tmp_path):
    run_model_tests("mps,masked_nan=1", tmp_path)


@pytest.mark.parametrize("profile", ["mps", "rocm", "mlu"])
def test_kernels(profile):
    chosen = "tiled-0] or native-0] or checkpointing or contract"
    run_tests("test_properties.py", "test_dropout.py", "test_contract.py", "-k", chosen, simulate=profile)


def test_the_package_can_be_the_first_import():
    code = """
        from hf_anydevice.attention import flash_attn_func
        import sys, hf_anydevice
        assert "transformers" not in sys.modules
        assert not [fix for fix in hf_anydevice.status() if fix.state == "failed"]
    """
    run_code(code, simulate="mps")


@pytest.mark.slow
@pytest.mark.parametrize("profile", ["rocm", "mlu"])
def test_transformers_on_other_devices(profile, tmp_path):
    run_model_tests(profile, tmp_path)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_no_language_model_leaks():
    *lines, counts = run(HERE / "sweep.py", simulate="mps", HF_HUB_OFFLINE="1").stdout.splitlines()
    print(counts)
    results = [json.loads(line) for line in lines if line.startswith("{")]
    built = [result for result in results if "skipped" not in result["verdicts"]]
    assert len(built) > 0.8 * len(results)
    faults = {
        (result["type"], implementation): verdict
        for result in built
        for implementation, verdict in result["verdicts"].items()
        if verdict not in ("right", "refused")
    }
    assert not faults
