// Sixteen rows of Q or K in 16 bits, which one warp loads and rotates for the INT8 mode.
#pragma once
#include "hadamard.cuh"
#include "halves.cuh"
#include "int8.cuh"
#include "wgmma.cuh"
// It needs the types above.
#include "addressing.cuh"

// v3/fp8/int8_quantize.py packs this.
struct RowSource {
  Strided rows;
  u8 signs[32];  // as in quantize.cu
  u32 runs;      // of eight channels, in a row
};

// The four threads of a row take its runs in turn, and a thread has two rows.
struct WideRows {
  static constexpr int RUNS = HEAD_DIM / 32;
  uint4 held[2][RUNS];

  static INLINE u32 run(int i) { return 4 * i + lane() % 4; }
  static INLINE int row(int r) { return 8 * r + lane() / 4; }

  // The rows from `count` on are zeros.
  INLINE void start_loading(const RowSource& source, int batch, int first_token, int head, int count) {
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const char* from = source.rows.at(batch, first_token + row(r), head);
      UNROLL
      for (int i = 0; i < RUNS; ++i) {
        const bool exists = row(r) < count && run(i) < source.runs;
        held[r][i] = exists ? __ldg(reinterpret_cast<const uint4*>(from) + run(i)) : uint4{};
      }
    }
  }

  // Of one rotated row. The rotation has spread any NaN or infinity over the whole row, and that gives NaN.
  static INLINE float largest_held(const float (&x)[8 * RUNS]) { return __fmaf_rn(x[0], 0.f, largest_magnitude(x)); }

  static INLINE uint2 rounded_run(const float* x, float factor) {
    return {pack_int8(x, factor), pack_int8(x + 4, factor)};
  }

  // The rotation of quantize.cu. The Hadamard transform has one round for each bit of a channel's number. A matmul does
  // four rounds at once: for the two bits that count lanes, and the lowest two. The others stay within a thread.
  INLINE void rotate(const RowSource& source, float (&x)[2][8 * RUNS]) const {
    constexpr u32 SIGNS = 0x80008000;
    const u32 flip = (__popc(lane() % 4 & lane() / 8) % 2) * SIGNS;
    const u32 hadamard = pack(1.f, lane() / 4 % 2 ? -1.f : 1.f) ^ flip;
    UNROLL
    for (int i = 0; i < RUNS; ++i) {
      const u32 bits = source.signs[run(i)];
      auto signed_pair = [&](int r, int pair) {
        const u32 words[4] = {held[r][i].x, held[r][i].y, held[r][i].z, held[r][i].w};
        return words[pair] ^ ((bits >> 2 * pair & 3) * 0x40008000 & SIGNS);
      };
      UNROLL
      for (int pair = 0; pair < 4; pair += 2) {
        const u32 a[4] = {signed_pair(0, pair), signed_pair(1, pair), signed_pair(0, pair + 1),
                          signed_pair(1, pair + 1)};
        UNROLL
        for (int upper = 0; upper < 2; ++upper) {
          float c[4];
          multiply_in_warp(c, a, hadamard, hadamard ^ upper * SIGNS);
          UNROLL
          for (int j = 0; j < 4; ++j) {
            x[j / 2][8 * i + 2 * (pair + upper) + j % 2] = c[j];
          }
        }
      }
    }
    UNROLL
    for (int r = 0; r < 2; ++r) {
      add_and_subtract<4>(x[r]);
    }
  }
};
