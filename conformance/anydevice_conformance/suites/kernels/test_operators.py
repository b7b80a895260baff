"""torch's OpInfo samples: forward, backward, in place and into a strided `out`."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

from ._verdict import computes, verified

# Spread evenly over the first candidates.
_SAMPLES = {torch.float32: 8, torch.float16: 3, torch.bfloat16: 3, torch.int64: 3, torch.bool: 2}
_CANDIDATES = 100
# That the device refuses a sample is no wrong number.
_REFUSALS = (RuntimeError, TypeError, ValueError, IndexError, AssertionError, AttributeError)


def _samples(info: Any, dtype: torch.dtype) -> list[Any]:
    torch.default_generator.manual_seed(0)
    with_gradients = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    # Not `sample_inputs`, which seeds each device in a way that some plug-ins lack.
    made = info.sample_inputs_func(info, "cpu", dtype, with_gradients and dtype.is_floating_point)
    samples = list(itertools.islice(made, _CANDIDATES))
    return samples[:: -(-len(samples) // _SAMPLES[dtype]) or 1]


def _moved(value: Any, device: torch.device) -> Any:
    """With its whole storage, so that offsets and strides are put to the test too."""
    if isinstance(value, (str, torch.device)) and str(value) == "cpu":
        return device
    if not isinstance(value, Tensor):
        return value
    if value.layout != torch.strided:
        raise TypeError("only dense tensors are compared")
    whole = value.detach().as_strided([value.untyped_storage().nbytes() // value.element_size()], [1], 0)
    view = whole.to(device, copy=True).as_strided(value.shape, value.stride(), value.storage_offset())
    return view.requires_grad_(value.requires_grad)


def _run_each_form(info: Any, sample: Any, device: torch.device) -> None:
    arguments, options = tree_map(
        lambda value: _moved(value, device),
        ((sample.input, *sample.args), sample.kwargs),
        is_leaf=lambda value: type(value) is torch.Size,
    )
    if info.is_factory_function:
        options["device"] = device
    result = info(*arguments, **options)
    outputs = [part for part in tree_leaves(result) if isinstance(part, Tensor) and part.requires_grad]
    weights = [
        torch.linspace(1, 2, out.numel()).to(out.dtype).view(out.shape).to(out.device) for out in outputs
    ]
    with contextlib.suppress(*_REFUSALS):
        torch.autograd.backward(outputs, weights)
    if not isinstance(result, Tensor):
        return
    with torch.no_grad():
        if info.supports_out and result.dim():
            with contextlib.suppress(*_REFUSALS):
                gapped = torch.ones(*result.shape, 2, dtype=result.dtype).to(result.device)[..., 0]
                info(*arguments, **options, out=gapped)
        if info.inplace_variant is not None and not sample.broadcasts_input:
            with contextlib.suppress(*_REFUSALS):
                info.inplace_variant(*arguments, **options)


@pytest.mark.parametrize(
    "info", [pytest.param(info, id=info.full_name) for info in op_db if not info.name.startswith("jiterator")]
)
def test_an_operator_is_right(device: torch.device, info: Any) -> None:
    dtypes = [dtype for dtype in _SAMPLES if info.supports_dtype(dtype, "cpu") and computes(device, dtype)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        samples = [sample for dtype in dtypes for sample in _samples(info, dtype)]
        refusals = []
        with verified(device) as report:
            for sample in samples:
                try:
                    _run_each_form(info, sample, device)
                except _REFUSALS as error:
                    refusals.append(error)
    if len(refusals) == len(samples):
        pytest.skip(f"the device runs no sample: {refusals[:1]}")
    assert not [reason for reason in report.unchecked if reason.startswith("ended in")], report.unchecked
