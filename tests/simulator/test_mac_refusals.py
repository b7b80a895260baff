"""The simulated Mac is held to a record that torch keeps: what its own tests expect a Mac to lack."""

import importlib.util
import json
from pathlib import Path

import pytest

from interpreters import run

# What fails on a Mac without being refused, and why. A key is an operator, or an operator and a type.
NOT_REFUSALS = {
    "bincount": "it runs, but with weights the CPU answers in float64, so torch's comparison fails",
    "nn.functional.conv_transpose2d bfloat16": "Convolution.mm refuses half precision only in three "
    "dimensions, so here it is the comparison with the CPU that fails",
    "svd_lowrank": "it runs, through linalg.svd on the CPU, but draws other random numbers than the CPU does",
    "masked.median": "its one kernel, nanmedian, exists and is not listed for float32; "
    "the list gives no cause",
}


@pytest.mark.skipif(
    not importlib.util.find_spec("torch.testing._internal.common_mps"), reason="this torch ships no such list"
)
def test_the_simulator_refuses_what_torch_expects_a_mac_to_lack(tmp_path):
    script, output = Path(__file__).with_name("mac_refusals.py"), tmp_path / "errors.json"
    run(script, output, simulate="mps", HF_ANYDEVICE="0", PYTORCH_ENABLE_MPS_FALLBACK="0")
    errors = json.loads(output.read_text())
    excused = {pair for pair in errors if pair in NOT_REFUSALS or pair.split()[0] in NOT_REFUSALS}
    print(f"{len(errors) - len(excused)} of {len(errors)} pairs of operator and type are refused")
    assert {pair for pair, error in errors.items() if not error} == excused
    assert len(errors) > 3 * len(excused)
