// A function for each format. It reads the RUN values of one row that start at `column`, a multiple of RUN.

struct Matrix {
  Bytes codes;
  Bytes scales;
  Bytes zeros;
  Bytes offsets;
  Bytes groups;
  Bytes scale_scales;
  Bytes scale_table;
  Bytes scale_offset;
  // The number for each code, in the formats that have a table.
  threadgroup const float* table;
  uint rows;
  uint columns;
  uint block_rows;
  uint block_columns;
  uint groups_in_row;
  uint bytes_in_row;
};

// The values are codes[i] * scale + offset.
struct Run {
  float codes[RUN];
  float scale;
  float offset;
};

struct Group {
  float scale;
  float zero;
  float offset;
};

// Code number `index` of the stream that `words` hold.
inline float code_at(thread const Matrix& matrix, uint4 words, uint index, float zero) {
  const uint word = words[index * BITS / 32u];
  const uint shift = index * BITS % 32u;
  if (TABLE_SIZE != 0) return matrix.table[(word >> shift) & ((1u << BITS) - 1u)] - zero;
  if (CODES == Kind::INT8) return field(word ^ 0x80808080u, shift, BITS, zero + 128.0f);
  return field(word, shift, BITS, zero);
}

// The run that starts in this byte of a stream.
inline uint4 stream_at(Bytes data) {
  if (RUN == 1) return uint4(uint(data[0]), 0u, 0u, 0u);
  return BITS == 4 ? two_words(data) : four_words(data);
}

// Division is slow. Where a run is longer than 1, a block's width is a power of two.
inline uint group_number(thread const Matrix& matrix, uint column) {
  return RUN == 1 ? column / matrix.block_columns : column >> ctz(matrix.block_columns);
}

inline Group group_of_scaled(thread const Matrix& matrix, uint row, uint number) {
  const ulong index = ulong(HAS_TALL_BLOCKS ? row / matrix.block_rows : row) * matrix.groups_in_row + number;
  Group group;
  group.scale = SCALES == Kind::ABSENT ? 1.0f : number_at(matrix.scales, index, SCALES);
  group.offset = number_at(matrix.offsets, index, OFFSETS);
  group.zero = float(ZERO);
  if (ZEROS == Kind::INT32) {
    const uint word = word_at(matrix.zeros, ulong(row / (32u / BITS)) * matrix.groups_in_row + number);
    group.zero += field(word, row * BITS % 32u, BITS, 0.0f);
  } else if (ZEROS != Kind::ABSENT) {
    group.zero += number_at(matrix.zeros, index, ZEROS);
  }
  return group;
}

// GPTQ and AWQ pack the zero points of neighbouring rows into a word. This row's is at `shift`.
inline Group group_by_column(thread const Matrix& matrix, uint row, uint number, uint shift) {
  const uint words_in_group = (matrix.rows * BITS + 31u) / 32u;
  const uint word = word_at(matrix.zeros, ulong(number) * words_in_group + row / (32u / BITS));
  Group group;
  group.scale = number_at(matrix.scales, ulong(number) * matrix.rows + row, SCALES);
  group.zero = float(((word >> shift) + ZERO) & ((1u << BITS) - 1u));
  group.offset = 0.0f;
  return group;
}

inline Group group_of(thread const Matrix& matrix, uint row, uint number) {
  if (IS_BY_COLUMN) return group_by_column(matrix, row, number, row * BITS % 32u);
  return group_of_scaled(matrix, row, number);
}

// The run starts at code number `first` of `words`.
inline Run affine(thread const Matrix& matrix, uint4 words, uint first, uint row, uint column) {
  Run run;
  if (GROUPS == Kind::ABSENT) {
    const Group group = group_of(matrix, row, group_number(matrix, column));
    UNROLLED for (uint i = 0; i < RUN; ++i) run.codes[i] = code_at(matrix, words, first + i, group.zero);
    run.scale = group.scale;
    run.offset = group.offset;
    return run;
  }
  // With act-order, each column has a group of its own.
  UNROLLED for (uint i = 0; i < RUN; ++i) {
    const uint number = word_at(matrix.groups, (column + i) * (GROUPS == Kind::INT64 ? 2u : 1u));
    const Group group = group_of(matrix, row, number);
    run.codes[i] = code_at(matrix, words, first + i, group.zero) * group.scale + group.offset;
  }
  run.scale = 1.0f;
  run.offset = 0.0f;
  return run;
}

inline Bytes row_at(thread const Matrix& matrix, uint row) {
  return matrix.codes + ulong(row) * matrix.bytes_in_row;
}

inline Run read_scaled(thread const Matrix& matrix, uint row, uint column) {
  const uint4 words = stream_at(row_at(matrix, row) + column / (8u / BITS));
  return affine(matrix, words, RUN == 1 ? column % (8u / BITS) : 0u, row, column);
}

inline Run read_gptq(thread const Matrix& matrix, uint row, uint column) {
  uint4 words = uint4(0u);
  UNROLLED for (uint i = 0; i * 32u < RUN * BITS; ++i) {
    words[i] = word_at(matrix.codes, ulong(column / (32u / BITS) + i) * matrix.rows + row);
  }
  return affine(matrix, words, RUN == 1 ? column % (32u / BITS) : 0u, row, column);
}

