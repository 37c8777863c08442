// Which work tile a thread block takes next.
//
// The kernels are persistent: one thread block stays on each SM, and takes work tiles until none are left. A work tile
// is one block of tokens of one head: queries in the forward, and keys in the backward. The producer gets each tile
// from an atomic counter, and passes its coordinates to the other warps through shared memory.
#pragma once
#include "block_info.cuh"
#include "tile_lists.cuh"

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
  int head;          // With SPLIT_KV each split counts as a head, and has an output of its own.
  int row;           // the first query
  int num_n_blocks;  // It is zero after the last work tile.
};

struct ForwardWorkTile : ForwardTileCoord {
  SeqlenInfo seqlen_info;
  block_info::KeyBlocks key_blocks;
  int query_head;
  u32 list;        // with SPARSE, where its list starts
  int last_block;  // on that list. Only the producer knows it.

  INLINE bool is_valid() const { return num_n_blocks; }
  INLINE Corner queries(int rows_ahead = 0) const { return seqlen_info.queries.corner(query_head, row + rows_ahead); }
  INLINE Corner output() const { return seqlen_info.queries.corner(head, row); }

  // Whether a warp's 16 queries lie past the end, or `in_first_block` see none of that block's keys.
  INLINE bool is_idle(bool in_first_block) const {
    const bool sees_none =
        CAUSAL && in_first_block && seqlen_info.keys_end(row + 15) <= key_blocks.start(num_n_blocks - 1);
    return sees_none || row >= seqlen_info.queries.length;
  }
};

// v3/arguments.py packs this.
struct ForwardTileScheduler {
  TileScheduler tiles;
  Seqlens seqlens;
  int gqa_group;   // how many heads share a head of K and V
  int first_row;   // of the first work tile. It is below zero where the tiles are aligned with the last query.
  u32 num_splits;  // With SPLIT_KV, the keys of a head are cut into this many runs.
  int keys_per_split;
  TileLists lists;

  INLINE ForwardWorkTile first_work() const { return work_from(blockIdx.x); }
  INLINE ForwardWorkTile next_work() const { return work_for(tiles.next_index()); }
  INLINE ForwardWorkTile work_for(u32 ticket) const { return work_from(gridDim.x + ticket); }  // It is the counter's.

  // The work tile as one consumer warp sees it: `row` is the warp's own first query, `rows_ahead` rows into the tile.
  // The whole warp must call this.
  INLINE ForwardWorkTile work_of_warp(ForwardTileCoord coord, int rows_ahead) const {
    const int batch = uniform(coord.batch);
    const int head = uniform(coord.head);
    const int row = uniform(coord.row);
    const SeqlenInfo seqlen_info = seqlens.info(batch).made_uniform();
    // A warp before the first query is moved past the last, where nothing is stored.
    const int own_row = CAUSAL && !VARLEN && row + rows_ahead < 0 ? seqlen_info.queries.length : row + rows_ahead;
    return {{batch, head, own_row, uniform(coord.num_n_blocks)},
            seqlen_info,
            {first_key_of(seqlen_info, head, row)},
            query_head_of(head),
            list_of(batch, head, row)};
  }

  // Where a block of K or V lies.
  INLINE Corner keys(const ForwardWorkTile& work, int n_block) const {
    return work.seqlen_info.keys.corner(u32(work.head) / gqa_group, work.key_blocks.start(n_block));
  }

 private:
  INLINE int query_head_of(u32 head) const { return SPLIT_KV ? head / num_splits : head; }

  INLINE int first_key_of(const SeqlenInfo& seqlen_info, u32 head, int row) const {
    return SPARSE ? 0 : SPLIT_KV ? head % num_splits * keys_per_split : block_info::first_key(seqlen_info, row);
  }

  INLINE u32 list_of(int batch, int head, u32 row) const {
    return SPARSE ? lists.start(batch, head, row / BLOCK_Q) : 0;
  }

