"""The ladder and its trials, through real models on a simulated device."""

import json
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest

from hf_anydevice.diagnose.doctor import trial
from interpreters import run, run_code

HERE = Path(__file__).parent
pytest.importorskip("transformers", minversion="5.27")


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_models_on_a_simulated_mac(marks, empty_cache):
    arguments = "-q", "-p", "no:cacheprovider", "-m", marks, "on_device_ladder.py"
    run("-m", "pytest", *arguments, simulate="mps", cwd=HERE)


@pytest.mark.slow
def test_models_through_tritons_interpreter(empty_cache):
    pytest.importorskip("triton")
    arguments = "-q", "-p", "no:cacheprovider", "on_device_triton.py"
    run("-m", "pytest", *arguments, simulate="rocm,devices=2", cwd=HERE, TRITON_INTERPRET="1")


@pytest.mark.slow
def test_ctrl_c_lets_a_trial_finish():
    """A trial that was cut short would count as one that ended the process."""
    code = """
        import os, signal, time
        from hf_anydevice.ops.trials.apart import in_own_thread

        def trial():
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(3)
            print("finished", flush=True)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        in_own_thread(trial)
    """
    assert run_code(code, status=-signal.SIGINT).stdout == "finished\n"


def test_ctrl_c_lets_the_doctors_trial_finish(tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    finished = tmp_path / "finished"
    monkeypatch.setattr(trial, "_START", f"import time; time.sleep(0.2); open({str(finished)!r}, 'w')")
    monkeypatch.setattr(trial.queue.Queue, "get", interrupt)
    with pytest.raises(KeyboardInterrupt):
        trial.run_trial(SimpleNamespace(search_path=[]), 60)
    assert finished.exists()


@pytest.mark.slow
def test_a_trial_that_killed_the_process_is_not_repeated(empty_cache, tmp_path):
    code = f"""
        import os, signal, pathlib, torch, transformers
        from anydevice_conformance.suites.fixes import _quantizers, _tiny
        from hf_anydevice.kernels import metal

        metal._launch = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        expected = _tiny.llama(hidden_size=64, intermediate_size=128, initializer_range=0.1).eval()
        folder = _quantizers.mlx(expected, pathlib.Path({str(tmp_path / "model")!r}))
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="mps")
        texts = [one.generate(_tiny.tokens(1).to(one.device), max_new_tokens=4) for one in (model, expected)]
        assert texts[0].tolist() == texts[1].tolist()
    """
    options = {"simulate": "mps", "HF_ANYDEVICE_KERNELS": ""}
    run_code(code, status=-signal.SIGKILL, **options)
    assert run_code(code, **options).stderr.count("ended the process in an earlier trial") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("simulate", "sentence"),
    [
        ("mps", "Packed weights are decoded by our Metal kernels: MLX 4-bit, MLX 8-bit, AWQ, GPTQ, "),
        ("rocm", "Our kernels for packed weights would need a build of Triton for this device."),
    ],
)
def test_doctor_says_what_decodes_each_format(simulate, sentence, empty_cache, tmp_path):
    # The names of folders are private, and these are words of the report too.
    folder = tmp_path / "metal" / "kernels"
    folder.mkdir(parents=True)
    command = "-m", "hf_anydevice.cli", "doctor", "--json"
    finished = run(*command, simulate=simulate, status=None, cwd=folder, HF_ANYDEVICE_KERNELS="1")
    findings = [one for one in json.loads(finished.stdout)["findings"] if one["check"] == "packed"]
    assert any(one["message"].startswith(sentence) for one in findings), findings
    assert {one["level"] for one in findings} == {"ok"}
    assert "Q6_K" in str(findings) and "<hidden>" not in str(findings)
