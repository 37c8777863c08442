// A warp's 16 finished rows, on their way to HBM through shared memory and TMA.
#pragma once
#include "wgmma.cuh"

struct alignas(1024) Staging { char slab[16 * SLAB_ROW_BYTES]; };

// ROOM slabs go at a time, behind one fence.
template <int ROOM> INLINE void store_staged(const Packed<VALUE_DIM>& rows, const TensorMap& map, Corner at, Staging* staging) {
  UNROLL for (int first = 0; first < VALUE_SLABS; first += ROOM) {
    const int last = min(first + ROOM, VALUE_SLABS);
    await_stores(), __syncwarp();
    UNROLL for (int i = 4 * first; i < min(4 * last, VALUE_DIM / 16); ++i) {
      const int swizzled = (i % 4 * 2 + lane() / 16) ^ lane() % 8;
      store_matrices(shared_address(staging + i / 4 % ROOM) + lane() % 16 * SLAB_ROW_BYTES + swizzled * 16, rows.at + 4 * i);
    }
    publish_to_async_units(), __syncwarp();
    UNROLL for (int slab = first; slab < last; ++slab) store_slab(map, at, slab, shared_address(staging + slab % ROOM));
  }
}
