// The kernels, for whichever format READ names.
//
// A thread takes ROWS neighbouring rows, and RUN columns of them at a time. A threadgroup is ACROSS threads
// across the rows by ALONG threads along them. Neighbouring threads read neighbouring bytes: they lie along a
// row where the format stores rows, and across the rows where it stores columns.

#define THREADS (ACROSS * ALONG)

// torch passes a list of whole numbers as 64 bits each.
struct Layout {
  long rows;
  long columns;
  long block_rows;
  long block_columns;
  long groups_in_row;
  long bytes_in_row;
  long matrices;
  // Of each part, for one matrix of a stack.
  long bytes[8];
};

struct Product {
  long tokens;
  // From one token's expert to the next. It is negative where there are no experts.
  long words_between_experts;
  long bias_kind;
};

struct Slice {
  long start;
  long stop;
};

#define PARAMETERS \
    device Value* result [[buffer(0)]], \
    constant Layout& layout [[buffer(1)]], \
    device const uchar* codes [[buffer(2)]], \
    device const uchar* scales [[buffer(3)]], \
    device const uchar* zeros [[buffer(4)]], \
    device const uchar* offsets [[buffer(5)]], \
    device const uchar* groups [[buffer(6)]], \
    device const uchar* scale_scales [[buffer(7)]], \
    device const uchar* scale_table [[buffer(8)]], \
    device const uchar* scale_offset [[buffer(9)]], \
    uint2 tile [[threadgroup_position_in_grid]], \
    uint simd_group [[simdgroup_index_in_threadgroup]], \
    uint lane [[thread_index_in_simdgroup]]

#define PARAMETERS_OF_PRODUCT \
    device const Value* inputs [[buffer(10)]], \
    device const uchar* biases [[buffer(11)]], \
    device const uint* experts [[buffer(12)]], \
    constant Product& call [[buffer(13)]]

#define MATRIX(expert, table) Matrix{ \
    codes + expert * layout.bytes[0], scales + expert * layout.bytes[1], \
    zeros + expert * layout.bytes[2], offsets + expert * layout.bytes[3], \
    groups + expert * layout.bytes[4], scale_scales + expert * layout.bytes[5], \
    scale_table + expert * layout.bytes[6], scale_offset + expert * layout.bytes[7], \
    table, uint(layout.rows), uint(layout.columns), uint(layout.block_rows), uint(layout.block_columns), \
    uint(layout.groups_in_row), uint(layout.bytes_in_row)}

inline uint across_of(uint member) {
  return IS_BY_COLUMN ? member % ACROSS : member / ALONG;
}

inline uint along_of(uint member) {
  return IS_BY_COLUMN ? member / ACROSS : member % ALONG;
}

// Past the last row a thread reads that row again. By column, ROWS divides the rows, and loads stay neighbours.
inline uint row_within(thread const Matrix& matrix, uint row) {
  return IS_BY_COLUMN ? row : min(row, matrix.rows - 1u);
}

inline void fill_table(threadgroup float* table, uint member) {
  if (TABLE_SIZE == 0) return;
  for (int code = int(member); code < TABLE_SIZE; code += THREADS) table[code] = decode(uint(code), CODES);
  threadgroup_barrier(mem_flags::mem_threadgroup); // the table is whole
}

// One thread's share of the sums. Each run is read once for all the tokens.
template <uint TOKENS>
inline void accumulate(
    thread float* sums, thread const Matrix& matrix, device const Value* inputs,
    uint tokens, uint first_row, uint along) {
  for (uint column = along * RUN; column < matrix.columns; column += ALONG * RUN) {
    float terms[TOKENS][RUN];
    float totals[TOKENS];
    UNROLLED for (uint token = 0; token < TOKENS; ++token) {
      device const Value* own = inputs + ulong(min(token, tokens - 1u)) * matrix.columns + column;
      totals[token] = 0.0f;
      UNROLLED for (uint i = 0; i < RUN; ++i) {
        terms[token][i] = float(own[i]);
        totals[token] += terms[token][i];
      }
    }
    UNROLLED for (uint row = 0; row < ROWS; ++row) {
      const Run run = READ(matrix, row_within(matrix, first_row + row), column);
      UNROLLED for (uint token = 0; token < TOKENS; ++token) {
        float sum = 0.0f;
        UNROLLED for (uint i = 0; i < RUN; ++i) sum = fma(run.codes[i], terms[token][i], sum);
        sum = fma(sum, run.scale, sums[token * ROWS + row]);
        sums[token * ROWS + row] = HAS_OFFSETS ? fma(run.offset, totals[token], sum) : sum;
      }
    }
  }
}

