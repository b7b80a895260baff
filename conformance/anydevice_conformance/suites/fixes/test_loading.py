"""Loading a model's weights onto the device."""

from __future__ import annotations

import threading
from pathlib import Path
from types import FrameType
from typing import Any

import pytest
import torch
import transformers
from accelerate.utils import get_balanced_memory, get_max_memory
from torch.overrides import TorchFunctionMode

from . import _tiny


def _load(folder: Path, **options: Any) -> Any:
    if hasattr(transformers.PreTrainedModel, "reset_kernels"):
        options["use_kernels"] = False  # so that each check here is about one thing
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@pytest.mark.parametrize("spelling", ["type", "indexed", "object", "indexed object", "entry", "auto"])
def test_each_spelling_of_the_device_loads_the_weights(
    device: torch.device, tmp_path: Path, spelling: str
) -> None:
    _tiny.needs_accelerator(device)
    device_maps = {
        "type": device.type,
        "indexed": str(device),
        "object": torch.device(device.type),
        "indexed object": device,
        "entry": {"": str(device)},
        "auto": "auto",
    }
    saved = _tiny.llama()
    saved.save_pretrained(tmp_path)
    model = _load(tmp_path, device_map=device_maps[spelling])
    assert {weight.device.type for weight in model.parameters()} == {device.type}
    assert torch.equal(_tiny.weights(model), _tiny.weights(saved))


class _LargestBlock(TorchFunctionMode):
    size = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.empty and result.device.type not in ("cpu", "meta"):
            self.size = max(self.size, result.nbytes)
        return result


@pytest.mark.fix("allocator-warm-up", fails_with="assert .* < .*_LargestBlock")
def test_loading_asks_for_no_block_that_was_not_sized_for_the_device(
    device: torch.device, tmp_path: Path
) -> None:
    _tiny.needs_accelerator(device)
    saved = _tiny.llama(num_hidden_layers=8)
    saved.save_pretrained(tmp_path)
    if device.type == "cuda":
        torch.cuda.empty_cache()
    with _LargestBlock() as largest:
        model = _load(tmp_path, device_map={"": str(device)})
    assert torch.equal(_tiny.weights(model), _tiny.weights(saved))
    # On CUDA the one block is capped by the card's memory; there, loading at all is the check.
    assert device.type == "cuda" or largest.size < _tiny.weights(saved).nbytes / 2


@pytest.mark.fix("device-map-shared-memory", fails_with=r"assert \d+ <= .*recommended_max_memory")
def test_auto_placement_stays_within_the_gpus_share_of_memory(device: torch.device) -> None:
    if not hasattr(runtime := _tiny.runtime(device), "recommended_max_memory"):
        pytest.skip("is about a GPU that shares the machine's memory")
    room = get_max_memory()[device.type]
    assert room <= runtime.recommended_max_memory()
    assert get_balanced_memory(_tiny.llama())[device.type] < 0.95 * room


@pytest.mark.fix("device-map-cached-memory", fails_with=r"assert \d+ > \(\d+ -")
def test_auto_placement_counts_cached_memory_as_free(device: torch.device) -> None:
    integration = pytest.importorskip("transformers.integrations.accelerate")
    if not hasattr(integration, "get_max_memory") or not hasattr(_tiny.runtime(device), "memory_reserved"):
        pytest.skip("transformers 4 does this for no device, or the device reports no cache")
    _tiny.runtime(device).empty_cache()
    before = integration.get_max_memory()[0]
    torch.empty(2**27, dtype=torch.uint8, device=device)
    assert integration.get_max_memory()[0] > before - 2**26


@pytest.mark.fix("threaded-loading", fails_with="assert not .*_materialize_copy")
def test_one_thread_copies_weights_to_an_apple_gpu(device: torch.device, tmp_path: Path) -> None:
    if device.type != "mps":
        pytest.skip("is about MPS, which is reported to crash otherwise")
    _tiny.llama().save_pretrained(tmp_path)
    copies_from_workers = []

    def watch(frame: FrameType, event: str, called: Any) -> None:
        if event == "c_call" and called.__name__ == "to":
            copies_from_workers.append(frame.f_code.co_name)

    threading.setprofile(watch)  # reaches only threads that start from now on
    try:
        model = _load(tmp_path, device_map="mps", **_tiny.dtype_option(torch.float16))
    finally:
        threading.setprofile(None)
    assert model.dtype == torch.float16
    assert not copies_from_workers
