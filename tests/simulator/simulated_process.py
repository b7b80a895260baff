"""What the tests use inside a process that has a simulated device."""

import os
import runpy
import traceback

import pytest
import torch

import anydevice_simulator

MIB = 2**20


def run_test(path, name, arguments, profile, variables):
    """The traceback, if the test fails."""
    os.environ.update(variables)
    try:
        test = runpy.run_path(str(path))[name]
        anydevice_simulator.prepare(profile)
        anydevice_simulator.install(profile)
        test(**arguments)
    except BaseException:
        return traceback.format_exc()
    return None


def on(profile, *values, **variables):
    """A row of `parametrize` that runs on its own device."""
    name = ",".join([profile, *(f"{key}={value}" for key, value in variables.items())])
    return pytest.param(*values, marks=pytest.mark.simulate(profile, **variables), id=name)


def since(release):
    return pytest.mark.skipif(torch.__version__ < release, reason=f"it came with torch {release}")


def before(release):
    return pytest.mark.skipif(torch.__version__ >= release, reason=f"it went with torch {release}")


def works_after_fork(device):
    if not (child := os.fork()):
        try:
            torch.ones(1, device=device)
        except RuntimeError as error:
            os._exit(1 if "fork" in str(error) else 2)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 1)
    return status == 0


def mebibytes(count, device):
    return torch.empty(int(count * MIB), dtype=torch.uint8, device=device)


def attention_is_fused(device, shape, dtype=torch.float16, key_heads=None, **options):
    """Told by whether the backward pass was left a whole matrix of scores."""
    batch, heads, tokens, width = shape
    query = torch.ones(shape, dtype=dtype, device=device, requires_grad=True)
    key = torch.ones(batch, key_heads or heads, tokens, width, dtype=dtype, device=device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append((t.shape, t.stride())), lambda _: None
    ):
        grouping = {"enable_gqa": True} if key_heads else {}
        torch.nn.functional.scaled_dot_product_attention(query, key, key, **grouping, **options)
    # A mask has that shape too, but it is one matrix for all heads.
    return not any(size == (batch, heads, tokens, tokens) and strides[1] for size, strides in saved)
