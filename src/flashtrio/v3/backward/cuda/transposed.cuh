// A warpgroup's 64 x COLS matrix in shared memory, transposed: COLS rows of one slab.
#pragma once
#include "wgmma.cuh"

INLINE u32 transposed_address(const void* slab, int warp) {
  const u32 row = lane() / 16 * 8 + lane() % 8, byte = warp % 4 * 32 + lane() / 8 % 2 * 16;
  return shared_address(slab) + SharedTile<16, SLAB_ROW_BYTES>::swizzled(row, byte);
}

template <int COLS> INLINE void store_transposed(void* slab, const Packed<COLS>& x, int warp) {
  UNROLL for (int i = 0; i < COLS; i += 16)
    store_matrices_transposed(transposed_address(slab, warp) + i * SLAB_ROW_BYTES, x.at + i / 4);
}
