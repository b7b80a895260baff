"""The Metal source that ships, run as C++ on the simulated Mac. Apple's compiler has no part in this."""

import dataclasses
import itertools

import pytest
import torch
from samples import FLOAT8, VARIANTS, sample
from simulated_mac import Mac

from hf_anydevice.kernels import metal
from hf_anydevice.kernels.encoding import Encoding

pytestmark = pytest.mark.skipif(
    not hasattr(torch.mps, "compile_shader"), reason="torch has no compile_shader"
)

F32, F16, BF16 = DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# Half a unit in the last place, and a little for the order of a sum.
ROUNDING = {F32: 2e-6, F16: 2**-11 + 2e-6, BF16: 2**-8 + 2e-6}
# Each takes half a second to compile, so `make test` has one for each path through the source.
QUICK = {
    "mlx4": BF16,
    "mlx8": F16,
    "mlx-nvfp4": F32,
    "compressed4-reordered": F16,
    "compressed4-channel": F32,
    "compressed-int8-zeros": BF16,
    "gptq4-table": F16,
    "gptq4-reordered": F32,
    "gptq8": BF16,
    "awq": F16,
    "q4_0": F32,
    "q8_0": F16,
    "q4_k": BF16,
    "q5_k": F32,
    "q6_k": F16,
    "nf4": F32,
    "nf4-packed-scales": BF16,
    "mxfp4": BF16,
    "fp8-blocks": BF16,
}
# These get a width that no run divides.
ODD = ("compressed4-channel", "nf4")


@pytest.fixture(scope="module")
def mac():
    yield (process := Mac())
    process.close()


def normal(*shape, dtype):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def assert_rounded(found, exact, dtype, size):
    """`size` is that of the terms that were summed."""
    assert (found.dtype, found.shape) == (dtype, exact.shape)
    allowed = ROUNDING[dtype] * exact.abs() + 1e-6 * size + 2**-24
    assert ((found - exact).abs() <= allowed).all(), "the values differ"


def assert_product(found, inputs, matrices, bias=0):
    """`matrices` is one, or one for each input."""
    terms = inputs.double()[:, None] * matrices.double()
    assert_rounded(found, terms.sum(-1) + bias, inputs.dtype, terms.abs().sum(-1))


def check_product(mac, one, dtype, tokens=5, **options):
    inputs, bias = normal(tokens, one.form.columns, dtype=dtype), normal(one.form.rows, dtype=dtype)
    found = mac.product(inputs, one.encoding, one.parts, bias, None, **options)
    assert_product(found, inputs, one.values, bias)


def check_expansion(mac, one, dtype, rows, **options):
    kernel = mac.expand if isinstance(rows, slice) else mac.look_up
    found = kernel(one.encoding, one.parts, rows, dtype, **options)
    assert_rounded(found, one.values[rows], dtype, one.values.abs().max())


