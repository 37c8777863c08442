// Storing a warp's 16 finished rows through shared memory and TMA. The forward's and narrow.cu's epilogues share this.
#pragma once
#include "wgmma.cuh"

// A buffer in shared memory for one slab of those rows, from which TMA stores them.
struct alignas(1024) Staging {
  char slab[16 * SLAB_ROW_BYTES];
};

// Stores rows of O, dK or dV through BUFFERS staging buffers. That many slabs go at a time, behind one fence.
template <int BUFFERS>
INLINE void store_staged(const Packed<VALUE_DIM>& rows, const TensorMap& map, Corner at, Staging* staging) {
  UNROLL
  for (int first = 0; first < VALUE_SLABS; first += BUFFERS) {
    const int last = min(first + BUFFERS, VALUE_SLABS);
    wait_for_stores();
    __syncwarp();
    UNROLL
    for (int i = 4 * first; i < min(4 * last, VALUE_DIM / 16); ++i) {
      const int swizzled = (i % 4 * 2 + lane() / 16) ^ lane() % 8;
      store_matrices(shared_address(staging + i / 4 % BUFFERS) + lane() % 16 * SLAB_ROW_BYTES + swizzled * 16,
                     rows.at + 4 * i);
    }
    fence_async_shared();
    __syncwarp();
    UNROLL
    for (int slab = first; slab < last; ++slab) {
      store_slab(map, at, slab, shared_address(staging + slab % BUFFERS));
    }
  }
}