  // Starts at `index`, and skips the VARLEN slots that have no queries.
  INLINE ForwardWorkTile work_from(u32 index) const {
    for (; index < tiles.num_tiles; index = gridDim.x + tiles.next_index()) {
      const BlockCoord coord = seqlens.locate(QUERIES, tiles.coord(index), BLOCK_Q);
      const SeqlenInfo seqlen_info = seqlens.info(coord.batch);
      if constexpr (SPARSE) {
        const LineHead line = lists.head_of(coord.batch, coord.head, tiles.num_blocks - 1 - coord.block);
        const int row = line.line * BLOCK_Q;
        const u32 list = list_of(coord.batch, coord.head, row);
        return {{coord.batch, coord.head, row, line.count}, seqlen_info, {0}, coord.head, list, line.last_block};
      }
      const int row = coord.block * BLOCK_Q + (CAUSAL && !VARLEN ? first_row : 0);
      const int first_key = first_key_of(seqlen_info, coord.head, row);
      const int num_keys = block_info::num_keys(seqlen_info, row, first_key);
      if (VARLEN && row >= seqlen_info.queries.length) {
        continue;
      }
      const int num_n_blocks = block_info::num_n_blocks(SPLIT_KV ? min(num_keys, keys_per_split) : num_keys);
      return {{coord.batch, coord.head, row, num_n_blocks}, seqlen_info, {first_key}, query_head_of(coord.head)};
    }
    return {};
  }
};

// The backward

// BLOCK_K keys of one head, as the producer passes them on.
struct alignas(16) BackwardTileCoord {
  int batch;
  int head;         // If GQA groups are split, each split counts as a head.
  int col;          // the first key. It is -1 after the last work tile.
  int m_block_min;  // With SPARSE, m_blocks count the entries of a list, from 0. The producer passes their number here.
};

struct BackwardWorkTile : BackwardTileCoord {
  SeqlenInfo seqlen_info;
  int m_block_max;
  u32 list;  // with SPARSE, where its list starts

  // Where K and V lie. Keys that no query sees may hold NaN, so for them this points past the end of the sequence,
  // where TMA reads zeros.
  INLINE Corner keys_to_load(int kv_head) const {
    const SeqlenInfo& info = seqlen_info;
    const bool unseen = (VARLEN && !info.queries.length) || (WINDOW && info.last_query(col + BLOCK_K - 1) < 0);
    return info.keys.corner(kv_head, unseen ? info.keys.length : col);
  }
};

// v3/backward/key_tiles.py packs this.
struct BackwardTileScheduler {
  TileScheduler tiles;
  Seqlens seqlens;
  u32 num_m_blocks;  // in each head
  // If a few keys meet many queries, the queries are cut into parts, each with work tiles and a dK and dV of its own.
  // Only a dense batch without a mask has more than one part.
  u32 num_parts;
  u32 blocks_per_part;
  TileLists lists;  // If heads differ in their lists, each split of a GQA group is one head.

  static constexpr bool HAS_PARTS = !CAUSAL && !VARLEN && !SPARSE;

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
      if constexpr (SPARSE) {
        const LineHead line = lists.head_of(coord.batch, coord.head, coord.block);
        return {coord.batch, coord.head, line.line * BLOCK_K, line.count};
      }
      if constexpr (HAS_PARTS) {
        const u32 part = u32(coord.block) % num_parts;
        return {coord.batch, coord.head, int(u32(coord.block) / num_parts * BLOCK_K), int(part * blocks_per_part)};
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

  INLINE BackwardWorkTile work_of(BackwardTileCoord coord, SeqlenInfo seqlen_info) const {
    if constexpr (SPARSE) {
      const u32 list = lists.start(coord.batch, coord.head, u32(coord.col) / BLOCK_K);
      return {{coord.batch, coord.head, coord.col, 0}, seqlen_info, coord.m_block_min - 1, list};
    }
    const u32 end = HAS_PARTS ? min(coord.m_block_min + blocks_per_part, num_m_blocks) : num_m_blocks;
    return {coord, seqlen_info, block_info::m_block_max(seqlen_info, coord.col, end)};
  }

  // The whole warp must call this.
  INLINE BackwardWorkTile work_of_warp(BackwardTileCoord coord) const {
    coord = {uniform(coord.batch), uniform(coord.head), uniform(coord.col), uniform(coord.m_block_min)};
    return work_of(coord, seqlens.info(coord.batch).made_uniform());
  }

  INLINE u32 part_of(const BackwardWorkTile& work) const { return HAS_PARTS ? work.m_block_min / blocks_per_part : 0; }

  // Where a work tile's dK and dV go.
  INLINE Corner gradient_corner(const BackwardWorkTile& work, int rows_ahead = 0) const {
    const int head = HAS_PARTS ? work.head * num_parts + part_of(work) : work.head;
    return work.seqlen_info.keys.corner(head, work.col + rows_ahead);
  }
};