// A word holds one column of eight rows: the even rows, and then the odd.
inline Run read_awq(thread const Matrix& matrix, uint row, uint column) {
  const uint shift = row % 2u * 16u + row % 8u / 2u * 4u;
  const Group group = group_by_column(matrix, row, group_number(matrix, column), shift);
  Run run;
  UNROLLED for (uint i = 0; i < RUN; ++i) {
    const uint word = word_at(matrix.codes, ulong(column + i) * (matrix.rows / 8u) + row / 8u);
    run.codes[i] = field(word, shift, 4u, group.zero);
  }
  run.scale = group.scale;
  run.offset = 0.0f;
  return run;
}

// The rows are one stream, and a byte's first code is its upper one. A block's size is a power of two.
inline Run read_nf4(thread const Matrix& matrix, uint row, uint column) {
  const ulong index = ulong(row) * matrix.columns + column;
  const ulong block = index >> ctz(matrix.block_columns);
  const uint4 words = stream_at(matrix.codes + index / 2u);
  const uint first = RUN == 1 ? uint(index) % 2u : 0u;
  Run run;
  UNROLLED for (uint i = 0; i < RUN; ++i) run.codes[i] = code_at(matrix, words, (first + i) ^ 1u, 0.0f);
  if (SCALES == Kind::UINT8) {
    const float level = number_at(matrix.scale_table, matrix.scales[block], Kind::FLOAT32);
    const float middle = number_at(matrix.scale_offset, 0u, Kind::FLOAT32);
    run.scale = level * number_at(matrix.scale_scales, block / 256u, Kind::FLOAT32) + middle;
  } else {
    run.scale = number_at(matrix.scales, block, SCALES);
  }
  run.offset = 0.0f;
  return run;
}

// For GGUF's types, whose codes are first brought to one in each byte.
inline Run run_of_bytes(uint4 words, uint bits, float zero, float scale, float offset) {
  Run run;
  UNROLLED for (uint i = 0; i < RUN; ++i) run.codes[i] = field(words[i / 4u], i % 4u * 8u, bits, zero);
  run.scale = scale;
  run.offset = offset;
  return run;
}

inline Run read_q4_0(thread const Matrix& matrix, uint row, uint column) {
  Bytes block = row_at(matrix, row) + column / 32u * 18u;
  const uint4 words = four_words_at_even_address(block + 2) >> uint4(column % 32u / 16u * 4u);
  return run_of_bytes(words, 4u, 8.0f, number_at(block, 0u, Kind::FLOAT16), 0.0f);
}

inline Run read_q8_0(thread const Matrix& matrix, uint row, uint column) {
  Bytes block = row_at(matrix, row) + column / 32u * 34u;
  const uint4 words = four_words_at_even_address(block + 2 + column % 32u) ^ uint4(0x80808080u);
  return run_of_bytes(words, 8u, 128.0f, number_at(block, 0u, Kind::FLOAT16), 0.0f);
}

// Q4_K and Q5_K begin with two factors, and with six bits of scale and of minimum for each eighth of the block.
inline Run run_of_eighth(Bytes block, uint eighth, uint4 words, uint bits) {
  const uint4 head = four_words(block);
  const uint4 own = head >> uint4(eighth % 4u * 8u);
  const uint scale = eighth < 4u ? own.y & 63u : (own.w & 15u) | ((own.y >> 2) & 48u);
  const uint least = eighth < 4u ? own.z & 63u : ((own.w >> 4) & 15u) | ((own.z >> 2) & 48u);
  const half2 factors = as_type<half2>(head.x);
  return run_of_bytes(words, bits, 0.0f, float(factors.x) * float(scale), -float(factors.y) * float(least));
}

inline Run read_q4_k(thread const Matrix& matrix, uint row, uint column) {
  Bytes block = row_at(matrix, row) + column / 256u * 144u;
  const uint eighth = column % 256u / 32u;
  const uint4 words = four_words(block + 16 + eighth / 2u * 32u + column % 32u) >> uint4(eighth % 2u * 4u);
  return run_of_eighth(block, eighth, words, 4u);
}

inline Run read_q5_k(thread const Matrix& matrix, uint row, uint column) {
  Bytes block = row_at(matrix, row) + column / 256u * 176u;
  const uint eighth = column % 256u / 32u;
  const uint4 low = four_words(block + 48 + eighth / 2u * 32u + column % 32u) >> uint4(eighth % 2u * 4u);
  const uint4 high = four_words(block + 16 + column % 32u) >> uint4(eighth);
  const uint4 words = (low & uint4(0x0f0f0f0fu)) | ((high & uint4(0x01010101u)) << uint4(4u));
  return run_of_eighth(block, eighth, words, 5u);
}

inline Run read_q6_k(thread const Matrix& matrix, uint row, uint column) {
  Bytes block = row_at(matrix, row) + column / 256u * 210u;
  const uint side = column % 256u / 128u;
  const uint quarter = column % 128u / 32u;
  const uint4 low = four_words_at_even_address(block + side * 64u + column % 64u) >> uint4(quarter / 2u * 4u);
  const uint4 high = four_words_at_even_address(block + 128 + side * 32u + column % 32u) >> uint4(quarter * 2u);
  const uint4 words = (low & uint4(0x0f0f0f0fu)) | ((high & uint4(0x03030303u)) << uint4(4u));
  const float scale = number_at(block + 192, column % 256u / 16u, Kind::INT8);
  return run_of_bytes(words, 6u, 32.0f, number_at(block + 208, 0u, Kind::FLOAT16) * scale, 0.0f);
}
