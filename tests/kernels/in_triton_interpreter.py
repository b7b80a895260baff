"""The Triton source that ships, in Triton's interpreter. test_triton.py runs this with TRITON_INTERPRET=1."""

import dataclasses
import importlib.util
import math
import shutil
import sys
import tempfile
from pathlib import Path

import numpy
import pytest
import torch
from samples import FLOAT8, VARIANTS, sample
from triton.runtime.errors import InterpreterError
from triton_bounds import Watch

from hf_anydevice.kernels import triton as shipped
from hf_anydevice.kernels.encoding import Encoding
from hf_anydevice.kernels.triton._plan import Tiling

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# One of each format's function, and of each way to find a scale or a zero point.
DISTINCT = (
    *("mlx4", "compressed4-zeros", "compressed4-reordered", "fp8-small-blocks", "gptq4", "gptq8-reordered"),
    *("awq", "nf4", "nf4-packed-scales", "q4_0", "q8_0", "q4_k", "q5_k", "q6_k"),
)


@pytest.fixture(autouse=True)
def watch(monkeypatch):
    torch.manual_seed(0)
    return Watch(monkeypatch)


def assert_near(found, expected, size, dtype):
    """Within float32's rounding of terms of this size, and one step of `dtype`: the interpreter truncates."""
    assert (found.shape, found.dtype) == (expected.shape, dtype)
    limits = torch.finfo(dtype)
    allowed = 3e-7 * size + limits.eps * (expected.abs() + limits.smallest_normal)
    assert ((found.double() - expected).abs() <= allowed).all(), "the numbers are wrong"


def check_product(matrix, dtype, count=1, has_bias=False, experts=None, kernels=shipped, **options):
    encoding, values = matrix.encoding, matrix.values.double()
    assert kernels.serves(encoding, matrix.parts)
    inputs = torch.randn(count if experts is None else len(experts), encoding.columns).to(dtype)
    bias = torch.randn(values.shape[:-1]).to(dtype) if has_bias else None
    found = kernels.product(inputs, encoding, matrix.parts, bias, experts, **options)
    chosen = ... if experts is None else experts.long()
    terms = values[chosen] * inputs.double()[:, None]
    expected = terms.sum(-1) + (bias.double()[chosen] if has_bias else 0)
    assert_near(found, expected, terms.abs().sum(-1) + has_bias, dtype)


