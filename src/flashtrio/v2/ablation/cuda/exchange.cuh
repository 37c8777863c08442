// What warps that split K must tell each other through shared memory. Warps that split Q need none of it.
#pragma once
#include "softmax.cuh"

// O is summed in slabs that are WARPS fragments wide. Warp w owns fragment w of each slab.
constexpr int SLABS = HEAD_DIM / 8 / WARPS;

struct Exchange {
  Fragment parts[WARPS][WARPS][STRIPS][32];  // by owner, writer, strip and lane: a warp's accesses are contiguous
  struct alignas(4 * WARPS) { float of[WARPS]; } rows[ROWS];

  // There must be a barrier between one call and the next. sum_slab() has one.
  template <class Combine> INLINE void across_warps(PerRow& x, Combine combine) {
    const u32 self = warp();
    if (lane() % 4 == 0) EACH_ROW(r) rows[row_of(r)].of[self] = x[r];
    __syncthreads();
    EACH_ROW(r) {
      const auto all = rows[row_of(r)];
      x[r] = all.of[0];
      UNROLL for (int w = 1; w < WARPS; ++w) x[r] = combine(x[r], all.of[w]);
    }
  }

  // [excerpt: warp exchange]
  // Every warp writes its part of a slab, found in `part` from fragment `start` on, and adds up the parts that it owns.
  template <int WIDTH> INLINE void sum_slab(Fragment (&owned)[STRIPS][SLABS], int slab, const Fragment (&part)[STRIPS][WIDTH], int start) {
    const u32 self = warp();
    if (slab > 0) __syncthreads();  // before the first slab, across_warps() has seen to it that all have read
    UNROLL for (int i = 0; i < STRIPS; ++i)
      UNROLL for (int owner = 0; owner < WARPS; ++owner) parts[owner][self][i][lane()] = part[i][start + owner];
    __syncthreads();
    UNROLL for (int i = 0; i < STRIPS; ++i)
      UNROLL for (int writer = 0; writer < WARPS; ++writer) {
        const Fragment theirs = parts[self][writer][i][lane()];
        UNROLL for (int e = 0; e < 4; ++e) owned[i][slab].at[e] += theirs.at[e];
      }
  }
  // [end: warp exchange]
};
