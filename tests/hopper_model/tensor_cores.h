// wgmma, with the operand layouts of the PTX manual. Each warp computes its own 16 rows.
#pragma once
#include "memory.h"
#include "numbers.h"

namespace model {

struct Matmul {
  Format format;
  int width;
  float* c;
  const uint32_t* a_registers;  // or null, and then:
  uint64_t a, b;
  bool add, a_transposed, b_transposed;
};
inline std::vector<Groups<Matmul>> matmuls;

// Calls `take(row, k, bits)` for each number of an operand in shared memory, from `first_row` on. In a transposed
// operand the rows are contiguous, and not the depth. The swizzle moves whole chunks of 16 bytes.
template <class Bits, class Take>
void each_number(uint64_t descriptor, int first_row, int rows, bool transposed, Take take) {
  constexpr int DEPTH = 32 / sizeof(Bits), IN_CHUNK = 16 / sizeof(Bits);
  const uint32_t start = descriptor % 0x4000 * 16, leading = (descriptor >> 16) % 0x4000 * 16;
  const uint32_t stride = (descriptor >> 32) % 0x4000 * 16, mode = descriptor >> 62;
  const uint32_t width = mode ? 256 >> mode : 16, shift = std::countr_zero(width);
  require(mode || !transposed, "the model cannot transpose an unswizzled operand");
  for (int row = 0; row < rows; row += transposed ? IN_CHUNK : 1)
    for (int k = 0; k < DEPTH; k += transposed ? 1 : IN_CHUNK) {
      const uint32_t outer = transposed ? k : first_row + row, byte = (transposed ? first_row + row : k) * sizeof(Bits);
      const uint32_t address = start + outer / 8 * stride + outer % 8 * width + (byte >> shift) * leading + (byte & width - 1);
      Bits chunk[IN_CHUNK];
      std::memcpy(chunk, shared(swizzle(address, width), 16), 16);
      for (int i = 0; i < IN_CHUNK; ++i) transposed ? take(row + i, k, chunk[i]) : take(row, k + i, chunk[i]);
    }
}

// The innermost loops run along a row of the result, so that the compiler vectorises them.
template <class Bits> void multiply(const Matmul* const (&lanes)[32]) {
  constexpr int DEPTH = 32 / sizeof(Bits);
  const Matmul& op = *lanes[0];
  const int width = op.width;
  static std::vector<float> tables[9];
  std::vector<float>& table = tables[op.format.exponent_bits];
  for (uint32_t bits = table.size(); bits < 1u << 8 * sizeof(Bits); ++bits) table.push_back(op.format.decode(bits));
  const float* values = table.data();

  static float a[16][32], b[32][MOST_COLUMNS];
  each_number<Bits>(op.b, 0, width, op.b_transposed, [&](int column, int k, Bits bits) { b[k][column] = values[bits]; });
  if (!op.a_registers)
    each_number<Bits>(op.a, warp() % 4 * 16, 16, op.a_transposed, [&](int row, int k, Bits bits) { a[row][k] = values[bits]; });
  else for (int row = 0; row < 16; ++row)
    for (int k = 0, byte = 0; k < DEPTH; ++k, byte += sizeof(Bits))
      a[row][k] = values[Bits(lanes[row % 8 * 4 + byte % 16 / 4]->a_registers[row / 8 + byte / 16 * 2] >> byte % 4 * 8)];

  for (int row = 0; row < 16; ++row) {
    // Four lanes share a row, and each holds two adjacent columns of every eight.
    auto pair_at = [&](int column) { return lanes[row % 8 * 4 + column % 8 / 2]->c + column / 8 * 4 + row / 8 * 2; };
    float sums[MOST_COLUMNS];
    if (!op.add) std::fill_n(sums, width, 0.f);
    else for (int column = 0; column < width; column += 2) std::memcpy(sums + column, pair_at(column), 8);
    if (!op.format.exponent_bits) integer_sums(sums, a[row], b, width);
    else if constexpr (sizeof(Bits) == 1) narrow_sums(sums, a[row], b, width);
    else for (int column = 0; column < width; ++column)
      for (int k = 0; k < DEPTH; ++k) sums[column] += a[row][k] * b[k][column];
    for (int column = 0; column < width; column += 2) std::memcpy(pair_at(column), sums + column, 8);
  }
}

inline void finish_matmuls(size_t pending) {
  std::vector<Matmul> due = matmuls[threadIdx.x].all_but(pending);
  across_warp(due, [](auto& lanes) {
    for (size_t i = 0; i < lanes[0]->size(); ++i) {
      const Matmul* ops[32];
      for (int lane = 0; lane < 32; ++lane) ops[lane] = &lanes[lane]->at(i);
      ops[0]->format.bytes() == 1 ? multiply<uint8_t>(ops) : multiply<uint16_t>(ops);
    }
  });
}

}  // namespace model
