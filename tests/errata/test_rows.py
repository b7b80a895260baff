"""Each erratum mends users' calls that are wrong without it. Only torchvulkan's faults are real."""

import functools
import json
from pathlib import Path
from typing import NamedTuple

import pytest

from hf_anydevice.errata.table import ERRATA
from interpreters import run

DRIVER = Path(__file__).with_name("on_device.py")


class Machine(NamedTuple):
    simulate: str
    errata: str
    # Those whose fault ends the process.
    fatal: str = ""
    shrink: int = 1
    pretend: tuple = ()


# Apart from `faults=all`: what it lacks, and what another way round would hide there.
OTHERS = [
    Machine(
        "mps,macos=27,faults=layer-norm-misreads-float32-weights,layer-norm-ignores-bias-strides,"
        "causal-mask-leaks,product-of-32767-terms,large-variance-now-and-then,converting-download-offset,linear-batch-wraps,"
        "conv3d-of-contiguous-input,unique-of-large-integers",
        "strided-layer-norm-bias causal-mask-leaks products-of-32767-terms large-variance "
        "converting-download-offset linear-batch-wraps contiguous-conv3d unique-of-large-integers",
        "mixed-layer-norm",
    ),
    Machine(
        "mps,shrink=65536,faults=lookup-in-huge-table,huge-concatenation,huge-batched-product,"
        "long-strided-sort,huge-attention-scores,conv3d-of-channels-last-input",
        "lookup-in-huge-table huge-concatenation huge-batched-product sort-of-many-columns "
        "huge-attention-scores channels-last-conv3d",
        shrink=65536,
    ),
    Machine(
        "mps,faults=linear-of-long-transposed-input,linear-of-expanded-input,scan-along-outer-dimension",
        "",
        "linear-of-long-transposed-input linear-of-expanded-input scan-along-outer-dimension",
        pretend=(("torch", "2.8.0"),),
    ),
    Machine(
        "rocm,arch=gfx1201,faults=narrow-bfloat16-product,heads-of-384-leave-strips,softmax-sums-to-half,"
        "layer-norm-backward-overruns-scratch,convolutions-give-garbage,batch-norm-does-not-compile",
        "wide-heads-leave-strips softmax-sums-to-half convolutions-give-garbage batch-norm-does-not-compile",
        "partial-bfloat16-tile norm-gradient-overruns-scratch",
    ),
    Machine(
        "rocm,shrink=65536,faults=layer-norm-of-many-rows,huge-nearest-resize,causal-attention-does-not-launch,"
        "attention-mask-of-other-dtype,causal-log-sum-is-nan",
        "layer-norm-of-many-rows huge-nearest-resize causal-attention-does-not-launch mask-of-another-dtype "
        "causal-gradient-is-nan fused-4bit-product single-row-4bit-product",
        shrink=65536,
        pretend=(("chip", "gfx1150"),),
    ),
    Machine(
        "rocm,arch=gfx1030,rocm=6.1,faults=half-conv1d-crashes,float32-product-of-256",
        "float32-products-are-wrong",
        "half-conv1d-crashes",
    ),
    Machine(
        "rocm,arch=gfx1201,faults=grouped-product-has-no-kernel,ctc-loss-crashes",
        "",
        "grouped-product-crashes ctc-loss-crashes",
        pretend=(("platform", "Windows"), ("torch", "2.10.0")),
    ),
]
MACHINES = {name: machine for machine in OTHERS for name in f"{machine.errata} {machine.fatal}".split()}
for backend, simulate in {
    "mps": "mps,faults=all",
    "rocm": "rocm,faults=all",
    "ocl": "ocl",
    "vulkan": "",
}.items():
    rest = [erratum.name for erratum in ERRATA if erratum.backend == backend and erratum.name not in MACHINES]
    MACHINES |= dict.fromkeys(rest, Machine(simulate, " ".join(rest)))


def drive(machine, names, **options):
    request = {"names": names, "fatal": machine.fatal.split(), "shrink": machine.shrink}
    plugin = {"": "vulkan", "ocl": "ocl"}.get(machine.simulate, "")
    request = json.dumps(request | {"pretend": dict(machine.pretend)})
    return run(DRIVER, request, simulate=machine.simulate, HF_ANYDEVICE_DEVICE=plugin, **options)


@functools.cache
def outcomes(machine):
    finished = drive(machine, f"{machine.errata} {machine.fatal}".split(), status=None)
    return finished.stderr if finished.returncode else json.loads(finished.stdout)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (MACHINES[name] in OTHERS))
        for name in sorted(MACHINES, key=MACHINES.get)
    ],
)
def test_a_call_is_wrong_without_its_erratum_and_right_with_it(name, request):
    machine = MACHINES[name]
    if not machine.simulate:
        request.getfixturevalue("vulkan")
    assert isinstance(outcomes(machine), dict), outcomes(machine)
    outcome = outcomes(machine)[name]
    assert outcome["on"] == ""
    assert outcome["notices"] == 1
    assert outcome["state"].endswith("worked round"), "and not on the CPU"
    if name in machine.fatal:
        assert drive(machine, [name], status=None, HF_ANYDEVICE_SKIP=name).returncode < 0
    else:
        assert outcome["off"]