def check_expand(matrix, rows, dtype, kernels=shipped):
    found, expected = kernels.expand(matrix.encoding, matrix.parts, rows, dtype), matrix.values[rows].double()
    assert_near(found, expected, expected.abs().max(), dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", VARIANTS)
def test_product(name, dtype):
    """Each type meets one kind of call: long and odd rows, chosen experts, or sizes that need no clamp."""
    kind = (list(VARIANTS).index(name) + DTYPES.index(dtype)) % 3
    if kind == 0:
        check_product(sample(name, 5, 2101), dtype, count=2, has_bias=True)
    elif kind == 1:
        experts = torch.tensor([2, 0, 2], dtype=torch.int32 if dtype == torch.float16 else torch.int64)
        check_product(sample(name, 3, 131, experts=3), dtype, has_bias=True, experts=experts)
    else:
        check_product(sample(name, 128 if "gptq" in name or "awq" in name else 12, 512), dtype)


@pytest.mark.parametrize("name", VARIANTS)
def test_expand_and_look_up(name):
    first, second, third = numpy.roll(DTYPES, list(VARIANTS).index(name))
    matrix = sample(name, 133, 301, experts=2).of_expert(1)
    assert shipped.serves(matrix.encoding, matrix.parts)
    check_expand(matrix, slice(127, 1000), first)
    check_expand(matrix, torch.tensor([132, 0, 69, 69]), second)
    check_expand(sample(name, 2, 1 if "reordered" in name else 4200), slice(0, 1), third)


@pytest.mark.parametrize("name", DISTINCT)
def test_several_tiles_by_expert_as_for_a_warp_of_64(name, monkeypatch):
    monkeypatch.setattr(shipped, "_warp_size", lambda: 64)
    rows = 75 if "gptq" in name or "awq" in name else 10
    check_product(sample(name, rows, 512, experts=2), torch.float32, experts=torch.tensor([1, 0]))


@pytest.mark.parametrize(
    ("name", "tiling"), [("q6_k", Tiling(8, 32)), ("gptq4", Tiling(2, 4, 16)), ("awq", Tiling(8, 16, 2))]
)
def test_other_tilings(name, tiling):
    check_product(sample(name, 37, 1100), torch.float32, tiling=tiling)


@pytest.mark.parametrize("table", FLOAT8)
def test_every_pattern_of_float8(table):
    codes = torch.arange(256, dtype=torch.uint8)[None]
    encoding = Encoding("scaled", 1, 256, 8, (1, 256), table)
    found = shipped.expand(encoding, {"codes": codes}, slice(0, 1), torch.float32)
    torch.testing.assert_close(
        found, codes.view(getattr(torch, table)).float(), rtol=0, atol=0, equal_nan=True
    )


def test_every_power_of_two_as_a_scale():
    scales, ones = (
        torch.arange(255, dtype=torch.uint8)[None],
        torch.full((1, 255 * 16), 0x22, dtype=torch.uint8),
    )
    encoding = Encoding("scaled", 1, 255 * 32, 4, (1, 32), "e2m1", "e8m0")
    found = shipped.expand(encoding, {"codes": ones, "scales": scales}, slice(0, 1), torch.float32)
    assert torch.equal(found[:, ::32], scales.view(torch.float8_e8m0fnu).float())


@pytest.mark.parametrize(
    "name", ["mlx4", "mlx8", "gptq4", "awq", "nf4", "mxfp4", "fp8-blocks", "q4_0", "q4_k"]
)
def test_one_launch_loads_each_byte_of_codes_once(name, watch):
    """The threads that share a GGUF block each load its header, from one line of the cache."""
    matrix = sample(name, 64 if name in ("gptq4", "awq") else 4, 2048)
    check_product(matrix, torch.bfloat16, has_bias=True)
    counts = watch.loads_of_each_byte(matrix.parts["codes"])
    assert watch.launches == 1
    assert ((counts.reshape(-1, 144)[:, 16:] if name == "q4_k" else counts) == 1).all()


def test_numbers_that_name_nothing_read_nothing():
    stack = sample("mlx4", 4, 64, experts=2)
    found = shipped.product(torch.ones(3, 64), stack.encoding, stack.parts, None, torch.tensor([2, 1, -1]))
    assert found.any(1).tolist() == [False, True, False]
    numbers = torch.tensor([-1, 3, 4, 2**32])
    found = shipped.expand(stack.encoding, stack.of_expert(1).parts, numbers, torch.float32)
    assert found.isnan().sum(1).tolist() == [64, 0, 64, 64]


def test_nothing_to_do_launches_nothing(watch):
    matrix = sample("q4_0", 4, 64)
    assert shipped.product(torch.ones(0, 64), matrix.encoding, matrix.parts, None, None).shape == (0, 4)
    assert shipped.expand(matrix.encoding, matrix.parts, slice(4, 4), torch.float16).shape == (0, 64)
    assert not watch.launches


def test_calls_that_would_be_misread_are_refused():
    form, parts, _ = sample("mlx4", 4, 64)
    inputs, encoding = torch.ones(2, 64), form.encoding()
    for match, (given, bias, experts) in {
        "rows of 64": (inputs[:, :32], None, None),
        "contiguous": (torch.ones(64, 2).T, None, None),
        "bias must hold 4": (inputs, torch.ones(3), None),
        "experts must be 2": (inputs, None, torch.tensor([0])),
    }.items():
        with pytest.raises(ValueError, match=match):
            shipped.product(given, encoding, parts, bias, experts)
    with pytest.raises(ValueError, match="neighbours"):
        shipped.expand(encoding, parts, slice(0, 4, 2), torch.float32)


@pytest.mark.parametrize("name", DISTINCT)
def test_parts_that_would_be_misread_are_not_served(name):
    form, parts, _ = sample(name, 16, 256)
    encoding = form.encoding()
    assert not shipped.serves(encoding, parts | {"order": torch.arange(256)})
    assert not shipped.serves(dataclasses.replace(encoding, rows=32), parts)
    for role, part in parts.items():
        strided = torch.stack([part, part], -1)[..., 0]
        for other in (part.flatten()[1:], part.double(), *[strided] * (part.numel() > 1)):
            assert not shipped.serves(encoding, parts | {role: other}), role
    if (codes := parts["codes"]).dtype == torch.uint8:
        shifted = codes.new_empty(codes.numel() + 1)[1:].view(codes.shape)
        assert not shipped.serves(encoding, parts | {"codes": shifted})


def test_other_widths_are_not_served():
    parts = {"codes": torch.zeros(4, 6, dtype=torch.int32), "scales": torch.ones(4, 1)}
    assert not shipped.serves(Encoding("scaled", 4, 64, 3, (1, 64)), parts)


def at_the_end(part, axis, factor):
    """A tensor that is `factor` times as long on this axis and ends with `part`. The rest takes no memory."""
    shape = list(part.shape)
    shape[axis] *= factor
    with tempfile.TemporaryFile() as file:
        memory = numpy.memmap(file, numpy.uint8, "w+", shape=math.prod(shape) * part.element_size())
    whole = torch.from_numpy(memory).view(part.dtype).view(shape)
    whole.narrow(axis, shape[axis] - part.shape[axis], part.shape[axis]).copy_(part)
    return whole


def made_tall(matrix, factor):
    axis = -1 if matrix.encoding.family in ("gptq", "awq") else 0
    parts = {
        role: part if role in ("groups", "scale_table", "scale_offset") else at_the_end(part, axis, factor)
        for role, part in matrix.parts.items()
    }
    return dataclasses.replace(matrix.encoding, rows=matrix.encoding.rows * factor), parts


def check_tall(name, watch, kernels=shipped):
    """2^35 values, so that even the number of a word of codes is past 2^31."""
    matrix, inputs = sample(name, 64, 512), torch.randn(1, 512)
    encoding, parts = made_tall(matrix, 2**20)
    assert kernels.serves(encoding, parts) and parts["codes"].nbytes > 4 * 2**31
    found = kernels.expand(encoding, parts, slice(encoding.rows - 2, encoding.rows), torch.float32)
    assert_near(found, matrix.values[-2:].double(), 1, torch.float32)
    watch.last_programs = 1
    found, terms = kernels.product(inputs, encoding, parts, None, None), matrix.values.double() * inputs
    assert_near(found[0, -1], terms[-1].sum(), terms[-1].abs().sum(), torch.float32)


@pytest.mark.parametrize("name", DISTINCT)
def test_a_matrix_past_32_bit_offsets(name, watch):
    check_tall(name, watch)


@pytest.mark.parametrize("name", DISTINCT)
def test_a_stack_past_32_bit_offsets(name):
    matrix, inputs = sample(name, 8, 512, experts=1), torch.randn(1, 512)
    parts = {role: at_the_end(part, 0, 2**23) for role, part in matrix.parts.items()}
    bias = at_the_end(torch.ones(1, 8), 0, 2**23)
    found = shipped.product(
        inputs, matrix.encoding, parts, bias, torch.tensor([2**23 - 1], dtype=torch.int32)
    )
    terms = matrix.values.double() * inputs
    assert_near(found, terms.sum(-1) + 1, terms.abs().sum(-1), torch.float32)


def test_a_result_past_32_bit_offsets(watch):
    matrix, watch.last_programs = sample("q4_0", 64, 512), 1
    found = shipped.expand(*made_tall(matrix, 2**16 + 1), slice(None), torch.float16)
    assert found.numel() > 2**31
    assert_near(found[-1], matrix.values[-1].double(), 1, torch.float16)


def _odd_product(name):
    return lambda kernels, _: check_product(sample(name, 5, 2101), torch.float32, kernels=kernels)


# The file, its text, what replaces that, the check, and what the check must then say.
FAULTS = {
    "shift": ("_formats.py", "(scale >> 2) & 48", "(scale >> 3) & 48", _odd_product("q4_k"), "wrong"),
    "read_past_a_row": (
        "_skeleton.py",
        "tl.minimum(run, (COLUMNS - 1) // RUN)[None",
        "tl.minimum(run, COLUMNS // RUN)[None",
        _odd_product("mlx4"),
        "OutOfBounds",
    ),
    "read_past_the_rows": (
        "_tiles.py",
        "index, COUNT - 1)",
        "index, COUNT)",
        _odd_product("q8_0"),
        "OutOfBounds",
    ),
    "write_past_the_end": (
        "_skeleton.py",
        "output < ROWS",
        "output <= ROWS",
        _odd_product("q4_0"),
        "OutOfBounds",
    ),
    # Triton places the barriers itself. Without one, a sum would lack the other warps' shares.
    "sum_of_one_warp": (
        "_skeleton.py",
        "tl.reshape(sums,",
        "tl.reshape(tl.where(thread[None, :] < 32, sums, 0.0),",
        _odd_product("mlx4"),
        "wrong",
    ),
    "offsets_of_32_bits": (
        "_skeleton.py",
        "tl.zeros((), tl.int64)",
        "tl.zeros((), tl.int32)",
        lambda kernels, watch: check_tall("mlx4", watch, kernels),
        "wrong",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, tmp_path, monkeypatch, watch):
    file, text, replacement, check, complaint = FAULTS[fault]
    check(shipped, watch)
    folder = shutil.copytree(Path(shipped.__file__).parent, tmp_path / fault)
    source = (folder / file).read_text()
    assert text in source
    (folder / file).write_text(source.replace(text, replacement))
    spec = importlib.util.spec_from_file_location(f"hf_anydevice.kernels.{fault}", folder / "__init__.py")
    monkeypatch.setitem(sys.modules, spec.name, faulty := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(faulty)
    watch.last_programs = None
    with pytest.raises((AssertionError, InterpreterError), match=complaint):
        check(faulty, watch)
