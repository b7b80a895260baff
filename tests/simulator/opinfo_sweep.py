"""Runs torch's OpInfo samples on the simulated device and on the CPU. Writes each operator's outcome as JSON.

Usage: opinfo_sweep.py OUTPUT [OPERATOR…]. An outcome is null, or what went wrong.
Operators that the CPU cannot run have no reference, and are left out.
"""

import itertools
import json
import sys
import warnings
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

DEVICE = torch.device(torch.accelerator.current_accelerator().type, 0)
SAMPLES, CANDIDATES = 20, 200
DTYPES = (torch.float32, torch.int64, torch.complex64, torch.bool)


class UnrepeatableValues(TorchDispatchMode):
    """Notices results that are random or uninitialized: only their shape and dtype can be compared."""

    found = False

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        is_seeded = torch.Tag.nondeterministic_seeded in operator.tags
        self.found |= is_seeded and "flash_attention" not in operator.name()  # which refuses dropout
        return operator(*arguments, **options or {})


def copied(value, device):
    """The whole storage is copied, so that offsets and strides are put to the test too."""
    if isinstance(value, str | torch.device) and str(value) == "cpu":
        return device
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided:
        return value.to(device)
    whole = value.detach().as_strided([value.untyped_storage().nbytes() // value.itemsize], [1], 0)
    view = whole.to(device, copy=True).as_strided(value.shape, value.stride(), value.storage_offset())
    return view.requires_grad_(value.requires_grad)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def without_float64(value):
    """MPS has none, so there both sides are asked for float32 instead."""
    if DEVICE.type != "mps" or getattr(value, "dtype", value) is not torch.float64:
        return value
    return value.float() if isinstance(value, torch.Tensor) else torch.float32


def evaluate(info, sample, device):
    """The results, then the gradients."""
    call = ((sample.input, *sample.args), sample.kwargs)
    arguments, options = tree_map(
        lambda value: copied(without_float64(value), device), call, is_leaf=lambda v: type(v) is torch.Size
    )
    if info.is_factory_function:
        options["device"] = device
    if info.name == "tensor_split":  # every device wants these indices on the CPU
        arguments = (arguments[0], *sample.args)
    results = tree_leaves(info(*arguments, **options))
    outputs = tensors_in(sample.output_process_fn_grad(info(*arguments, **options)))
    outputs = [output for output in outputs if output.requires_grad]
    inputs = [tensor for tensor in tensors_in((arguments, options)) if tensor.requires_grad]
    if not outputs or not inputs:
        return results
    weights = [
        torch.linspace(1, 2, out.numel()).to(out.dtype).view(out.shape).to(out.device) for out in outputs
    ]
    return results + list(torch.autograd.grad(outputs, inputs, weights, allow_unused=True))


def compare(info):
    dtype = next(dtype for dtype in DTYPES if info.supports_dtype(dtype, "cpu"))
    torch.manual_seed(0)
    with_gradients = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    samples = list(itertools.islice(info.sample_inputs("cpu", dtype, with_gradients), CANDIDATES))
    for sample in samples[:: -(-len(samples) // SAMPLES)]:
        with UnrepeatableValues() as unrepeatable:
            evaluate(info, sample, torch.device("cpu"))
        expected, actual = evaluate(info, sample, torch.device("cpu")), evaluate(info, sample, DEVICE)
        if info.name not in ("cpu", "to") and any(t.device.type != DEVICE.type for t in tensors_in(actual)):
            raise AssertionError("a result is not on the device")
        if unrepeatable.found or "empty" in info.name or info.name.startswith("resize"):
            expected, actual = ([(t.shape, t.dtype) for t in tensors_in(each)] for each in (expected, actual))
            assert actual == expected
        else:
            expected, actual = tree_map_only(torch.Tensor, torch.Tensor.cpu, (expected, actual))
            torch.testing.assert_close(actual, expected, equal_nan=True, rtol=1e-4, atol=1e-4)


def main(output, *wanted):
    warnings.simplefilter("ignore")
    outcomes = {}
    for info in op_db:
        runs_on_cpu = set(DTYPES) & info.supported_dtypes("cpu") and not info.name.startswith("jiterator")
        if not runs_on_cpu or (wanted and info.full_name not in wanted):
            continue
        try:
            outcomes[info.full_name] = compare(info)
        except Exception as error:
            outcomes[info.full_name] = f"{type(error).__name__}: {error}"
    Path(output).write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
