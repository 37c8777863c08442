// In the INT8 mode, a consumer rotates and rounds its own queries, so they never return to HBM. Each has its own scale.
#pragma once
#include "hadamard.cuh"
#include "int8.cuh"
#include "softmax.cuh"
#include "tile_scheduler.cuh"
#include "wgmma.cuh"
// It needs the types above.
#include "addressing.cuh"

// c = a b in one warp, where a is 16 x 16 in four registers and b is 16 x 8 in two.
INLINE void multiply_in_warp(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %10, %10, %10};"
      : "=f"(c[0]), "=f"(c[1]), "=f"(c[2]), "=f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "f"(0.f));
}

// v3/fp8/launch.py packs this.
struct QuerySource {
  Strided rows;
  u8 signs[32];  // as in quantize.cu
  u32 runs;      // of eight channels, in a row
};

// The four threads of a row take its runs in turn, and a thread has two rows.
struct WideQueries {
  static constexpr int RUNS = HEAD_DIM / 32;
  uint4 held[2][RUNS];

  INLINE void start_loading(const QuerySource& source, const ForwardWorkTile& work) {
    const Span queries = work.seqlen_info.queries;
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const int row = work.row + 8 * r + lane() / 4;
      const char* from = source.rows.at(queries.batch(), queries.start() + row, work.head);
      UNROLL
      for (int i = 0; i < RUNS; ++i) {
        const bool exists = work.is_valid() && row < queries.length && run(i) < source.runs;
        held[r][i] = exists ? __ldg(reinterpret_cast<const uint4*>(from) + run(i)) : uint4{};
      }
    }
  }

  // Writes the warp's 16 rows into the tile, and gives their scales.
  INLINE void quantize(const QuerySource& source, SharedTile<CONSUMER_ROWS>& tile, int warp, float (&scale)[2]) const {
    float x[2][8 * RUNS];
    rotate(source, x);
    UNROLL
    for (int r = 0; r < 2; ++r) {
      float largest = 0.f;
      UNROLL
      for (float each : x[r]) {
        largest = fmaxf(largest, fabsf(each));
      }
      // The rotation has spread any NaN or infinity over the whole row.
      const float norm = 1.f / sqrtf(HEAD_DIM);
      scale[r] = scale_for(__fmaf_rn(x[r][0], 0.f, row_max(largest)), norm, INT8_MAX_VALUE);
      const float factor = norm / fmaxf(scale[r], SMALLEST_SCALE);
      UNROLL
      for (int i = 0; i < RUNS; ++i) {
        char* to = tile.slab[0] + tile.swizzled(warp % 4 * 16 + 8 * r + lane() / 4, 8 * run(i));
        *reinterpret_cast<uint2*>(to) = {pack_int8(x[r] + 8 * i, factor), pack_int8(x[r] + 8 * i + 4, factor)};
      }
    }
  }

 private:
  static INLINE u32 run(int i) { return 4 * i + lane() % 4; }

  // The rotation of quantize.cu. The Hadamard transform has one round for each bit of a channel's number. A matmul does
  // four rounds at once: for the two bits that count lanes, and the lowest two. The others stay within a thread.
  INLINE void rotate(const QuerySource& source, float (&x)[2][8 * RUNS]) const {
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
