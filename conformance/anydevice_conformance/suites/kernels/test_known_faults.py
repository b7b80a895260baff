"""The probes of the table of errata. A fault of one kind of device is worth looking for on the others too."""

from __future__ import annotations

import pytest
import torch

from hf_anydevice.errata.probing import is_right
from hf_anydevice.errata.row import Erratum
from hf_anydevice.errata.table import ERRATA

_PROBED = [erratum for erratum in ERRATA if erratum.probe]


@pytest.mark.parametrize("erratum", _PROBED, ids=lambda erratum: erratum.name)
def test_a_reported_call_is_right(device: torch.device, erratum: Erratum) -> None:
    try:
        answer = is_right(erratum, device)
    except (RuntimeError, TypeError, AttributeError) as error:
        if erratum.raises and erratum.backend == device.type.replace("cuda", "rocm"):
            raise
        pytest.skip(f"the device cannot run it: {error}")
    assert answer, f"{erratum.fault} See {erratum.reference}"
