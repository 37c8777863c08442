// What all warps of the backward's main kernel share: its arguments, its shared memory and the steps of a work tile.
#pragma once
#include "pair_mask.cuh"
#include "score_mod.cuh"
#include "tile_scheduler.cuh"
#include "workspace.cuh"

using WorkTile = BackwardWorkTile;
using BlockOrder = block_info::BackwardOrder<DETERMINISTIC>;

// The ring of dq_ring.cuh. v3/backward/launch.py packs this.
struct Ring {
  u32 groups;           // in the whole batch
  u32 size, lag, tail;  // in groups
  u32 pairs_per_group;
  u32 pairs_per_tile;
};

// v3/backward/launch.py packs this.
struct Arguments {
  TensorMap q, dout, k, v, dq, dk, dv;
  Workspace workspace;
  Ring ring;
  BackwardTileScheduler scheduler;
  ScoreModParams score_mod;
  int heads_per_split;  // how many query heads a work tile sums dK and dV over
  int num_splits;       // into how many work tiles a GQA group is split
  u32 late_groups;      // This many groups, from the first, are prepared while this kernel runs. See preprocess.cu.
  float scale;
  float unit;       // of the scores, as score_mod.cuh defines it
  float unit_log2;  // unit * log2(e)
};

// A step of a work tile is one m_block of one query head. The head changes fastest, which keeps work tiles of different
// lengths side by side in L2. Under a window each work tile has queries of its own, and L2 has room for only one head.
struct Step {
  int head_in_split;
  int m_block;

  INLINE explicit Step(const WorkTile& work)
      : head_in_split(0), m_block(BlockOrder::first_m_block(work.m_block_min, work.m_block_max)) {}

  INLINE bool is_last(const Arguments& args, const WorkTile& work) const {
    return m_block == BlockOrder::last_m_block(work.m_block_min, work.m_block_max) &&
           head_in_split == args.heads_per_split - 1;
  }

  INLINE void advance(const Arguments& args, const WorkTile& work) {
    if constexpr (WINDOW) {
      const bool ends_head = m_block == BlockOrder::last_m_block(work.m_block_min, work.m_block_max);
      head_in_split += ends_head;
      m_block = ends_head ? Step(work).m_block : BlockOrder::next_m_block(m_block);
    } else if (++head_in_split == args.heads_per_split) {
      head_in_split = 0;
      m_block = BlockOrder::next_m_block(m_block);
    }
  }

  // With SPARSE, `m_block` counts the entries of the work tile's list.
  INLINE ListEntry entry(const Arguments& args, const WorkTile& work) const {
    return args.scheduler.lists.entry(work.list + m_block);
  }
  INLINE int block(const Arguments& args, const WorkTile& work) const {
    return SPARSE ? entry(args, work).block() : m_block;
  }
  INLINE int row(const Arguments& args, const WorkTile& work) const { return block(args, work) * BLOCK_Q; }

  // With DETERMINISTIC, how many work tiles add to this step's dQ before this one does.
  INLINE u32 turn(const Arguments& args, const WorkTile& work) const {
    return SPARSE ? args.scheduler.lists.turns[work.list + block(args, work)]
                  : BlockOrder::earlier_n_blocks(work.seqlen_info, row(args, work), work.col);
  }

  INLINE int head(const Arguments& args, const WorkTile& work) const {
    return work.head * args.heads_per_split + head_in_split;
  }

  INLINE Corner queries(const Arguments& args, const WorkTile& work) const {
    return work.seqlen_info.queries.corner(head(args, work), row(args, work));
  }

  // The step's index in the workspace.
  INLINE u32 index(const Arguments& args, const WorkTile& work) const {
    const Span span = work.seqlen_info.queries;
    return args.workspace.index(span.batch(), head(args, work),
                                Seqlens::first_slot(span.start(), work.batch, BLOCK_Q) + block(args, work));
  }

  INLINE const LseDeltaFloat32& lse_delta_in_hbm(const Arguments& args, const WorkTile& work) const {
    return args.workspace.lse_delta_float32[index(args, work)];
  }
};

// The masks of a step, for a warp whose scores start at the key `key`, and `rows_ahead` queries into the step's.
// `more_marked` says whether the step's tile may be marked, and is updated for the next. A GQA group shares each tile.
template <int COLS, bool TRANSPOSED>
INLINE auto masks_of(const Arguments& args, const WorkTile& work, const Step& step, bool& more_marked, int rows_ahead,
                     int key) {
  const WarpPlace place{args.score_mod.sequence(work.batch), step.head(args, work), rows_ahead, key};
  const StepMasks<COLS, /*BY_KEYS=*/true, TRANSPOSED> masks(extras_of(args), args.scheduler.lists, work.list,
                                                            step.m_block, more_marked, place);
  if (SPARSE && more_marked) {
    more_marked = masks.entry.is(ListEntry::MORE_MARKED) || step.head_in_split < args.heads_per_split - 1;
  }
  return masks;
}

// With SPARSE, a consumer calls this before its first step, for the ROWS rows of K or V from `first` on that it
// multiplies.
template <int ROWS, class Tile>
INLINE void clear_unseen(Tile& tile, int first, const Arguments& args, const WorkTile& work) {
  const TileLists& lists = args.scheduler.lists;
  if (const int row = threadIdx.x % 128; row < ROWS) {
    clear_if_unseen(tile, first + row, lists, lists.plane(work.batch, work.head), work.col);
  }
  sync_warpgroup(threadIdx.x / 128 - 1);
}

constexpr int CONSUMER_WARPS = 8;
constexpr int WRITERS = 2;  // the warps that add dQ into HBM, one for each consumer
constexpr int WORK_STAGES = 2;

// Exchange holds what the consumers pass to each other and to their writers. narrow.cu and wide.cu each define one.
template <class Exchange>
struct SharedWith {
  // This shares the pipeline of Q. It comes first because memcheck assumes that an operand's rows have 32 bytes.
  SharedLseDelta lse_delta[Q_STAGES];
  BackwardTileCoord work[WORK_STAGES];
  Pipeline<WORK_STAGES> work_pipeline;
  Pipeline<K_STAGES> k_pipeline;
  Pipeline<Q_STAGES> q_pipeline;
  Pipeline<DO_STAGES> do_pipeline;
  Pipeline<1> v_pipeline;
  Pipeline<1> dq_pipeline[2];
  Pipeline<1> zeroer_pipeline;
  Pipeline<2> exchange_pipeline;
  SharedTile<BLOCK_K> k[K_STAGES];
  ValueTile<BLOCK_K> v;
  SharedTile<BLOCK_Q> q[Q_STAGES];
  ValueTile<BLOCK_Q> dout[DO_STAGES];
  Exchange exchange;

  // The whole warp must call this.
  INLINE WorkTile wait_for_work(const Arguments& args, u32 tiles_done) {
    PipelineState<WORK_STAGES> state{tiles_done};
    work_pipeline.wait(state);
    const WorkTile next = args.scheduler.work_of_warp(work[state.stage()]);
    work_pipeline.release_by_thread(state);
    return next;
  }
};
