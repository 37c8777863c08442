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

// The number at `depth` of a row. A transposed operand has the rows, not the depth, contiguous.
inline uint32_t operand_bits(uint64_t descriptor, int row, int depth, int size, bool transposed) {
  const uint32_t start = descriptor % 0x4000 * 16, leading = (descriptor >> 16) % 0x4000 * 16;
  const uint32_t stride = (descriptor >> 32) % 0x4000 * 16, mode = descriptor >> 62;
  const uint32_t width = mode ? 256 >> mode : 16;
  require(mode || !transposed, "the model cannot transpose an unswizzled operand");
  const uint32_t outer = transposed ? depth : row, byte = (transposed ? row : depth) * size;
  const uint32_t address = start + outer / 8 * stride + outer % 8 * width + byte / width * leading + byte % width;
  uint32_t bits = 0;
  std::memcpy(&bits, shared(swizzle(address, width), size), size);
  return bits;
}

inline void multiply(const Matmul* const (&lanes)[32]) {
  const Matmul& op = *lanes[0];
  const int size = op.format.bytes(), depth = 32 / size;
  static std::vector<float> tables[9];
  std::vector<float>& values = tables[op.format.exponent_bits];
  for (uint32_t bits = values.size(); bits < 1u << 8 * size; ++bits) values.push_back(op.format.decode(bits));

  static float a[16][32], b[256][32];
  for (int k = 0; k < depth; ++k) {
    const int byte = k * size;
    for (int row = 0; row < 16; ++row) {
      const uint32_t* registers = lanes[row % 8 * 4 + byte % 16 / 4]->a_registers;
      a[row][k] = values[registers ? (registers[row / 8 + byte / 16 * 2] >> byte % 4 * 8) % values.size()
                                   : operand_bits(op.a, warp() % 4 * 16 + row, k, size, op.a_transposed)];
    }
    for (int row = 0; row < op.width; ++row) b[row][k] = values[operand_bits(op.b, row, k, size, op.b_transposed)];
  }
  for (int lane = 0; lane < 32; ++lane)
    for (int i = 0; i < op.width / 2; ++i) {
      const float *left = a[lane / 4 + i / 2 % 2 * 8], *right = b[i / 4 * 8 + lane % 4 * 2 + i % 2];
      float sum = op.add ? lanes[lane]->c[i] : 0.f;
      if (size == 1) sum = narrow_sum(sum, left, right);
      else for (int k = 0; k < 16; ++k) sum += left[k] * right[k];
      lanes[lane]->c[i] = sum;
    }
}

inline void finish_matmuls(size_t pending) {
  std::vector<Matmul> due = matmuls[threadIdx.x].all_but(pending);
  across_warp(due, [](auto& lanes) {
    for (size_t i = 0; i < lanes[0]->size(); ++i) {
      const Matmul* ops[32];
      for (int lane = 0; lane < 32; ++lane) ops[lane] = &lanes[lane]->at(i);
      multiply(ops);
    }
  });
}

}  // namespace model