def check_everything(mac, name, dtype, rows, columns, **options):
    one, stack = sample(name, rows, columns), sample(name, rows, columns, experts=3)
    rows, columns = one.values.shape
    inputs, biases, experts = (
        normal(3, columns, dtype=dtype),
        normal(3, rows, dtype=F32),
        torch.tensor([2, 0, 2]),
    )
    check_product(mac, one, dtype, **options)
    found = mac.product(inputs[:1], one.encoding, one.parts, None, None, **options)
    assert_product(found, inputs[:1], one.values)
    found = mac.product(inputs, stack.encoding, stack.parts, biases, experts, **options)
    assert_product(found, inputs, stack.values[experts], biases[experts])
    check_expansion(mac, one, dtype, slice(0, rows), **options)
    check_expansion(mac, stack.of_expert(1), dtype, slice(rows // 2, rows - rows // 4), **options)
    check_expansion(mac, one, dtype, torch.tensor([rows - 1, 0, rows // 2]), **options)


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize("name", QUICK)
def test_it_agrees_with_the_formats_own_library(mac, name, is_reversed):
    check_everything(mac, name, QUICK[name], 133, 601 if name in ODD else 592, is_reversed=is_reversed)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", VARIANTS)
def test_every_variant_in_every_type(mac, name, dtype):
    for is_reversed, shape in itertools.product([False, True], [(1, 1), (37, 301), (133, 1104)]):
        check_everything(mac, name, dtype, *shape, is_reversed=is_reversed)


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_no_variant_leaves_its_buffers(mac, name):
    for is_reversed, shape in [(False, (3, 67)), (True, (37, 592))]:
        check_everything(mac, name, QUICK.get(name, F16), *shape, is_reversed=is_reversed, is_sanitized=True)


@pytest.mark.parametrize(
    "table", [FLOAT8[0], *(pytest.param(one, marks=pytest.mark.slow) for one in FLOAT8[1:])]
)
def test_every_pattern_of_float8(mac, table):
    codes = torch.arange(256, dtype=torch.uint8).view(2, 128)
    found = mac.expand(Encoding("scaled", 2, 128, 8, (2, 128), table), {"codes": codes}, slice(0, 2), F32)
    torch.testing.assert_close(
        found, codes.view(getattr(torch, table)).float(), rtol=0, atol=0, equal_nan=True
    )


def test_a_dense_layer_of_bitsandbytes_may_have_an_odd_width_and_other_blocks(mac):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    with torch.compiler.set_stance("force_eager"):  # bitsandbytes would compile its own functions
        codes, state = quantize_4bit(normal(7 * 75, dtype=F32), blocksize=128, quant_type="nf4")
        values = dequantize_4bit(codes, state).view(7, 75)
    encoding, inputs = Encoding("nf4", 7, 75, 4, (1, 128)), normal(2, 75, dtype=F32)
    found = mac.product(inputs, encoding, {"codes": codes, "scales": state.absmax}, None, None)
    assert_product(found, inputs, values)


@pytest.mark.slow
def test_gptq_with_odd_rows_and_a_table_in_int64(mac):
    whole = sample("gptq4-reordered", 40, 96)
    cut = {"codes": whole.parts["codes"][:, :37], "scales": whole.parts["scales"][:, :37]}
    parts = whole.parts | {role: part.contiguous() for role, part in cut.items()}
    parts["groups"] = parts["groups"].long()
    one = type(whole)(dataclasses.replace(whole.form, rows=37), parts, whole.values[:37])
    check_product(mac, one, F32, is_sanitized=True)
    check_expansion(mac, one, F32, slice(5, 37), is_sanitized=True)


@pytest.mark.slow
def test_codes_that_start_at_an_odd_address(mac):
    one = sample("mxfp4", 5, 64)
    codes = one.parts["codes"]
    one.parts["codes"] = torch.cat([codes.new_zeros(1), codes.flatten()])[1:].view(codes.shape)
    check_product(mac, one, F32, is_sanitized=True)


def test_experts_may_be_strided_int32_and_one_that_is_missing_gives_nan(mac):
    stack, inputs = sample("mlx4", 5, 64, experts=3), normal(3, 64, dtype=BF16)
    experts = torch.tensor([[0, 3], [0, 1], [0, -1]], dtype=torch.int32)[:, 1]
    found = mac.product(inputs, stack.encoding, stack.parts, None, experts)
    assert found[[0, 2]].isnan().all()
    assert_product(found[1:2], inputs[1:2], stack.values[1])


def test_a_number_that_is_no_row_gives_nan(mac):
    one = sample("mlx4", 5, 64)
    found = mac.look_up(one.encoding, one.parts, torch.tensor([-1, 5, 2**32 + 1, 4]), BF16)
    assert found[:3].isnan().all() and not found[3].isnan().any()


def test_no_inputs_and_no_rows(mac):
    one = sample("mlx4", 5, 64)
    assert mac.product(normal(0, 64, dtype=BF16), one.encoding, one.parts, None, None).shape == (0, 5)
    assert mac.expand(one.encoding, one.parts, slice(3, 3), BF16).shape == (0, 64)


def test_a_product_is_one_launch_that_is_given_each_part_once(mac):
    one, inputs, bias = sample("mlx4", 32, 64), normal(5, 64, dtype=BF16), normal(32, dtype=BF16)
    size = sum(tensor.nbytes for tensor in (*one.parts.values(), inputs, bias)) + 5 * 32 * 2
    assert mac.cost_of_product(inputs, one.encoding, one.parts, bias, None) == [1, size, 1]


def check_huge(mac, name, **options):
    """Past 2^32 values, and past 2^32 bytes too. Only the last threadgroups run."""
    one, dtype = sample(name, 128, 256), QUICK[name]
    one.parts.pop("groups", None)
    inputs, times = normal(1, 256, dtype=dtype), 2**32 // one.parts["codes"].nbytes + 2
    product, expanded, looked_up, by_expert = mac.at_the_end_of_a_huge_matrix(
        inputs, one.encoding, one.parts, times, is_reversed=True, most_groups=128, **options
    )
    for found in (product, by_expert):
        assert_product(found, inputs, one.values)
    for found in (expanded, looked_up):
        assert_rounded(found, one.values, dtype, one.values.abs().max())


@pytest.mark.parametrize("name", ["mlx4", "gptq4-table", "awq", "q6_k", "nf4"])
def test_offsets_have_64_bits(mac, name):
    check_huge(mac, name)


@pytest.mark.slow
def test_a_planted_offset_of_32_bits_is_caught(mac):
    with pytest.raises(AssertionError, match="the values differ"):
        check_huge(mac, "mlx4", fault=("ulong(row) * matrix.bytes_in_row", "row * matrix.bytes_in_row"))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("q4_k", "(own.y >> 2) & 48u", "(own.y >> 1) & 48u"),
        slow("mlx4", "word >> 16", "word >> 12"),
        slow("awq", "row % 2u * 16u", "row % 2u * 4u"),
        slow("gptq8", "(word >> shift) + ZERO", "word + ZERO"),
        slow("q4_0", "/ 16u * 4u)", "/ 16u * 3u)"),
        slow("q5_k", ">> uint4(eighth);", ">> uint4(eighth / 2u);"),
        slow("q6_k", "quarter * 2u", "quarter"),
        slow("nf4", "(first + i) ^ 1u", "first + i"),
        slow("mxfp4", "code << 23", "code << 22"),
    ],
)
def test_a_planted_shift_is_caught(mac, name, right, wrong):
    with pytest.raises(AssertionError, match="the values differ"):
        check_product(mac, sample(name, 9, 256), QUICK[name], fault=(right, wrong))


@pytest.mark.parametrize(
    ("name", "barrier"),
    [
        ("awq", "every share is read"),
        slow("awq", "every share is written"),
        slow("fp8-blocks", "the table is whole"),
    ],
)
def test_a_planted_missing_barrier_is_caught(mac, name, barrier):
    fault = (f"threadgroup_barrier(mem_flags::mem_threadgroup); // {barrier}", "")
    with pytest.raises(AssertionError, match="the values differ"):
        for is_reversed in (False, True):
            check_product(mac, sample(name, 9, 256), QUICK[name], fault=fault, is_reversed=is_reversed)


@pytest.mark.parametrize(
    "fault",
    [("min(row, matrix.rows - 1u)", "row"), slow(("min(token, tokens - 1u)", "token"))],
    ids=["rows", "inputs"],
)
def test_a_planted_read_past_the_end_is_caught_though_it_changes_no_value(mac, fault):
    with pytest.raises(RuntimeError, match="heap-buffer-overflow"):
        check_product(mac, sample("mlx4", 9, 64), BF16, fault=fault, is_sanitized=True)


def test_parts_that_a_kernel_would_misread_are_not_served():
    _, parts, _ = one = sample("mlx4", 8, 128)
    encoding, q4_k = one.encoding, sample("q4_k", 2, 256)
    shifted = torch.cat([torch.zeros(2, dtype=torch.uint8), q4_k.parts["codes"].flatten()])[2:].view(2, -1)
    assert metal.serves(encoding, parts) and metal.serves(q4_k.encoding, q4_k.parts)
    for change in (
        {"scales": parts["scales"][:4]},
        {"scales": parts["scales"].double()},
        {"codes": parts["codes"].T.contiguous().T},
        {"codes": torch.stack([parts["codes"]] * 2)},
        {"zeros": parts["scales"]},
        {"order": torch.arange(128)},
    ):
        assert not metal.serves(encoding, parts | change), change
    for change in ({"bits": 3}, {"rows": 9}, {"rows": 0}, {"codes": "e3m0"}, {"scales": "e8m0"}):
        assert not metal.serves(dataclasses.replace(encoding, **change), parts), change
    assert not metal.serves(q4_k.encoding, {"codes": shifted})


def test_arguments_that_a_kernel_would_misread_are_refused():
    stack, inputs = sample("mlx4", 8, 64, experts=2), torch.ones(2, 64)
    one = stack.of_expert(0)
    for words, arguments in {
        "rows of 64 values": (torch.ones(2, 32), one.parts, None, None),
        "contiguous": (torch.ones(64, 2).T, one.parts, None, None),
        "must hold 8 floats": (inputs, one.parts, torch.ones(7), None),
        "no expert is chosen": (inputs, stack.parts, None, None),
        "one for each input": (inputs, stack.parts, None, torch.tensor([0])),
        "not with torch.float64": (inputs.double(), one.parts, None, None),
        "no Metal kernel reads": (inputs, {}, None, None),
    }.items():
        with pytest.raises(ValueError, match=words):
            metal.product(arguments[0], one.encoding, *arguments[1:])
