"""Finding the device, choosing a card, and starting several processes."""

from __future__ import annotations

import os
from pathlib import Path

import pytest
import torch
import transformers

from . import _tiny


def _needs_forking_runtime(device: torch.device) -> None:
    if device.type != "mlu" and not (device.type == "cuda" and torch.version.hip):
        pytest.skip("is about runtimes that have a fork-safe check")
    if not (hasattr(os, "fork") and torch.distributed.is_available()):
        pytest.skip("is about Linux, with torch.distributed")


@pytest.mark.fix("fork-safe-availability", fails_with="Cannot re-initialize .* in forked subprocess")
def test_a_child_forked_after_the_libraries_asked_can_use_the_device(
    device: torch.device, tmp_path: Path
) -> None:
    _needs_forking_runtime(device)
    code = f"""
        import os
        before = {{name for name in os.environ if name.endswith("_CHECK")}}
        import accelerate, torch, transformers
        transformers.utils.is_torch_cuda_available(), transformers.utils.is_torch_mlu_available()
        assert before == {{name for name in os.environ if name.endswith("_CHECK")}}
        if os.fork() == 0:
            print(torch.ones(2, device="{device.type}").sum().item(), flush=True)
            os._exit(0)
        os.wait()
    """
    finished = _tiny.run_script(tmp_path, code)
    assert finished.stdout.split() == ["2.0"], finished.stderr[-600:]


@pytest.mark.fix("multi-process-launch", fails_with="AssertionError: 1 mps")
def test_two_processes_train_one_model_on_the_device_or_say_why_not(
    device: torch.device, tmp_path: Path
) -> None:
    if device.type in ("cpu", "cuda", "mlu"):
        pytest.skip("is about devices without a distributed backend")
    if not torch.distributed.is_available():
        pytest.skip("needs torch.distributed")
    # In one write, since `print` would mix the two processes' words.
    code = """
        import accelerate, os
        state = accelerate.PartialState()
        os.write(1, f"{state.num_processes} {state.device.type} ".encode())
    """
    finished = _tiny.run_script(tmp_path, code, *_tiny.torchrun(2))
    is_explained = "cannot average gradients" in finished.stderr
    assert finished.stdout.split() == ["2", device.type] * 2 or is_explained, finished.stdout
    assert "1" not in finished.stdout.split()


@pytest.mark.fix(
    "chosen-distributed-backend", fails_with="ValueError: Your assigned backend gloo", tox="line-m"
)
def test_a_chosen_distributed_backend_is_honoured(device: torch.device, tmp_path: Path) -> None:
    _needs_forking_runtime(device)
    code = "import accelerate; s = accelerate.PartialState(backend='gloo'); print(s.backend, s.device)"
    finished = _tiny.run_script(tmp_path, code, **_tiny.as_only_rank())
    assert finished.stdout.split() == ["gloo", f"{device.type}:0"], finished.stderr[-600:]


@pytest.mark.fix("notebook-launcher", fails_with="Cannot re-initialize .* in forked subprocess", tox="line-m")
def test_notebook_workers_reach_a_gpu_that_is_in_use(device: torch.device, tmp_path: Path) -> None:
    _tiny.needs_two_cards(device)
    _needs_forking_runtime(device)
    if device.type != "cuda" or not torch.version.hip:
        pytest.skip("is about ROCm")
    code = f"""
        import accelerate, torch

        def work():
            print(torch.ones(2, device="cuda").sum().item(), flush=True)

        if __name__ == "__main__":
            torch.ones(1, device="cuda")
            accelerate.notebook_launcher(work, num_processes=2, use_port="{_tiny.free_port()}")
    """
    finished = _tiny.run_script(tmp_path, code)
    assert finished.stdout.count("2.0") == 2, finished.stderr[-600:]


@pytest.mark.fix("cpu-affinity", fails_with="assert 'pynvml' not in", tox="line-m")
def test_cpu_affinity_does_not_ask_for_nvidias_library(device: torch.device) -> None:
    from accelerate.utils.environment import override_numa_affinity

    _needs_forking_runtime(device)
    cores, missing = os.sched_getaffinity(0), ""
    try:
        override_numa_affinity(0)
    except ImportError as error:
        missing = str(error)
    finally:
        os.sched_setaffinity(0, cores)
    assert "pynvml" not in missing


@pytest.mark.fix("hub-kernels", fails_with="ValueError: Unsupported device type")
@pytest.mark.parametrize("how", ["device_map", "to"])
def test_a_model_loads_onto_the_device_and_switches_modes(
    device: torch.device, tmp_path: Path, how: str
) -> None:
    _tiny.llama().save_pretrained(tmp_path)
    device_map = {"": str(device)} if how == "device_map" else None
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device_map).to(device)
    logits = model.train().eval()(_tiny.tokens().to(device)).logits
    torch.testing.assert_close(logits.cpu(), _tiny.llama()(_tiny.tokens()).logits, atol=1e-3, rtol=1e-3)


@pytest.mark.fix("hub-kernels-offline", fails_with="ValueError: .*offline mode")
def test_a_model_loads_onto_the_device_with_no_network(
    device: torch.device, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("USE_HUB_KERNELS", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    _tiny.llama().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map={"": str(device)})
    logits = model.train().eval()(_tiny.tokens().to(device)).logits
    torch.testing.assert_close(logits.cpu(), _tiny.llama()(_tiny.tokens()).logits, atol=1e-3, rtol=1e-3)


@pytest.mark.fix("tensor-parallel-backend", fails_with="ValueError: No distributed backend")
def test_tensor_parallelism_has_the_devices_backend(device: torch.device) -> None:
    _needs_forking_runtime(device)
    distributed = pytest.importorskip("transformers.distributed.utils")
    assert distributed.get_distributed_backend(device.type) == {"cuda": "nccl", "mlu": "cncl"}[device.type]


@pytest.mark.fix("device-map-rank", fails_with=r"index=0\) == .*index=1\)")
def test_a_bare_device_name_means_the_ranks_card(
    device: torch.device, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    _tiny.needs_two_cards(device)
    pytest.importorskip("transformers.core_model_loading", reason="transformers 4 does this for no device")
    _tiny.llama().save_pretrained(tmp_path)
    monkeypatch.setenv("LOCAL_RANK", "1")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=device.type, use_kernels=False
    )
    assert model.device == torch.device(device.type, 1)


@pytest.mark.fix("idle-cards-notice", fails_with="assert 0 == 1.*accelerate launch")
def test_one_process_uses_every_card_or_says_that_it_does_not(device: torch.device, tmp_path: Path) -> None:
    _tiny.needs_two_cards(device)
    if device.type == "cuda":
        pytest.skip("Trainer uses every CUDA card")
    code = f"""
        import pathlib, torch
        from {__package__} import _tiny
        trainer = _tiny.trainer(_tiny.llama(), torch.device("{device.type}"), pathlib.Path("out"))
        trainer.train()
        trainer.train()
    """
    told = _tiny.run_script(tmp_path, code).stderr
    assert told.count("accelerate launch") == 1, told[-600:]
