"""The suite's one way to the verifier, which works with the fixes off too."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import pytest
import torch

from hf_anydevice.diagnose.verifier.report import Report
from hf_anydevice.diagnose.verifier.session import checking_every_call


def numbers(device: torch.device, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(dtype).to(device)


@contextlib.contextmanager
def verified(device: torch.device, dtype: torch.dtype = torch.float32) -> Iterator[Report]:
    if not computes(device, dtype):
        pytest.skip(f"the device does not compute in {dtype}")
    with checking_every_call(device) as report:
        yield report
    if report.faults:
        lines = [f"{fault.call}: {fault.error}" for fault in report.faults]
        pytest.fail("\n".join([*lines, report.remedy()]), pytrace=False)
    if not report.checked:
        pytest.skip(f"nothing was compared: {', '.join(report.unchecked) or 'it computes nothing'}")


@functools.cache
def computes(device: torch.device, dtype: torch.dtype) -> bool:
    try:
        ones = torch.ones(2, 2, dtype=dtype).to(device)
        (ones @ ones if dtype.is_floating_point else ones * ones).cpu()
    except (RuntimeError, TypeError):
        return False
    return True
