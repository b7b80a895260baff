"""CUDA-only code on each simulated device. The cases share an interpreter, because importing is the cost."""

from pathlib import Path

import pytest

from interpreters import run, run_code

HERE = Path(__file__).parent


@pytest.mark.parametrize("device", ["mps,memory=256MiB", "mlu,memory=256MiB,devices=2"])
def test_cuda_code(device, tmp_path):
    cases = [HERE / f"cuda_{topic}.py" for topic in ("float64", "libraries", "runtime", "torch")]
    options = "-q", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider"
    variables = {"HF_ANYDEVICE_REDIRECT": "1", "HF_MODULES_CACHE": str(tmp_path)}
    finished = run("-m", "pytest", *options, *cases, simulate=device, **variables)
    assert "not redirected" not in finished.stderr


def test_it_is_opt_in():
    run_code(
        """
        import importlib.util, torch
        assert not torch.cuda.is_available() and "cuda" not in vars(torch.Tensor)
        assert importlib.util.find_spec("flash_attn") is None
        """,
        simulate="mps",
    )


def test_rocm_gets_flash_attn_and_no_redirect():
    run_code(
        """
        import flash_attn  # before torch
        import sys, torch
        assert torch.zeros is torch._C._VariableFunctions.zeros and "to" not in vars(torch.Tensor)
        assert type(torch.cuda) is type(sys) and torch.version.cuda is None
        q = torch.ones(1, 4, 2, 8, device="cuda", dtype=torch.float16)
        assert flash_attn.flash_attn_func(q, q, q).sum().item() == 64
        """,
        simulate="rocm",
        HF_ANYDEVICE_REDIRECT="1",
    )


def test_without_a_device_nothing_is_replaced_and_the_error_is_explained():
    finished = run_code(
        """
        import torch
        assert torch.zeros is torch._C._VariableFunctions.zeros and not torch.cuda.is_available()
        torch.ones(1).cuda()
        """,
        status=1,
        HF_ANYDEVICE_REDIRECT="1",
    )
    assert "not compiled with CUDA" in finished.stderr or "NVIDIA driver" in finished.stderr
    assert "torch finds no device" in finished.stderr.splitlines()[-1]


def test_hiding_the_cards_keeps_a_script_on_the_cpu():
    finished = run_code(
        """
        import os, torch
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        torch.cuda.manual_seed_all(0)
        print(torch.cuda.is_available(), torch.cuda.memory_allocated())
        torch.ones(1).cuda()
        """,
        simulate="mps",
        status=1,
        HF_ANYDEVICE_REDIRECT="1",
    )
    assert finished.stdout == "False 0\n"
    assert "No CUDA GPUs are available" in finished.stderr


def test_an_installed_cuda_library_that_fails_is_explained(tmp_path):
    (tmp_path / "triton.py").write_text("def launch():\n    raise RuntimeError('no backend')\n")
    finished = run_code(
        "import torch, triton; triton.launch()",
        simulate="mps",
        cwd=tmp_path,
        status=1,
        HF_ANYDEVICE_REDIRECT="1",
    )
    assert "kernels for NVIDIA GPUs, which cannot run on mps" in finished.stderr.splitlines()[-1]


def test_cuda_inside_torchscript_is_explained():
    code = """
        import torch
        torch.jit.CompilationUnit("def move(x):\\n  return x.to('cuda')\\n").move(torch.ones(1))
    """
    finished = run_code(code, simulate="mps", status=1, HF_ANYDEVICE_REDIRECT="1")
    assert "cannot redirect to mps: compiled code" in finished.stderr.splitlines()[-1]
