"""torch's own samples for each operator give the CPU's results and gradients on the simulated devices."""

import json
import re
from pathlib import Path

import pytest

from interpreters import run

SPARSE = ("the device lacks that sparse layout", "sparse|dense tensors only|compressed_tensor")
EVERYWHERE = dict.fromkeys(["sparse.mm.reduce", "sparse.sampled_addmm"], SPARSE)
# operator: (the reason, what its failure must say)
EXCEPTIONS = {
    "mlu": {**EVERYWHERE, "to_sparse": SPARSE},
    "rocm": {
        **EVERYWHERE,
        **dict.fromkeys(["histogram", "histogramdd"], ("torch has no CUDA kernel for it", "'CUDA' backend")),
    },
    "mps": {
        **EVERYWHERE,
        **dict.fromkeys(
            [
                f"nn.functional.{name}"
                for name in ("adaptive_avg_pool1d", "adaptive_avg_pool2d", "interpolate.area")
            ],
            ("MPS pools only sizes that divide each other", "must be divisible"),
        ),
        **dict.fromkeys(["cdouble", "double", "float_power"], ("its result is always float64", "float64")),
        "bincount": ("integer weights give float64 on the CPU only", "attribute 'dtype' do not match"),
    },
}


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("profile", EXCEPTIONS)
def test_operators_agree_with_the_cpu(profile, tmp_path):
    sweep, output = Path(__file__).with_name("opinfo_sweep.py"), tmp_path / "outcomes.json"
    run(sweep, output, simulate=profile, HF_ANYDEVICE="0", PYTORCH_ENABLE_MPS_FALLBACK="1")
    outcomes = json.loads(output.read_text())
    failures = {name: outcome for name, outcome in outcomes.items() if outcome}
    print(f"{profile}: {len(outcomes) - len(failures)} of {len(outcomes)} operators agree with the CPU")
    assert failures.keys() == EXCEPTIONS[profile].keys(), failures
    for name, (reason, symptom) in EXCEPTIONS[profile].items():
        assert re.search(symptom, failures[name]), f"{name} should fail because {reason}"
    assert len(failures) <= 0.02 * len(outcomes)
