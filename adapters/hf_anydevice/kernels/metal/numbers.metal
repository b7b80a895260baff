// Reads numbers and codes out of bytes.
//
// These files are compiled as one, after the settings that _source.py writes. They keep to Metal 3.1, which is
// C++14 without lambdas, and to ASCII, which is how torch hands them over.

#define UNROLLED _Pragma("clang loop unroll(full)")

typedef device const uchar* Bytes;

constant float NF4_LEVELS[16] = {
    -1.0f,         -0.696192801f, -0.525073051f,  -0.394917488f,
    -0.284441382f, -0.18477343f,  -0.0910500363f, 0.0f,
    0.0795802996f, 0.160930201f,  0.246112302f,   0.337915242f,
    0.440709829f,  0.562617004f,  0.722956836f,   1.0f};

inline float not_a_number() {
  return as_type<float>(0x7fc00000u);
}

// A sign, an exponent and a fraction, with subnormal numbers and no special ones.
inline float small_float(uint code, uint exponent_bits, uint fraction_bits, uint excess) {
  const uint exponent = (code >> fraction_bits) & ((1u << exponent_bits) - 1u);
  const uint digits = (code & ((1u << fraction_bits) - 1u)) | (exponent == 0u ? 0u : 1u << fraction_bits);
  const uint power = (max(exponent, 1u) + 127u - excess - fraction_bits) << 23;
  const uint negative = (code >> (exponent_bits + fraction_bits)) << 31;
  return float(digits) * as_type<float>(power | negative);
}

inline float decode(uint code, Kind kind) {
  switch (kind) {
    case Kind::NF4: return NF4_LEVELS[code & 15u];
    case Kind::E2M1: return small_float(code, 2u, 1u, 1u);
    case Kind::E8M0: return as_type<float>(code == 0u ? 0x400000u : code << 23);
    case Kind::INT8: return float(int(code ^ 128u) - 128);
    case Kind::FLOAT8_E4M3FN: return (code & 127u) == 127u ? not_a_number() : small_float(code, 4u, 3u, 7u);
    case Kind::FLOAT8_E4M3FNUZ: return code == 128u ? not_a_number() : small_float(code, 4u, 3u, 8u);
    case Kind::FLOAT8_E5M2FNUZ: return code == 128u ? not_a_number() : small_float(code, 5u, 2u, 16u);
    case Kind::FLOAT8_E5M2: return float(as_type<half>(ushort(code << 8)));
    default: return float(code);
  }
}

inline float number_at(Bytes data, ulong index, Kind kind) {
  switch (kind) {
    case Kind::ABSENT: return 0.0f;
    case Kind::FLOAT32: return reinterpret_cast<device const float*>(data)[index];
    case Kind::FLOAT16: return float(reinterpret_cast<device const half*>(data)[index]);
    case Kind::BFLOAT16: return as_type<float>(uint(reinterpret_cast<device const ushort*>(data)[index]) << 16);
    default: return decode(uint(data[index]), kind);
  }
}

inline uint word_at(Bytes data, ulong index) {
  return reinterpret_cast<device const uint*>(data)[index];
}

// The packed types ask only for the alignment of one element, which is all that the formats give.
inline uint4 two_words(Bytes data) {
  const uint2 words = uint2(*reinterpret_cast<device const packed_uint2*>(data));
  return uint4(words.x, words.y, 0u, 0u);
}

inline uint4 four_words(Bytes data) {
  return uint4(*reinterpret_cast<device const packed_uint4*>(data));
}

inline uint4 four_words_at_even_address(Bytes data) {
  device const packed_ushort4* pieces = reinterpret_cast<device const packed_ushort4*>(data);
  const uint2 low = as_type<uint2>(ushort4(pieces[0]));
  const uint2 high = as_type<uint2>(ushort4(pieces[1]));
  return uint4(low.x, low.y, high.x, high.y);
}

// The code at `shift`, less `zero`. It is left where it lies, as the fraction of a float in which its lowest bit
// counts 1. That is exact, and takes neither a shift nor a conversion for each code.
inline float field(uint word, uint shift, uint bits, float zero) {
  const uint place = shift & 15u;
  const uint power = (150u - place) << 23;
  const uint code = (shift < 16u ? word : word >> 16) & (((1u << bits) - 1u) << place);
  return as_type<float>(code | power) - (as_type<float>(power) + zero);
}
