"""One process with a simulated Mac, which runs the functions of this file for a whole module of tests."""

import contextlib
import dataclasses
import pickle
import subprocess
import sys
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

from hf_anydevice.kernels import metal


class Mac:
    """`mac.NAME(...)` calls NAME there. Tensors go to the device with their whole storage, and come back."""

    def __init__(self):
        self._process = None

    def __getattr__(self, name):
        return lambda *arguments, **options: self._call(name, arguments, options)

    def _call(self, *request):
        from interpreters import environment

        if self._process is None or self._process.poll() is not None:
            variables = environment("mps", HF_ANYDEVICE="0")
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._process = subprocess.Popen([sys.executable, __file__], env=variables, **pipes)
        _send(request, self._process.stdin)
        answer = pickle.load(self._process.stdout)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self):
        if self._process is not None:
            self._process.communicate()


def product(*arguments):
    return metal.product(*arguments)


def expand(*arguments):
    return metal.expand(*arguments)


def look_up(*arguments):
    return metal.look_up(*arguments)


def launch(source, name, *arguments, **options):
    """The arguments, afterwards."""
    getattr(torch.mps.compile_shader(source), name)(*arguments, **options)
    return arguments


def launch_with_host_tensor(source, name, result, values):
    return launch(source, name, result, torch.tensor(values, dtype=torch.float64))


def kernels_of(source):
    return dir(torch.mps.compile_shader(source))


def cost_of_product(*arguments):
    """The shader's launches and bytes, and the launches of the whole device."""
    from anydevice_simulator import native, shaders

    def counts():
        return torch.tensor([shaders.totals["launches"], shaders.totals["bytes"], native.ops.launches()])

    before = counts()
    metal.product(*arguments)
    return (counts() - before).tolist()


def at_the_end_of_a_huge_matrix(inputs, encoding, parts, times):
    """Each kernel's answer for the last rows of a matrix with `times` the rows. The rest is never touched."""
    axis, rows = int(encoding.family in ("gptq", "awq")), encoding.rows
    huge = dataclasses.replace(encoding, rows=rows * times)
    tall = {role: _ending_with(part, axis, times) for role, part in parts.items()}
    answers = [
        metal.product(inputs, huge, tall, None, None)[:, -rows:].clone(),
        metal.expand(huge, tall, slice(huge.rows - rows, huge.rows), inputs.dtype),
        metal.look_up(huge, tall, torch.arange(huge.rows - rows, huge.rows, device="mps"), inputs.dtype),
    ]
    del tall
    stack = {role: _ending_with(part[None], 0, times) for role, part in parts.items()}
    last = torch.full((len(inputs),), times - 1, device="mps")
    return [*answers, metal.product(inputs, encoding, stack, None, last)]


def _ending_with(part, axis, times):
    length = part.shape[axis]
    whole = part.new_empty(*part.shape[:axis], length * times, *part.shape[axis + 1 :])
    whole.narrow(axis, -length, length).copy_(part)
    return whole


@contextlib.contextmanager
def _planted(right, wrong):
    def spoilt(*arguments):
        assert original(*arguments).count(right) == 1
        return original(*arguments).replace(right, wrong)

    original = metal.source
    uncached = {"_library": metal._library.__wrapped__, "_kernel": metal._kernel.__wrapped__}
    with mock.patch.multiple(metal, source=spoilt, **uncached):
        yield


def _on_device(tensor):
    whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()).to("mps")
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _send(message, pipe):
    pickle.dump(message, pipe)
    pipe.flush()


def _answer(name, arguments, options):
    """The option `fault` replaces some of our source, and those of `Running` say how launches are run."""
    from anydevice_simulator import shaders

    running = {field: options.pop(field) for field in vars(shaders.running) if field in options}
    fault = options.pop("fault", None)
    with (
        mock.patch.object(shaders, "running", shaders.Running(**running)),
        _planted(*fault) if fault else contextlib.nullcontext(),
    ):
        result = globals()[name](*tree_map_only(torch.Tensor, _on_device, arguments), **options)
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, result)


if __name__ == "__main__":
    while sys.stdin.buffer.peek():
        try:
            _send(_answer(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
        except Exception as error:
            _send(error, sys.stdout.buffer)
