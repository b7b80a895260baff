"""What one gated delta net or Mamba 2 layer keeps for the backward pass, its peak and its time, beside stock.

The layer has the published sizes, and is the first of a model that is too deep for the device. Each side runs
in a process of its own. Exits 1 when a goal is missed. Without a device at hand, set
HF_ANYDEVICE_SIMULATE=mps: bytes are then counted by the simulator's allocator, and times are the CPU's.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from hf_anydevice.diagnose._simulation import is_simulated
from memory import GB, Row, apart, backend, multiply_in_float32, report

TOKENS, DEPTH = 4096, 1024
# The sizes of Qwen3.5-35B-A3B, whose MLP plays no part here, and of Granite 4.0 H Micro.
MODELS: dict[str, dict[str, Any]] = {
    "qwen3_5_text": {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "intermediate_size": 8},
    "mamba2": {"num_heads": 64, "head_dim": 64, "state_size": 128, "n_groups": 1, "chunk_size": 256},
}
GOALS = {"kept, GB": 0.25, "peak, GB": 0.4, "s": 1.4}


class Measured(Exception):
    """Ends the model's call after its first layer."""


def layer_step(model_type: str) -> tuple[float, float, float]:
    """GB kept and GB at the peak, both beyond the weights and their gradients; and seconds."""
    device, clock = backend(), time.process_time if is_simulated() else time.perf_counter
    _kept_alive = is_simulated() and multiply_in_float32()
    sizes = {"vocab_size": 8, "hidden_size": 2048, "num_hidden_layers": 1, "use_cache": False}
    config = transformers.AutoConfig.for_model(model_type, **sizes | MODELS[model_type])
    model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).to(device.device_type)
    config.num_hidden_layers = DEPTH
    if model_type != "mamba2":
        config.layer_types *= DEPTH
    layer = next(part for part in model.modules() if hasattr(part, "A_log"))
    for weight in layer.parameters():
        weight.grad = torch.zeros_like(weight)
    start: list[float] = []

    def begin(*_: Any) -> None:
        device.synchronize()
        device.reset_peak_memory()
        start[:] = device.allocated_memory(), clock()

    def end(_layer: Any, _inputs: Any, output: torch.Tensor) -> None:
        raise Measured(output)

    layer.register_forward_pre_hook(begin)
    layer.register_forward_hook(end)
    states = torch.randn(1, TOKENS, config.hidden_size).to(model.device, model.dtype).requires_grad_()
    try:
        model(inputs_embeds=states)
    except Measured as measured:
        (output,) = measured.args
        measured.__traceback__ = None
    kept = device.allocated_memory() - start[0]
    output.backward(torch.ones_like(output))
    device.synchronize()
    return kept / GB, (device.peak_memory() - start[0]) / GB, clock() - start[1]


def rows() -> Iterator[Row]:
    for model_type in MODELS:
        stock, ours = (apart(side, layer_step, model_type) for side in (False, True))
        for (unit, goal), *figures in zip(GOALS.items(), stock, ours, strict=True):
            yield f"{model_type}, {unit}", figures[0], figures[1], goal


if __name__ == "__main__":
    sys.exit(report(rows()))
