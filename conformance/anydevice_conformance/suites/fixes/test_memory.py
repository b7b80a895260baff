"""Memory figures, out-of-memory errors, caches and copies."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
import transformers
from accelerate.utils import find_executable_batch_size, send_to_device, set_module_tensor_to_device
from accelerate.utils.memory import clear_device_cache

from . import _tiny

_MIB = 2**20


def _cached_bytes(runtime: Any) -> int | None:
    if hasattr(runtime, "driver_allocated_memory"):
        return runtime.driver_allocated_memory() - runtime.current_allocated_memory()
    return (
        runtime.memory_reserved() - runtime.memory_allocated()
        if hasattr(runtime, "memory_reserved")
        else None
    )


def _assert_empties_the_cache(step: Callable[[], object], device: torch.device, share: float = 0) -> None:
    """`share` is how much of the device's memory the cache holds at least."""
    runtime = _tiny.runtime(device)
    if not hasattr(runtime, "empty_cache"):
        pytest.skip("the device keeps no cache")
    size = 300 * _MIB  # torchvulkan never frees its last 128 MiB
    count = 1 + int((_tiny.total_memory(device) or 0) * share) // size
    [torch.empty(size, dtype=torch.uint8, device=device) for _ in range(count)]
    before, calls, empty_cache = _cached_bytes(runtime) or 0, [], runtime.empty_cache
    with pytest.MonkeyPatch.context() as watching:
        watching.setattr(runtime, "empty_cache", lambda: calls.append(empty_cache()))
        step()
    if before >= 300 * _MIB:
        assert (_cached_bytes(runtime) or 0) < before - 32 * _MIB
    else:
        assert calls  # all that can be seen on a device without figures


@pytest.mark.fix("trainer-memory-metrics", fails_with="TypeError: unsupported operand")
def test_trainer_reports_the_devices_memory(device: torch.device, tmp_path: Path) -> None:
    if not {"memory_allocated", "current_allocated_memory"} & set(dir(_tiny.runtime(device))):
        pytest.skip("the device reports no memory")
    model = _tiny.llama()

    def spike(*_: Any) -> None:
        torch.empty(8 * _MIB, dtype=torch.uint8, device=device)

    model.register_forward_hook(spike)
    trainer = _tiny.trainer(model, device, tmp_path, skip_memory_metrics=False)
    metrics = trainer.train().metrics
    trainer.log_metrics("train", metrics)
    assert 7 * _MIB < metrics["train_mem_gpu_peaked_delta"] < 64 * _MIB
    assert metrics["train_mem_gpu_alloc_delta"] > 0


@pytest.mark.fix("out-of-memory-errors", fails_with="RuntimeError: Invalid buffer size")
def test_automatic_batch_size_survives_a_request_that_cannot_be_met(device: torch.device) -> None:
    _tiny.needs_accelerator(device)

    @find_executable_batch_size(starting_batch_size=8)
    def train(batch_size: int) -> int:
        torch.empty(2**42 if batch_size == 8 else 1, dtype=torch.uint8, device=device)
        return batch_size

    assert 0 < train() < 8


def test_automatic_batch_size_does_not_hide_other_errors(device: torch.device) -> None:
    @find_executable_batch_size(starting_batch_size=8)
    def train(batch_size: int) -> None:
        assert batch_size == 8
        torch.ones(2, device=device).view(3)

    with pytest.raises(RuntimeError, match="shape"):
        train()


@pytest.mark.fix("clear-device-cache", fails_with=r"assert \[\]", tox="line-m")
def test_accelerate_empties_the_devices_cache(device: torch.device) -> None:
    _assert_empties_the_cache(clear_device_cache, device)


@pytest.mark.fix("evaluation-cache", fails_with="assert .* < .*_cached_bytes")
def test_evaluation_empties_a_cache_that_has_grown_large(device: torch.device, tmp_path: Path) -> None:
    trainer = _tiny.trainer(_tiny.llama(use_cache=False), device, tmp_path, eval_accumulation_steps=1)
    _assert_empties_the_cache(trainer.evaluate, device, share=0.3)


@pytest.mark.fix("pinned-memory", fails_with="assert not .*WarningMessage")
def test_loading_data_is_silent_about_pinned_memory(device: torch.device, tmp_path: Path) -> None:
    trainer = _tiny.trainer(_tiny.llama(), device, tmp_path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        next(iter(trainer.get_train_dataloader()))
    assert not [warning for warning in caught if "pin" in str(warning.message)]


@pytest.mark.fix("offloaded-cache", fails_with="Torch not compiled with CUDA")
@pytest.mark.parametrize("beams", [1, 2])
def test_the_offloaded_cache_gives_the_same_tokens(device: torch.device, beams: int) -> None:
    _tiny.needs_accelerator(device)
    model = _tiny.llama(num_hidden_layers=3, initializer_range=0.5).to(device).eval()
    settings = {"max_new_tokens": 6, "do_sample": False, "num_beams": beams, "pad_token_id": 0}
    prompt = _tiny.tokens(2).to(device)
    # transformers 4.46 has the class, but refuses its name on every device.
    by_name = hasattr(transformers.Cache, "offload")
    cache = (
        {"cache_implementation": "offloaded"}
        if by_name
        else {"past_key_values": transformers.OffloadedCache()}
    )
    offloaded = model.generate(prompt, **cache, **settings)
    assert offloaded.tolist() == model.generate(prompt, **settings).tolist()


@pytest.mark.fix("continuous-batching-memory", fails_with="assert 'cpu' ==")
def test_continuous_batching_sees_the_devices_memory(device: torch.device) -> None:
    package = "transformers.generation.continuous_batching"
    pytest.importorskip(package)
    if not {"mem_get_info", "recommended_max_memory"} & set(dir(_tiny.runtime(device))):
        pytest.skip("the device reports no memory")
    home = sys.modules.get(f"{package}.utils") or sys.modules[f"{package}.requests"]
    held = torch.empty(32 * _MIB, dtype=torch.uint8, device=device)
    found, total, _, allocated = home.get_device_and_memory_breakdown()
    assert found.type == device.type
    assert held.numel() <= allocated <= total


@pytest.mark.fix("blocking-copies", fails_with="where False = <built-in method equal")
@pytest.mark.parametrize("what", ["weights", "batch"])
def test_a_non_blocking_copy_survives_its_source(device: torch.device, what: str) -> None:
    expected = torch.arange(2.0**18).view(512, 512)
    if what == "batch":
        copied = send_to_device({"x": expected.clone()}, device, non_blocking=True)["x"]
    else:
        layer = torch.nn.Linear(512, 512, device="meta")
        try:
            set_module_tensor_to_device(
                layer, "weight", device, expected.clone(), non_blocking=True, clear_cache=False
            )
        except TypeError:
            pytest.skip("this accelerate's copies of weights always block")
        copied = layer.weight
    reusing_the_memory = [torch.zeros_like(expected) for _ in range(4)]
    assert torch.equal(copied.cpu(), expected + sum(reusing_the_memory))
