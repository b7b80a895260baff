"""Starting through HF_ANYDEVICE_SIMULATE, as a user does."""

import pytest

from interpreters import run_code

STOCK = {"HF_ANYDEVICE": "0"}


@pytest.mark.parametrize(
    ("profile", "message"),
    [("tpu", "Choose from: mps, rocm"), ("mlu,missing=cumsun", "torch has no such operator")],
)
def test_a_mistake_stops_import_torch_with_one_line(profile, message):
    finished = run_code("print('started'); import torch; print('went on')", simulate=profile, status=2)
    assert finished.stdout == "started\n"
    assert message in finished.stderr.splitlines()[-1]
    assert "Traceback" not in finished.stderr


@pytest.mark.parametrize(
    ("profile", "seen"),
    [(None, ""), ("mps", ""), ("nonsense", ""), ("mlu", "torch_mlu"), ("ocl", "pytorch_ocl")],
)
def test_a_stub_is_seen_only_under_its_profile(profile, seen):
    code = """
        import importlib.metadata, importlib.util
        for name in ("torch_mlu", "pytorch_ocl"):
            versions = [found.version for found in importlib.metadata.distributions(name=name)]
            assert len(versions) == bool(importlib.util.find_spec(name))
            if versions:
                assert versions[0].endswith("+simulated")
                print(name)
    """
    finished = run_code(code, simulate=profile)
    assert (finished.stdout.strip(), finished.stderr) == (seen, "")


def test_a_stub_never_replaces_the_real_plug_in(tmp_path):
    (tmp_path / "torch_mlu.py").write_text("real = True")
    code = "import torch_mlu; print(torch_mlu.real); import torch"
    finished = run_code(code, simulate="mlu", status=2, PYTHONPATH=str(tmp_path), **STOCK)
    assert finished.stdout == "True\n"
    assert "a real torch_mlu is installed" in finished.stderr


@pytest.mark.parametrize(("profile", "package"), [("mlu", "torch_mlu"), ("ocl", "pytorch_ocl")])
def test_the_plug_in_may_be_imported_before_torch(profile, package):
    code = f"import {package}, torch; print(torch.ones(1).to('{profile}').device)"
    finished = run_code(code, simulate=profile, **STOCK)
    assert finished.stdout == f"{profile}:0\n"
    said = [line for line in finished.stderr.splitlines() if "compiling" not in line]
    assert said == [f"hf-anydevice: the {profile} device is simulated on the CPU; its speed means nothing."]


@pytest.mark.parametrize("version", ["2.3.1", "2.5.0", "2.12.1+cpu"])
def test_a_release_that_it_is_not_written_for_is_refused(version, monkeypatch):
    import torch

    import anydevice_simulator

    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(anydevice_simulator.SimulatorError, match=r"torch 2\.4, and on 2\.13 or later"):
        anydevice_simulator.install("mps")


def test_a_script_may_end_while_the_autograd_thread_still_frees_its_last_pass():
    code = """
        import os, threading, time, torch

        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # so that the caller often goes first
        is_left_behind = threading.Event()

        class SlowToFree:
            def __del__(self):
                if threading.current_thread() is not threading.main_thread():
                    is_left_behind.set()
                    time.sleep(1)
                    print("freed")

        def keep_with_the_pass(gradient):
            torch.autograd.Variable._execution_engine.queue_callback(lambda kept=SlowToFree(): None)

        ones = torch.ones(1, device="cuda", requires_grad=True)
        ones.register_hook(keep_with_the_pass)
        while not is_left_behind.wait(0.02):
            ones.sum().backward()
    """
    assert "freed" in run_code(code, simulate="rocm", **STOCK).stdout


def test_a_build_without_torch_distributed():
    code = """
        import pytest, torch

        assert not torch.distributed.is_available() and not torch.distributed.rpc.is_available()
        assert not hasattr(torch.distributed, "is_initialized") and not hasattr(torch._C, "_distributed_c10d")
        assert not hasattr(torch.ops._c10d_functional, "all_reduce")
        with pytest.raises(ModuleNotFoundError, match="No module named 'torch._C._distributed_c10d'"):
            import torch.distributed.tensor
        from torch.testing._internal.two_tensor import TwoTensor
        ones = torch.ones(2, device="cuda")
        print(TwoTensor(ones, ones).sum().a.item())
    """
    assert run_code(code, simulate="rocm,distributed=0", **STOCK).stdout == "2.0\n"
