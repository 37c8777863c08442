// What warps that split K must tell each other through shared memory. Warps that split Q need none of it.
#pragma once
#include "softmax.cuh"

// O is summed in slabs of channels, each WARPS fragments wide. Warp w owns fragment w of each slab.
constexpr int SLABS = HEAD_DIM / 8 / WARPS;

struct Exchange {
  // The axes are owner, writer, strip and lane, so that a warp's accesses are contiguous.
  Fragment partials[WARPS][WARPS][STRIPS][32];
  struct alignas(4 * WARPS) {
    float of[WARPS];
  } rows[ROWS];

  // Reduces each row's x over all warps. There must be a barrier between one call and the next, as sum_slab() has.
  template <class Reduce>
  INLINE void across_warps(PerRow& x, Reduce reduce) {
    const u32 self = warp();
    if (lane() % 4 == 0) {
      UNROLL
      for (int r = 0; r < 2 * STRIPS; ++r) {
        rows[row_of(r)].of[self] = x[r];
      }
    }
    __syncthreads();
    UNROLL
    for (int r = 0; r < 2 * STRIPS; ++r) {
      const auto all = rows[row_of(r)];
      x[r] = all.of[0];
      UNROLL
      for (int w = 1; w < WARPS; ++w) {
        x[r] = reduce(x[r], all.of[w]);
      }
    }
  }

  // Every warp writes its partial sums of one slab, which begin at fragment `start`, and adds up those that it owns.
  template <int WIDTH>
  INLINE void sum_slab(Fragment (&owned)[STRIPS][SLABS], int slab, const Fragment (&partial)[STRIPS][WIDTH],
                       int start) {
    const u32 self = warp();
    // All warps must have read the previous slab. For the first one, across_warps() has seen to that.
    if (slab > 0) {
      __syncthreads();
    }
    UNROLL
    for (int i = 0; i < STRIPS; ++i) {
      UNROLL
      for (int owner = 0; owner < WARPS; ++owner) {
        partials[owner][self][i][lane()] = partial[i][start + owner];
      }
    }
    __syncthreads();
    UNROLL
    for (int i = 0; i < STRIPS; ++i) {
      UNROLL
      for (int writer = 0; writer < WARPS; ++writer) {
        const Fragment theirs = partials[self][writer][i][lane()];
        UNROLL
        for (int e = 0; e < 4; ++e) {
          owned[i][slab].at[e] += theirs.at[e];
        }
      }
    }
  }
};
