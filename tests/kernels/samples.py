"""Random packed matrices in every format that the kernels read, with the values that its own library gives.

No reference here calls `Format.expand`. mlx and auto-round are used if they are installed, as they are by
`tox -e kernels`, and a few plain lines stand in for them otherwise.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from typing import NamedTuple

import numpy
import torch

from hf_anydevice.memory.packed.formats import Awq, Floats, Format, Gptq, Scaled

FLOAT8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")


class Sample(NamedTuple):
    form: Format
    # With the types in which Matrix hands them out: float8 as uint8, and uint32 as int32.
    parts: dict[str, torch.Tensor]
    # float32, (rows, columns) or (experts, rows, columns).
    values: torch.Tensor

    @property
    def encoding(self):
        return self.form.encoding()

    def of_expert(self, expert):
        parts = {role: part[expert] for role, part in self.parts.items()}
        return Sample(self.form, parts, self.values[expert])


class Variant(NamedTuple):
    make: Callable[[int, int], Sample]
    # The format can only hold multiples of these.
    column_step: int = 1
    row_step: int = 1


def sample(name, rows, columns, experts=None, seed=0):
    """A matrix on the CPU, or a stack. Each side is rounded up to the next that the format can hold."""
    make, column_step, row_step = VARIANTS[name]
    rows, columns = rows + -rows % row_step, columns + -columns % column_step
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        each = [make(rows, columns) for _ in range(experts or 1)]
    if experts is None:
        return each[0]
    parts = {role: torch.stack([one.parts[role] for one in each]) for role in each[0].parts}
    return Sample(each[0].form, parts, torch.stack([one.values for one in each]))


def _bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def _words(*shape):
    return _bytes(*shape[:-1], 4 * shape[-1]).view(torch.int32)


def _scales(shape, dtype, typical):
    """Of either sign, as MLX and llama.cpp write them."""
    return (typical * (0.5 + torch.rand(shape)) * (1 - 2 * torch.randint(2, shape))).to(dtype)


def _float8(shape, table):
    """Any finite pattern, subnormal numbers included."""
    finite = torch.arange(256, dtype=torch.uint8)
    finite = finite[finite.view(getattr(torch, table)).float().isfinite()]
    return finite[torch.randint(len(finite), shape)]


def _exponents(shape, typical):
    return (torch.randint(-2, 2, shape) + 127 + round(math.log2(typical))).to(torch.uint8)


def _cut(words, bits):
    """Each word of the last dimension as its codes, the lowest first."""
    return (words[..., None] >> torch.arange(0, 32, bits) & 2**bits - 1).flatten(-2)


def _join(codes, bits):
    words = (codes.unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1)
    return words.to(torch.int32)


def _by_mlx(parts, **options):
    import mlx.core as mx

    arrays = {
        role: mx.array((part.float() if part.is_floating_point() else part).numpy())
        for role, part in parts.items()
    }
    codes = arrays["codes"].view(mx.uint32)
    values = mx.dequantize(codes, arrays["scales"], arrays.get("offsets"), dtype=mx.float32, **options)
    return torch.from_numpy(numpy.array(values))


def _mlx_affine(rows, columns, bits, size, dtype):
    scales = _scales((rows, columns // size), dtype, 2.0**-bits)
    offsets = (scales * -(2**bits) * (0.3 + 0.4 * torch.rand(scales.shape))).to(dtype)
    parts = {"codes": _words(rows, columns * bits // 32), "scales": scales, "offsets": offsets}
    if find_spec("mlx"):
        values = _by_mlx(parts, group_size=size, bits=bits)
    else:
        group = torch.arange(columns) // size
        values = _cut(parts["codes"], bits) * scales.float()[:, group] + offsets.float()[:, group]
    return Sample(Scaled(rows, columns, bits, (1, size)), parts, values)


def _mlx_floats(rows, columns, mode):
    bits, size = {"mxfp4": (4, 32), "mxfp8": (8, 32), "nvfp4": (4, 16)}[mode]
    grid = rows, columns // size
    if mode == "nvfp4":
        scale_table, scales = "float8_e4m3fn", torch.randint(1, 48, grid, dtype=torch.uint8)
        factors = scales.view(torch.float8_e4m3fn).float()
    else:
        scale_table, scales = "e8m0", _exponents(grid, 1 / 8 if bits == 4 else 1 / 256)
        factors = 2 ** (scales.float() - 127)
    if bits == 8:
        table, codes = "float8_e4m3fn", _float8((rows, columns), "float8_e4m3fn").view(torch.int32)
        numbers = codes.view(torch.float8_e4m3fn).float()
    else:
        table, codes = "e2m1", _words(rows, columns // 8)
        sign, exponent, fraction = _cut(codes, 4) >> 3, _cut(codes, 4) >> 1 & 3, _cut(codes, 4) % 2 / 2
        numbers = (1 - 2 * sign) * torch.where(exponent > 0, (1 + fraction) * 2.0 ** (exponent - 1), fraction)
    parts = {"codes": codes, "scales": scales}
    plain = numbers * factors.repeat_interleave(size, 1)
    values = _by_mlx(parts, group_size=size, bits=bits, mode=mode) if find_spec("mlx") else plain
    return Sample(Scaled(rows, columns, bits, (1, size), table, scale_table), parts, values)


def _compressed(
    rows, columns, bits, strategy, size=None, codes="packed", is_symmetric=True, dtype=torch.bfloat16
):
    """`codes` is "packed", "int8" or a type of float8."""
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
    from compressed_tensors.quantization import QuantizationArgs
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    block = {"tensor": (rows, columns), "channel": (1, columns), "group": (1, size), "block": size}[strategy]
    grid = (1,) if strategy == "tensor" else (math.ceil(rows / block[0]), math.ceil(columns / block[1]))
    draw = partial(torch.randint, -(2 ** (bits - 1)), 2 ** (bits - 1), dtype=torch.int8)
    is_packed, is_float = codes == "packed", codes in FLOAT8
    stored = _float8((rows, columns), codes) if is_float else draw((rows, columns))
    numbers = stored.view(getattr(torch, codes)) if is_float else stored
    parts = {
        "codes": pack_to_int32(stored, bits).contiguous() if is_packed else stored,
        "scales": _scales(grid, dtype, 2.0**-bits),
    }
    zero, zeros = 2 ** (bits - 1) * is_packed, None if is_symmetric else draw(grid)
    if zeros is not None and is_packed and strategy in ("channel", "group"):
        zero, parts["zeros"] = 0, pack_to_int32(zeros, bits, packed_dim=0).contiguous()
    elif zeros is not None:
        parts["zeros"] = zeros
    options = {"group": {"group_size": size}, "block": {"block_structure": size}}.get(strategy, {})
    settings = QuantizationArgs(num_bits=bits, strategy=strategy, symmetric=is_symmetric, **options)
    values = dequantize(numbers.float(), parts["scales"].float(), zeros, settings)
    form = Scaled(rows, columns, bits, block, None if is_packed else codes, zero=zero)
    return Sample(form, parts, values)


def _compressed_reordered(rows, columns):
    """compressed-tensors has dropped act-order, so the columns of an ordered matrix are shuffled."""
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

    form, parts, values = _compressed(rows, columns, 4, "group", 32, is_symmetric=False)
    order = torch.randperm(columns)
    codes = pack_to_int32(unpack_from_int32(parts["codes"], 4, values.shape)[:, order], 4).contiguous()
    return Sample(form, parts | {"codes": codes, "groups": (order // 32).int()}, values[:, order])


def _gptq(rows, columns, bits, size, zero_bias=1, table=None, wraps=False):
    """`table` is "ordered" or "shuffled". If it `wraps`, a zero point of 0 is stored as all ones."""
    size = size or columns
    count = math.ceil(columns / size)
    zeros = torch.randint(0 if wraps else zero_bias, 2**bits, (count, rows))
    parts = {
        "codes": _words(columns * bits // 32, rows),
        "zeros": _join((zeros - zero_bias) % 2**bits, bits),
        "scales": _scales((count, rows), torch.float16, 2.0**-bits),
    }
    groups = (torch.randperm(columns) if table == "shuffled" else torch.arange(columns)) // size
    if table:
        parts["groups"] = groups.int()
    # auto-round does not wrap a zero point, as AutoGPTQ does.
    if find_spec("auto_round") and not wraps:
        from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

        layer = (qlinear_torch_zp if zero_bias else qlinear_torch).QuantLinear(
            bits, size, columns, rows, False
        )
        layer.qweight, layer.qzeros, layer.scales = parts["codes"], parts["zeros"], parts["scales"].float()
        layer.g_idx = groups
        values = layer(torch.eye(columns)).T
    else:
        values = (_cut(parts["codes"].T, bits) - zeros[groups].T) * parts["scales"].float()[groups].T
    form = Gptq(rows, columns, bits, size, zero_bias, table == "shuffled")
    return Sample(form, parts, values.contiguous())


def _awq(rows, columns, size):
    codes, zeros = _words(columns, rows // 8), _words(columns // size, rows // 8)
    scales = _scales((columns // size, rows), torch.float16, 1 / 16)
    if find_spec("auto_round"):
        from auto_round.export.export_to_awq.utils import dequantize_gemm

        values = dequantize_gemm(codes, zeros, scales.float(), 4, size)
    else:
        group = torch.arange(columns) // size
        place = (torch.arange(0, rows, 8)[:, None] + torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])).flatten()
        values = (_cut(codes, 4) - _cut(zeros, 4)[group])[:, place] * scales.float()[group]
    parts = {"codes": codes, "zeros": zeros, "scales": scales}
    return Sample(Awq(rows, columns, size), parts, values.T.contiguous())


def _ggml(rows, columns, name, halves, typical):
    """gguf cannot make the K types, so a block is random but for its float16 fields, at `halves`."""
    import gguf

    from hf_anydevice.memory.packed.ggml import Ggml

    kind = gguf.GGMLQuantizationType[name]
    count, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = _bytes(rows, columns // count, size)
    for start in halves:
        blocks[..., start : start + 2] = _scales((*blocks.shape[:2], 1), torch.float16, typical).view(
            torch.uint8
        )
    codes = blocks.flatten(1)
    values = torch.from_numpy(gguf.dequantize(codes.numpy(), kind))
    return Sample(Ggml(rows, columns, int(kind)), {"codes": codes}, values)


def _nf4(rows, columns, has_packed_scales):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    from hf_anydevice.memory.packed.four_bits import FourBits

    matrix = torch.randn(rows * columns) * (0.1 + torch.rand(rows)).repeat_interleave(columns) / 4
    codes, state = quantize_4bit(
        matrix, blocksize=64, compress_statistics=has_packed_scales, quant_type="nf4"
    )
    parts = {"codes": codes, "scales": state.absmax}
    if has_packed_scales:
        nested = state.state2
        parts |= {"scale_scales": nested.absmax, "scale_table": nested.code, "scale_offset": state.offset}
    parts = {role: part.flatten().clone() for role, part in parts.items()}
    values = dequantize_4bit(codes, state).reshape(rows, columns)
    return Sample(FourBits(rows, columns, "nf4", has_packed_scales), parts, values)


def _mxfp4(rows, columns):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    codes, scales = _bytes(rows, columns // 32, 16), _exponents((rows, columns // 32), 1 / 8)
    values = convert_moe_packed_tensors(codes[None], scales[None], dtype=torch.float32)[0].T.contiguous()
    return Sample(
        Scaled(rows, columns, 4, (1, 32), "e2m1", "e8m0"), {"codes": codes, "scales": scales}, values
    )


@cache
def _fp8_expander():
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return Fp8Dequantize(None)


def _fp8(rows, columns, block, table="float8_e4m3fn", scale_table=None):
    """transformers wants whole blocks, so its matrix is larger, and is cut. No block means one scale."""
    height, width = block or (rows, columns)
    grid = math.ceil(rows / height), math.ceil(columns / width)
    if table == "e2m1":
        bits, largest = 4, 6
        codes = whole = _bytes(grid[0] * height, grid[1] * width // 2).view(torch.int8)
    else:
        bits, largest = 8, torch.finfo(getattr(torch, table)).max
        codes = _float8((grid[0] * height, grid[1] * width), table)
        whole = codes.view(getattr(torch, table))
    scales = _exponents(grid, 1 / largest) if scale_table else _scales(grid, torch.float32, 1 / largest)
    values = _fp8_expander()._dequantize_one(whole, scales, torch.float32)[:rows, :columns].contiguous()
    codes = codes[:rows, : columns * bits // 8].contiguous()
    parts = {"codes": codes, "scales": scales if block else scales.reshape(())}
    return Sample(Scaled(rows, columns, bits, (height, width), table, scale_table), parts, values)


def _plain_float8(rows, columns, table):
    """With no scale the numbers are kept small, so that a sum of them fits float16."""
    codes = (torch.randn(rows, columns) * 10 ** -(3 * torch.rand(rows, columns))).to(getattr(torch, table))
    return Sample(Floats(rows, columns, table), {"codes": codes.view(torch.uint8)}, codes.float())


def _variant(make, column_step=1, row_step=1, /, **options):
    return Variant(partial(make, **options), column_step, row_step)


VARIANTS = {
    "mlx4": _variant(_mlx_affine, 64, bits=4, size=64, dtype=torch.bfloat16),
    "mlx4-32": _variant(_mlx_affine, 32, bits=4, size=32, dtype=torch.float32),
    "mlx8": _variant(_mlx_affine, 128, bits=8, size=128, dtype=torch.float16),
    "mlx-mxfp4": _variant(_mlx_floats, 32, mode="mxfp4"),
    "mlx-mxfp8": _variant(_mlx_floats, 32, mode="mxfp8"),
    "mlx-nvfp4": _variant(_mlx_floats, 32, mode="nvfp4"),
    "compressed4": _variant(_compressed, 128, bits=4, strategy="group", size=128),
    "compressed4-zeros": _variant(_compressed, 32, bits=4, strategy="group", size=32, is_symmetric=False),
    "compressed4-channel": _variant(_compressed, bits=4, strategy="channel", dtype=torch.float16),
    "compressed4-tensor-zeros": _variant(_compressed, bits=4, strategy="tensor", is_symmetric=False),
    "compressed4-reordered": _variant(_compressed_reordered, 32),
    "compressed8": _variant(_compressed, 64, bits=8, strategy="group", size=64),
    "compressed8-channel-zeros": _variant(_compressed, bits=8, strategy="channel", is_symmetric=False),
    "compressed-int8": _variant(_compressed, bits=8, strategy="channel", codes="int8"),
    "compressed-int8-zeros": _variant(
        _compressed, bits=8, strategy="channel", codes="int8", is_symmetric=False
    ),
    "compressed-fp8": _variant(_compressed, bits=8, strategy="channel", codes="float8_e4m3fn"),
    "gptq4": _variant(_gptq, 8, 8, bits=4, size=128),
    "gptq4-table": _variant(_gptq, 8, 8, bits=4, size=32, table="ordered"),
    "gptq4-reordered": _variant(_gptq, 8, 8, bits=4, size=32, table="shuffled"),
    "gptq4-wrapping": _variant(_gptq, 8, 8, bits=4, size=64, wraps=True),
    "gptq4-v2-channel": _variant(_gptq, 8, 8, bits=4, size=None, zero_bias=0),
    "gptq8": _variant(_gptq, 4, 4, bits=8, size=64),
    "gptq8-reordered": _variant(_gptq, 4, 4, bits=8, size=64, table="shuffled"),
    "awq": _variant(_awq, 128, 8, size=128),
    "awq-32": _variant(_awq, 32, 8, size=32),
    "q4_0": _variant(_ggml, 32, name="Q4_0", halves=[0], typical=1 / 16),
    "q8_0": _variant(_ggml, 32, name="Q8_0", halves=[0], typical=1 / 256),
    "q4_k": _variant(_ggml, 256, name="Q4_K", halves=[0, 2], typical=1 / 1024),
    "q5_k": _variant(_ggml, 256, name="Q5_K", halves=[0, 2], typical=1 / 2048),
    "q6_k": _variant(_ggml, 256, name="Q6_K", halves=[208], typical=1 / 4096),
    "nf4": _variant(_nf4, 2, has_packed_scales=False),
    "nf4-packed-scales": _variant(_nf4, 2, has_packed_scales=True),
    "mxfp4": _variant(_mxfp4, 32),
    "fp8-blocks": _variant(_fp8, block=(128, 128)),
    "fp8-small-blocks": _variant(_fp8, block=(8, 32), scale_table="e8m0"),
    "fp8-tensor": _variant(_fp8, block=None, table="float8_e5m2"),
    "fp8-fnuz": _variant(_fp8, block=(32, 64), table="float8_e4m3fnuz"),
    "fp4-pairs": _variant(_fp8, 32, block=(1, 32), table="e2m1", scale_table="e8m0"),
    **{table: _variant(_plain_float8, table=table) for table in FLOAT8},
}
