// Storing a warp's 16 finished rows through shared memory and TMA.
#pragma once
#include "wgmma.cuh"

// A buffer in shared memory for one slab of those rows, from which TMA stores them.
struct alignas(1024) Staging {
  char slab[16 * SLAB_ROW_BYTES];
};

// Stores rows of O or of a gradient through BUFFERS staging buffers. That many slabs go at a time, behind one fence.
// With ARE_FREE, no earlier store is still reading the buffers.
template <int BUFFERS, L2 HINT = L2::NORMAL, bool ARE_FREE = false, int COLS>
INLINE void store_staged(const Packed<COLS>& rows, const TensorMap& map, Corner at, Staging* staging,
                         int first_slab = 0) {
  UNROLL
  for (int first = 0; first < slabs_of(COLS); first += BUFFERS) {
    const int last = min(first + BUFFERS, slabs_of(COLS));
    if (first > 0 || !ARE_FREE) {
      wait_for_stores();
      __syncwarp();
    }
    UNROLL
    for (int i = 4 * first; i < min(4 * last, COLS / 16); ++i) {
      const int swizzled = (i % 4 * 2 + lane() / 16) ^ lane() % 8;
      store_matrices(shared_address(staging + i / 4 % BUFFERS) + lane() % 16 * SLAB_ROW_BYTES + swizzled * 16,
                     rows.at + 4 * i);
    }
    fence_async_shared();
    __syncwarp();
    UNROLL
    for (int slab = first; slab < last; ++slab) {
      store_slab<HINT>(map, at, first_slab + slab, shared_address(staging + slab % BUFFERS));
    }
  }
}
