"""The hints that plain `python` gives, and notebooks."""

from pathlib import Path

import pytest

from interpreters import run, run_code


@pytest.mark.slow
@pytest.mark.parametrize("profile", ["mps", "mlu"])
def test_on_a_device(profile):
    cases = Path(__file__).with_name("on_device.py")
    run("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", cases, simulate=profile)


@pytest.mark.slow
def test_the_libraries_questions_at_import_do_not_make_a_choice_of_the_cpu_a_fallback():
    code = """
        import torch, peft
        from transformers import Trainer, pipeline, set_seed
        from anydevice_conformance.suites.fixes import _tiny
        set_seed(0)
        _tiny.llama().to("cpu")
        assert not torch.nn.modules.module._global_forward_pre_hooks
    """
    run_code(code, simulate="mps")


@pytest.mark.slow
@pytest.mark.parametrize("line", ["torch.ones(1).cuda()", "torch.Generator('cuda')"])
def test_an_uncaught_error_names_the_way_out_once(line):
    finished = run_code(f"import torch; {line}", simulate="mps", status=1)
    assert finished.stderr.count("hf-anydevice run") == 1


@pytest.mark.slow
@pytest.mark.parametrize("profile", ["mps", "mlu", "ocl"])
def test_a_child_that_is_forked_after_the_hint_can_use_the_device(profile):
    code = f"""
        import multiprocessing, torch
        layer = torch.nn.Linear(512, 512)
        for _ in range(20):
            layer(torch.ones(256, 512))
        child = multiprocessing.get_context("fork").Process(target=lambda: torch.ones(1, device="{profile}"))
        child.start()
        child.join()
        assert child.exitcode == 0
    """
    assert run_code(code, simulate=profile).stderr.count("stands idle") == (profile != "ocl")


def test_a_notebook(tmp_path):
    pytest.importorskip("IPython")
    code = """
        import contextlib, io, os
        from IPython.core.interactiveshell import InteractiveShell

        shell = InteractiveShell.instance()

        def cell(text):
            with contextlib.redirect_stdout(shown := io.StringIO()), contextlib.redirect_stderr(shown):
                return shell.run_cell(text).result, shown.getvalue().count("begin a notebook with")

        cell("import torch; x = torch.ones(1)")
        for line in (
            "x.cuda()",
            "torch.Generator('cuda')",
            "torch.cuda.set_device(0)",
            "torch.cuda.Stream()",
            "torch.cuda.Event()",
            "torch.cuda.FloatTensor(1)",
            "x.type(torch.cuda.FloatTensor)",
            "torch.cuda.reset_peak_memory_stats()",
            "torch.cuda.nvtx.mark('step')",
            "torch.serialization.default_restore_location(x.untyped_storage(), 'cuda:0')",
            "assert torch.cuda.is_available(), 'This script requires a CUDA GPU'",
            "x.to('mps').double()",
        ):
            assert cell(line) == (None, 1), line
        for line in ("1 / 0", "open('runs/cuda')", "try: x.cuda()\\nexcept AssertionError: pass"):
            assert cell(line) == (None, 0), line

        for switch, is_on in (
            ("%load_ext hf_anydevice", True),
            ("%reload_ext hf_anydevice", True),
            ("%unload_ext hf_anydevice", False),
            ("%env HF_ANYDEVICE_REDIRECT=1", True),
            ("%env HF_ANYDEVICE_REDIRECT=0", False),
        ):
            cell(switch)
            assert cell("torch.cuda.is_available() and x.cuda().is_mps") == (is_on, 0), switch
            assert (os.environ.get("HF_ANYDEVICE_REDIRECT") == "1") == is_on
    """
    finished = run_code(code, simulate="mps", IPYTHONDIR=str(tmp_path))
    assert "hf-anydevice run" not in finished.stderr