// Adds up one token's sums along the rows. A thread gets the total of its row number `along`, if it has one.
inline float total_of(thread const float* sums, threadgroup float* shares, uint across, uint along) {
  float total = 0.0f;
  if (!IS_BY_COLUMN) {
    UNROLLED for (uint row = 0; row < ROWS; ++row) {
      const float sum = simd_sum(sums[row]);
      if (row == along) total = sum;
    }
    return total;
  }
  UNROLLED for (uint row = 0; row < ROWS; ++row) shares[(along * ROWS + row) * ACROSS + across] = sums[row];
  threadgroup_barrier(mem_flags::mem_threadgroup); // every share is written
  if (along < ROWS) {
    for (uint other = 0; other < ALONG; ++other) total += shares[(other * ROWS + along) * ACROSS + across];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup); // every share is read
  return total;
}

// With experts, TOKENS is 1. An expert that the stack lacks gives NaN, where it would read foreign memory.
template <uint TOKENS>
[[kernel]] void product(PARAMETERS, PARAMETERS_OF_PRODUCT) {
  threadgroup float table[TABLE_SIZE == 0 ? 1 : TABLE_SIZE];
  threadgroup float shares[IS_BY_COLUMN ? THREADS * ROWS : 1];
  const uint member = simd_group * 32u + lane;
  fill_table(table, member);

  const uint first_token = tile.y * TOKENS;
  const uint tokens = min(uint(call.tokens) - first_token, TOKENS);
  const long chosen = call.words_between_experts < 0 ? 0 : long(experts[first_token * call.words_between_experts]);
  const long expert = chosen < layout.matrices ? chosen : 0;
  const Matrix matrix = MATRIX(expert, table);
  const uint across = across_of(member);
  const uint along = along_of(member);
  const uint first_row = (tile.x * ACROSS + across) * ROWS;

  float sums[TOKENS * ROWS];
  UNROLLED for (uint i = 0; i < TOKENS * ROWS; ++i) sums[i] = 0.0f;
  if (first_row < matrix.rows) {
    accumulate<TOKENS>(sums, matrix, inputs + ulong(first_token) * matrix.columns, tokens, first_row, along);
  }
  const uint row = first_row + along;
  UNROLLED for (uint token = 0; token < TOKENS; ++token) {
    float total = total_of(sums + token * ROWS, shares, across, along);
    if (token < tokens && along < ROWS && row < matrix.rows) {
      total += number_at(biases, ulong(expert) * matrix.rows + row, static_cast<Kind>(int(call.bias_kind)));
      if (chosen != expert) total = not_a_number();
      result[ulong(first_token + token) * matrix.rows + row] = static_cast<Value>(total);
    }
  }
}

template [[host_name("product_of_one")]] [[kernel]] void product<1>(PARAMETERS, PARAMETERS_OF_PRODUCT);
template [[host_name("product_of_several")]] [[kernel]] void product<SEVERAL>(PARAMETERS, PARAMETERS_OF_PRODUCT);

inline void write_run(device Value* values, thread const Run& run) {
  UNROLLED for (uint i = 0; i < RUN; ++i) values[i] = static_cast<Value>(run.codes[i] * run.scale + run.offset);
}

// A thread expands one run of each of its rows.
[[kernel]] void expand(PARAMETERS, constant Slice& wanted [[buffer(10)]]) {
  threadgroup float table[TABLE_SIZE == 0 ? 1 : TABLE_SIZE];
  const uint member = simd_group * 32u + lane;
  fill_table(table, member);

  const Matrix matrix = MATRIX(0, table);
  const uint start = uint(wanted.start);
  const uint stop = uint(wanted.stop);
  const uint first_row = (start / ROWS + tile.x * ACROSS + across_of(member)) * ROWS;
  const uint column = (tile.y * ALONG + along_of(member)) * RUN;
  if (first_row >= stop || column >= matrix.columns) return;
  UNROLLED for (uint number = 0; number < ROWS; ++number) {
    const uint row = first_row + number;
    const Run run = READ(matrix, row_within(matrix, row), column);
    if (row >= start && row < stop) write_run(result + ulong(row - start) * matrix.columns + column, run);
  }
}

// A thread expands one run of one row. A number that is no row gives NaN.
[[kernel]] void look_up(PARAMETERS, device const long* numbers [[buffer(10)]]) {
  threadgroup float table[TABLE_SIZE == 0 ? 1 : TABLE_SIZE];
  const uint member = simd_group * 32u + lane;
  fill_table(table, member);

  const Matrix matrix = MATRIX(0, table);
  const uint column = (tile.x * THREADS + member) * RUN;
  if (column >= matrix.columns) return;
  const long row = numbers[tile.y];
  const bool is_row = row >= 0 && row < layout.rows;
  Run run = READ(matrix, is_row ? uint(row) : 0u, column);
  if (!is_row) run.scale = not_a_number();
  write_run(result + ulong(tile.y) * matrix.columns + column, run);
}
