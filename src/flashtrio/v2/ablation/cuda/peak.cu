// A loop of nothing but mma.sync on registers. Its rate is the most that a kernel built on that instruction can reach.
#include "mma_sync.cuh"

// A warp has 16 independent accumulators, and no instruction has the same operands as the one before it.
constexpr int STRIPS = 4;
constexpr int WIDTH = 4;

// Each warp has one matrix of each kind.
using MatrixA = u32[16 * STRIPS][8];  // 64 x 16 in bfloat16
using MatrixB = u32[8 * WIDTH][8];    // 32 x 16 in bfloat16
using MatrixC = float[16 * STRIPS][8 * WIDTH];

struct Arguments {
  const MatrixA* a;
  const MatrixB* b;
  MatrixC* c;
  u64 rounds;
};

// c = rounds * a b^T
extern "C" __global__ void __launch_bounds__(128) v2_mma_peak(const Arguments args) {
  const u32 matrix = 4 * blockIdx.x + warp();
  const u32 row = lane() / 4;
  const u32 pair = lane() % 4;
  u32 a[STRIPS][4];
  u32 b[WIDTH][2];
  UNROLL
  for (int i = 0; i < 4 * STRIPS; ++i) {
    a[i / 4][i % 4] = args.a[matrix][i / 4 * 16 + i % 2 * 8 + row][i / 2 % 2 * 4 + pair];
  }
  UNROLL
  for (int j = 0; j < 2 * WIDTH; ++j) {
    b[j / 2][j % 2] = args.b[matrix][j / 2 * 8 + row][j % 2 * 4 + pair];
  }

  Fragment c[STRIPS][WIDTH] = {};
#pragma unroll 4
  for (u32 left = args.rounds; left > 0; --left) {
    UNROLL
    for (int i = 0; i < STRIPS; ++i) {
      UNROLL
      for (int j = 0; j < WIDTH; ++j) {
        mma(c[i][j], a[i], b[j]);
      }
    }
  }

  UNROLL
  for (int i = 0; i < STRIPS; ++i) {
    UNROLL
    for (int j = 0; j < WIDTH; ++j) {
      UNROLL
      for (int e = 0; e < 4; ++e) {
        args.c[matrix][16 * i + e / 2 * 8 + row][8 * j + 2 * pair + e % 2] = c[i][j].at[e];
      }
    }
  }
}
