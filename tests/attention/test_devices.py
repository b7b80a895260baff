"""Starts the tests that need a device, each set in an interpreter that has a simulated one."""

import importlib.metadata
import json
import textwrap
from pathlib import Path

import pytest
import torch

from interpreters import run, run_code

HERE = Path(__file__).parent


def run_tests(*arguments, simulate, **variables):
    run("-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments, simulate=simulate, cwd=HERE, **variables)


def run_model_tests(profile, folder):
    files = "on_device_packing.py", "on_device_models.py"
    run_tests(*files, simulate=profile, HF_HUB_OFFLINE="1", HF_MODULES_CACHE=str(folder))


def test_transformers_on_a_mac(tmp_path):
    # The kernel that gave those NaN went with torch 2.16.
    run_model_tests(f"mps,masked_nan={torch.__version__ < '2.16':d}", tmp_path)


@pytest.mark.parametrize(
    ("profile", "chosen"),
    [
        ("mps", "described_mask or thread or weights_count"),
        *(pytest.param(p, "", marks=pytest.mark.slow) for p in ("mps", "rocm,arch=gfx1030", "rocm", "mlu")),
    ],
)
def test_attention_that_does_not_fit(profile, chosen):
    variables = {f"PYTORCH_MPS_{mark}_WATERMARK_RATIO": "1" for mark in ("HIGH", "LOW")}  # no swapping
    variables["HF_HUB_OFFLINE"] = "1"
    run_tests("on_small_device.py", "-k", chosen, simulate=f"{profile},memory=32MiB", **variables)


@pytest.mark.parametrize("profile", ["mps", "rocm", "mlu"])
def test_kernels(profile):
    chosen = "tiled-0] or native-0] or checkpointing or contract"
    run_tests("test_properties.py", "test_dropout.py", "test_contract.py", "-k", chosen, simulate=profile)


@pytest.mark.parametrize(
    ("profile", "chosen"),
    [
        ("mps", "window or closure or blocks or nan or in_pieces"),
        *(pytest.param(profile, "", marks=pytest.mark.slow) for profile in ("mps", "rocm", "mlu")),
    ],
)
def test_flex_attention(profile, chosen):
    run_tests("on_device_flex.py", "-k", chosen, simulate=profile, HF_HUB_OFFLINE="1")


@pytest.mark.slow
def test_flex_attention_compiles_under_the_redirect():
    run_tests(
        "on_device_flex.py",
        "-k",
        "compiled or autocast or left_to",
        simulate="mps",
        HF_ANYDEVICE_REDIRECT="1",
    )


@pytest.mark.parametrize(
    "profile",
    [
        "mps,memory=64MiB,max_buffer=4MiB",
        *(
            pytest.param(f"{p},memory=12MiB", marks=pytest.mark.slow)
            for p in ("rocm,arch=gfx1030", "rocm", "mlu")
        ),
    ],
)
def test_unusual_calls_of_sdpa(profile):
    run_tests("on_device_sdpa.py", simulate=profile)


@pytest.mark.slow
@pytest.mark.parametrize("profile", ["mps", "rocm,arch=gfx1030", "mlu"])
def test_the_backends_of_diffusers(profile):
    run_tests("on_device_diffusers.py", simulate=profile, HF_HUB_OFFLINE="1")


def test_fixed_tiles_on_a_mac():
    run_tests("on_device_squares.py", simulate="mps")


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
@pytest.mark.parametrize("imports", [True, False], ids=["working", "built-for-another-gpu"])
def test_an_installed_flash_attn_wins_if_it_imports(imports, tmp_path):
    vendor = """
        from hf_anydevice.attention import flash_attn_varlen_func, flash_attn_with_kvcache

        def flash_attn_func(q, k, v, dropout_p=0.0, window_size=None, **options):
            print("the vendor's kernel ran")
            return q
    """
    files = {
        "flash_attn/__init__.py": textwrap.dedent(vendor) if imports else "raise ImportError('no libcudart')",
        "flash_attn/bert_padding.py": "from hf_anydevice.attention.bert_padding import *",
        "flash_attn-2.8.3.dist-info/METADATA": "Metadata-Version: 2.1\nName: flash_attn\nVersion: 2.8.3\n",
        "flash_attn-2.8.3.dist-info/top_level.txt": "flash_attn\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    if not imports and importlib.metadata.version("transformers") < "4.5":
        pytest.skip("this release imports flash_attn with every model")
    code = """
        import small_models, torch
        for name in ("flash_attention_2", "flash_attention_3", "kernels-community/flash-attn2"):
            model = small_models.build("causal", "llama", name, depth=1).half().cuda()
            model(torch.ones(1, 4, dtype=torch.long).cuda())
    """
    finished = run_code(code, simulate="rocm", cwd=HERE, PYTHONPATH=str(tmp_path), HF_HUB_OFFLINE="1")
    assert finished.stdout.count("the vendor's kernel ran") == (3 if imports else 0)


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
        if verdict.startswith("leaks")
    }
    assert not faults
    assert sum(result["verdicts"]["eager"] == "right" for result in built) > 0.95 * len(built)
