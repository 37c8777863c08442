// Loading an e4m3 cache. Each thread of the producer gathers bytes into a staging buffer of its own, and some tiles
// later widens them to float16 in the ring. The consumers then do not know the difference.
#pragma once
#include "page_loader.cuh"

template <class Tile>
struct Widener {
  static constexpr int STEPS = GRAIN / 8;  // Four lanes share a row, and 64 bytes of it become one slab.
  using Staged = uint4[STEPS][Tile::SLABS][128];

  Staged* staged;  // RAW_STAGES of them
  Tile* tiles;
  Pipeline<STAGES>& ring;
  PipelineState<STAGES> ring_state;
  PipelineState<RAW_STAGES> newest, oldest;
  int pending = 0;

  INLINE void load(const GrainLoader& grain, const Strided& x, u32 row_bytes) {
    Staged& into = staged[newest.stage()];
    grain.gather<4, Tile::SLABS>(x, row_bytes,
                                 [&](int step, int slab) { return shared_address(&into[step][slab][threadIdx.x]); });
    commit_gathers();
    newest.advance();
    if (++pending == RAW_STAGES) {
      wait_for_gathers<RAW_STAGES - 1>();
      widen_oldest();
    }
  }

  INLINE void drain() {
    ROLLED
    while (pending) {
      commit_gathers();
      wait_for_gathers<0>();
      widen_oldest();
    }
  }

 private:
  INLINE void widen_oldest() {
    const Staged& from = staged[oldest.stage()];
    uint4 bytes[STEPS][Tile::SLABS];
    UNROLL
    for (int i = 0; i < STEPS * Tile::SLABS; ++i) {
      bytes[i % STEPS][i / STEPS] = from[i % STEPS][i / STEPS][threadIdx.x];
    }
    Barrier& full = ring.acquire(ring_state);
    char* tile = tiles[ring_state.stage()].slab[0];
    const u32 at = Tile::swizzled(threadIdx.x / 32 * GRAIN + lane() / 4, lane() % 4 * 32);
    UNROLL
    for (int i = 0; i < STEPS * Tile::SLABS; ++i) {
      char* rows = tile + Tile::offset(i % STEPS * 8, i / STEPS * SLAB_ROW_BYTES);
      const auto [x, y, z, w] = bytes[i % STEPS][i / STEPS];
      *reinterpret_cast<uint4*>(rows + at) = widen_e4m3(x, y);
      *reinterpret_cast<uint4*>(rows + (at ^ 16)) = widen_e4m3(z, w);
    }
    __syncwarp();
    full.arrive_for_warp();
    ring_state.advance();
    oldest.advance();
    --pending;
  }
};
