"""Turns the bits of words into numbers."""

import triton
import triton.language as tl


@triton.jit
def integers(words: tl.tensor, shift: tl.tensor, BITS: tl.constexpr, zero: tl.tensor) -> tl.tensor:
    """The fields at `shift`, less `zero`. Under the right exponent a field is a float where it lies."""
    within = shift % 16
    exponent = (150 - within) << 23
    field = (words >> (shift - within)) & (((1 << BITS) - 1) << within)
    return (field | exponent).to(tl.float32, bitcast=True) - (exponent.to(tl.float32, bitcast=True) + zero)


@triton.jit
def signed_bytes(words: tl.tensor, shift: tl.tensor, zero: tl.tensor) -> tl.tensor:
    return integers(words ^ (0x80808080 - (1 << 32)), shift, 8, zero + 128)


@triton.jit
def half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _widened(top: tl.tensor, BITS: tl.constexpr, EXPONENT: tl.constexpr, BIAS: tl.constexpr) -> tl.tensor:
    """The small float in a word's top bits. Its subnormal numbers pass through those of float32."""
    MAGNITUDE: tl.constexpr = ((1 << (BITS - 1)) - 1) << (24 + EXPONENT - BITS)
    bits = (top >> (8 - EXPONENT)) & (MAGNITUDE - (1 << 31))
    return bits.to(tl.float32, bitcast=True) * 2.0 ** (127 - BIAS)


@triton.jit
def floats(words: tl.tensor, shift: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """The small floats at `shift`. Most cards have no instruction for them."""
    byte = (words >> shift) & 255
    if KIND == "e2m1":
        values = _widened(words << (28 - shift), 4, 2, 1)
    elif KIND == "e8m0":
        values = tl.maximum(byte << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif KIND == "float8_e5m2":
        values = half(byte << 8)
    elif KIND == "float8_e4m3fn":
        values = _widened(words << (24 - shift), 8, 4, 7)
        values = tl.where(tl.abs(values) > 448, float("nan"), values)
    elif KIND == "float8_e4m3fnuz":
        values = tl.where(byte == 128, float("nan"), _widened(words << (24 - shift), 8, 4, 8))
    else:
        tl.static_assert(KIND == "float8_e5m2fnuz")
        values = tl.where(byte == 128, float("nan"), _widened(words << (24 - shift), 8, 5, 16))
    return values
