// Which work tile a thread block takes next.
//
// The kernels are persistent: one thread block stays on each SM, and takes work tiles until none are left. A work tile
// is one block of tokens of one head: queries in the forward, and keys in the backward. The producer gets each tile
// from an atomic counter, and passes its coordinates to the other warps through shared memory.
#pragma once
#include "block_info.cuh"

// The counter, and the order of the work tiles. v3/arguments.py packs this.
struct TileScheduler {
  u32* counter;  // It is zero at the launch, and zero again at the end.
  u32 num_tiles;
  u32 num_blocks;  // in each head
  u32 num_heads;
  u32 tail_heads;  // how many heads are left to the end, and then worked on together
  u32 last_count;  // what the last increment of the launch returns

  // Heads come one after another, so that tiles which stream the same tokens find them in L2. The kernel should end on
  // short tiles, and under the causal mask a higher block is a longer tile. So within a head, and within the tail, the
  // highest blocks come first.
  INLINE BlockCoord coord(u32 index) const {
    const u32 from_end = num_tiles - 1 - index;
    const bool in_tail = from_end < tail_heads * num_blocks;
    const u32 width = in_tail ? tail_heads : num_blocks;
    const u32 major = from_end / width;
    const u32 minor = from_end % width;
    const u32 batch_and_head = in_tail ? minor : major;
    return {int(batch_and_head / num_heads), int(batch_and_head % num_heads), int(in_tail ? major : minor)};
  }

  // The last increment of the launch wraps the counter back to zero.
  INLINE u32 next_index() const { return atomicInc(counter, last_count); }
};

// The forward

// BLOCK_Q queries of one head, as the producer passes them on.
struct alignas(16) ForwardTileCoord {
  int batch;
  int head;
  int row;           // the first query
  int num_n_blocks;  // It is zero after the last work tile.
};

struct ForwardWorkTile : ForwardTileCoord {
  SeqlenInfo seqlen_info;
  block_info::KeyBlocks key_blocks;

  INLINE bool is_valid() const { return num_n_blocks; }
  INLINE Corner queries(int rows_ahead = 0) const { return seqlen_info.queries.corner(head, row + rows_ahead); }
};

// v3/arguments.py packs this.
struct ForwardTileScheduler {
  TileScheduler tiles;
  Seqlens seqlens;
  int gqa_group;  // how many query heads share a head of K and V

  INLINE ForwardWorkTile first_work() const { return work_from(blockIdx.x); }
  INLINE ForwardWorkTile next_work() const { return work_from(gridDim.x + tiles.next_index()); }

  // The work tile as one consumer warp sees it: `row` is the warp's own first query, `rows_ahead` rows into the tile.
  // The whole warp must call this.
  INLINE ForwardWorkTile work_of_warp(ForwardTileCoord coord, int rows_ahead) const {
    const int batch = uniform(coord.batch);
    const int head = uniform(coord.head);
    const int row = uniform(coord.row);
    const SeqlenInfo seqlen_info = seqlens.info(batch).made_uniform();
    return {{batch, head, row + rows_ahead, uniform(coord.num_n_blocks)},
            seqlen_info,
            {block_info::first_key(seqlen_info, row)}};
  }

 private:
  // Starts at `index`, and skips the VARLEN slots that have no queries.
  INLINE ForwardWorkTile work_from(u32 index) const {
    for (; index < tiles.num_tiles; index = gridDim.x + tiles.next_index()) {
      const BlockCoord coord = seqlens.locate(QUERIES, tiles.coord(index), BLOCK_Q);
      const SeqlenInfo seqlen_info = seqlens.info(coord.batch);
      const int row = coord.block * BLOCK_Q;
      const int first_key = block_info::first_key(seqlen_info, row);
      const int num_keys = block_info::num_keys(seqlen_info, row, first_key);
      if (VARLEN && row >= seqlen_info.queries.length) {
        continue;
      }
      return {{coord.batch, coord.head, row, block_info::num_n_blocks(num_keys)}, seqlen_info, {first_key}};
    }
    return {};
  }
};

// The backward

// BLOCK_K keys of one head, as the producer passes them on.
struct alignas(16) BackwardTileCoord {
  int batch;
  int head;  // If GQA groups are split, each split counts as a head.
  int col;   // the first key. It is -1 after the last work tile.
  int m_block_min;
};

struct BackwardWorkTile : BackwardTileCoord {
  SeqlenInfo seqlen_info;
  int m_block_max;

  INLINE Corner keys(int head, int rows_ahead = 0) const { return seqlen_info.keys.corner(head, col + rows_ahead); }
};

// v3/backward/launch.py packs this.
struct BackwardTileScheduler {
  TileScheduler tiles;
  Seqlens seqlens;

  // A dQ writer may wait for an earlier work tile, so every earlier tile must be running. That is why a thread block
  // takes even its first tile from the counter. block_info::BackwardOrder explains FROM_DIAGONAL.
  template <bool FROM_DIAGONAL>
  INLINE BackwardTileCoord next_coord() const {
    while (true) {
      const u32 index = tiles.next_index();
      if (index >= tiles.num_tiles) {
        return {0, 0, -1, 0};
      }
      BlockCoord coord = tiles.coord(index);
      if constexpr (!FROM_DIAGONAL) {
        coord.block = tiles.num_blocks - 1 - coord.block;
      }
      coord = seqlens.locate(KEYS, coord, BLOCK_K);
      const SeqlenInfo seqlen_info = seqlens.info(coord.batch);
      const int col = coord.block * BLOCK_K;
      if (VARLEN && col >= seqlen_info.keys.length) {
        continue;
      }
      return {coord.batch, coord.head, col, block_info::m_block_min(seqlen_info, col)};
    }
  }

  static INLINE BackwardWorkTile work_of(BackwardTileCoord coord, SeqlenInfo seqlen_info, u32 num_m_blocks) {
    return {coord, seqlen_info, block_info::m_block_max(seqlen_info, coord.col, num_m_blocks)};
  }
};
