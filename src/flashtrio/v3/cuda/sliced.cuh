// What the forward and the backward share above head dim 256, where no warpgroup can hold a 64-row result.
//
// A work tile keeps 64 tokens fixed in shared memory, while blocks of 64 others go past. The warpgroups form a line:
//
//   - The scorer multiplies a fixed tile with a streamed one, which arrives in slices of channels through a small ring.
//     It turns the scores into weights, and leaves those in shared memory.
//   - Two adders each hold half of the result's channels. They add the weights times their half of the held tile.
//
// In the forward, Q is fixed, K is streamed and V is held. The backward runs three times, in other pairings.
#pragma once
#include "staging.cuh"
#include "tile_scheduler.cuh"

static_assert(BLOCK_Q == CONSUMER_ROWS && BLOCK_K == CONSUMER_ROWS);
constexpr int HALF_DIM = VALUE_DIM / 2;
constexpr int HALF_SLABS = VALUE_SLABS / 2;
// ptxas refuses an instruction that needs more registers than a thread is launched with, which is 128.
constexpr int MATMUL_DIM = HALF_DIM < 256 ? HALF_DIM : 128;
constexpr int SLICES = HEAD_SLABS / SLICE_SLABS;
constexpr int WORK_STAGES = 2;

using Weights = SharedTile<BLOCK_K, SLAB_ROW_BYTES>;  // keys x queries
using HalfSum = Accumulator<HALF_DIM>;

// A walk is the steps of one work tile. This one belongs to a tile of queries, and goes over its blocks of keys.
struct WalkOverKeys {
  using Coord = ForwardTileCoord;
  static constexpr bool QUERIES_ARE_FIXED = true;
  const ForwardTileScheduler& scheduler;
  ForwardWorkTile work;
  int n_block = work.num_n_blocks - 1;

  static INLINE WalkOverKeys take(const ForwardTileScheduler& scheduler, bool is_first) {
    return {scheduler, is_first ? scheduler.first_work() : scheduler.next_work()};
  }
  static INLINE WalkOverKeys of_warp(const ForwardTileScheduler& scheduler, Coord coord, int rows_ahead) {
    return {scheduler, scheduler.work_of_warp(coord, rows_ahead)};
  }

  INLINE bool is_valid() const { return work.is_valid(); }
  INLINE bool is_last() const { return n_block == 0; }
  INLINE void advance() { --n_block; }
  INLINE Corner fixed() const { return work.queries(); }
  INLINE Corner passing() const { return scheduler.keys(work, n_block); }
  INLINE Corner result() const { return work.output(); }
  INLINE int head() const { return work.query_head; }
  INLINE int row() const { return work.row; }
  INLINE int col() const { return work.key_blocks.start(n_block); }
};

// Extra holds whatever else the scorer passes to the adders with a tile of weights.
template <class Walk, class Extra>
struct SlicedShared {
  SharedTile<CONSUMER_ROWS> fixed[FIXED_TILES];
  SharedTile<CONSUMER_ROWS, SLICE_SLABS * SLAB_ROW_BYTES> slices[SLICE_STAGES];
  SharedTile<CONSUMER_ROWS, HALF_SLABS * SLAB_ROW_BYTES> held[2];
  Weights weights[WEIGHT_STAGES];
  Extra extra;
  typename Walk::Coord work[WORK_STAGES];
  Pipeline<WORK_STAGES> work_pipeline;
  Pipeline<1> fixed_pipeline;
  Pipeline<SLICE_STAGES> slice_pipeline;
  Pipeline<1> held_pipeline[2];
  Pipeline<WEIGHT_STAGES> weight_pipeline;

  INLINE void init() {
    static_assert(sizeof(*this) <= SHARED_BYTES, "v3/sliced.py counts shared memory differently");
    work_pipeline.init(32 + 3 * 128);
    fixed_pipeline.init(4, FIXED_TILES);
    slice_pipeline.init(4);
    held_pipeline[0].init(4);
    held_pipeline[1].init(4);
    weight_pipeline.init(2 * 128, 128);
    fence_async_shared();
  }

  // The whole warp must call this.
  template <class Scheduler>
  INLINE Walk wait_for_work(const Scheduler& scheduler, PipelineState<WORK_STAGES>& state, int rows_ahead) {
    work_pipeline.wait(state);
    const Walk walk = Walk::of_warp(scheduler, work[state.stage()], rows_ahead);
    work_pipeline.release_by_thread(state);
    return walk;
  }
};

// One thread takes the work tiles and passes them on. It loads the fixed tiles, and the streamed ones slice by slice.
template <class Walk, class Scheduler, class Shared>
INLINE void stream_slices(const Scheduler& scheduler, Shared& shared, const TensorMap* const (&fixed)[2],
                          const TensorMap& streamed) {
  PipelineState<SLICE_STAGES> state;
  for (u32 tiles_done = 0;; ++tiles_done) {
    Walk walk = Walk::take(scheduler, tiles_done == 0);
    Barrier& work_full = shared.work_pipeline.acquire({tiles_done});
    shared.work[tiles_done % WORK_STAGES] = walk.work;
    work_full.arrive();
    if (!walk.is_valid()) {
      return;
    }
    UNROLL
    for (int i = 0; i < FIXED_TILES; ++i) {
      prefetch_to_l2(*fixed[i], walk.fixed());
    }
    Barrier& fixed_full = shared.fixed_pipeline.acquire({tiles_done});
    UNROLL
    for (int i = 0; i < FIXED_TILES; ++i) {
      load_tile(shared.fixed[i], *fixed[i], walk.fixed(), fixed_full);
    }
    ROLLED
    for (;; walk.advance()) {
      const Corner at = walk.passing();
      ROLLED
      for (int slice = 0; slice < SLICES; ++slice, state.advance()) {
        load_tile(shared.slices[state.stage()], streamed, at, shared.slice_pipeline.acquire(state),
                  slice * SLICE_SLABS);
      }
      if (walk.is_last()) {
        break;
      }
    }
  }
}

// Another warp loads the held tiles, so that neither kind of load waits behind the other.
template <class Scheduler, class Shared>
INLINE void load_held_tiles(const Scheduler& scheduler, Shared& shared, const TensorMap& held) {
  PipelineState<WORK_STAGES> work_state;
  PipelineState<1> state;
  for (;; __syncwarp()) {
    auto walk = shared.wait_for_work(scheduler, work_state, 0);
    if (!walk.is_valid()) {
      return;
    }
    ROLLED
    for (; lane() == 0; walk.advance()) {
      const Corner at = walk.passing();
      ROLLED
      for (int half = 0; half < 2; ++half) {
        load_tile(shared.held[half], held, at, shared.held_pipeline[half].acquire(state), half * HALF_SLABS);
      }
      state.advance();
      if (walk.is_last()) {
        break;
      }
    }
  }
}

// The scorer's ends of the pipelines.
template <class Walk, class Shared>
struct Scorer {
  Shared& shared;
  PipelineState<WORK_STAGES> work_state;
  PipelineState<1> fixed_state;
  PipelineState<SLICE_STAGES> slice_state;
  PipelineState<1> held_state;
  PipelineState<WEIGHT_STAGES> weight_state;

  // Multiplies a fixed tile with the streamed one, and waits for the result. A row of it is a query.
  // If `announces`, the weights of the step before go to the adders near the end. Their matmuls then fill the time
  // that this step's softmax takes, instead of delaying these.
  INLINE void multiply_streamed(Accumulator<BLOCK_K>& c, int fixed, bool announces) {
    constexpr int RUNNING = SLICE_STAGES > 3;  // A short ring needs each slice back as soon as it can have it.
    PipelineState<SLICE_STAGES> oldest = slice_state;
    c.pin();
    UNROLL
    for (int slice = 0; slice < SLICES; ++slice) {
      shared.slice_pipeline.wait(slice_state);
      start<SLICE_SLABS>(c, fixed, slice, shared.slices[slice_state.stage()]);
      slice_state.advance();
      if (slice == SLICES - 2 && announces) {
        announce_weights();
      }
      if (slice >= RUNNING) {
        wait_for_matmuls<RUNNING>();
        shared.slice_pipeline.release_by_warp(oldest);
      }
    }
    if constexpr (RUNNING) {
      wait_for_matmuls<0>();
      shared.slice_pipeline.release_by_warp(oldest);
    }
    c.pin();
  }

  // Starts the same with the held tile, which the adders release.
  INLINE void start_with_held(Accumulator<BLOCK_K>& c, int fixed) {
    c.pin();
    UNROLL
    for (int half = 0; half < 2; ++half) {
      shared.held_pipeline[half].wait(held_state);
      start<HALF_SLABS>(c, fixed, half, shared.held[half]);
    }
    held_state.advance();
  }

  INLINE void store_weights(const Packed<BLOCK_K>& weights, int warp) {
    shared.weight_pipeline.acquire(weight_state);
    store_transposed(shared.weights + weight_state.stage(), weights, warp);
    fence_async_shared();
  }

  INLINE void announce_weights() {
    shared.weight_pipeline.full[weight_state.stage()].arrive();
    weight_state.advance();
  }

 private:
  // Starts the product over the run of SLABS slabs that has this index.
  template <int SLABS, class Tile>
  INLINE void start(Accumulator<BLOCK_K>& c, int fixed, int index, const Tile& passing) {
    const int first = 4 * SLABS * index;
    if constexpr (Walk::QUERIES_ARE_FIXED) {
      start_partial_product<SLABS * SLAB_WORDS>(c, Rows(shared.fixed[fixed]), first, Rows(passing), 0, index > 0);
    } else {
      start_partial_product<SLABS * SLAB_WORDS>(c, Rows(passing), 0, Rows(shared.fixed[fixed]), first, index > 0);
    }
  }
};

// An adder. `warp` is counted over both. before_step(sum, stage, is_last) may read that stage's Extra, and
// store(sum, walk, staging, first_slab) writes a finished work tile.
template <class Walk, class Scheduler, class Shared, class BeforeStep, class Store>
INLINE void add_up(const Scheduler& scheduler, Shared& shared, int warp, BeforeStep before_step, Store store) {
  const int half = warp / 4;
  PipelineState<WORK_STAGES> work_state;
  PipelineState<1> held_state;
  PipelineState<WEIGHT_STAGES> weight_state;
  HalfSum sum{};
  while (true) {
    Walk walk = shared.wait_for_work(scheduler, work_state, warp % 4 * 16);
    if (!walk.is_valid()) {
      return;
    }
    ROLLED
    for (bool is_first = true;; is_first = false, walk.advance()) {
      shared.held_pipeline[half].wait(held_state);
      shared.weight_pipeline.wait(weight_state);
      before_step(sum, weight_state.stage(), walk.is_last());
      const Weights& weights = shared.weights[weight_state.stage()];
      sum.pin();
      UNROLL
      for (int first = 0; first < HALF_DIM; first += MATMUL_DIM) {
        auto& part = reinterpret_cast<Accumulator<MATMUL_DIM>&>(sum.at[first / 2]);
        const Columns held(shared.held[half], first / SLAB_WORDS);
        if constexpr (Walk::QUERIES_ARE_FIXED) {
          start_partial_product<BLOCK_K>(part, Columns(weights), 0, held, 0, !is_first);
        } else {
          start_partial_product<BLOCK_Q>(part, Rows(weights), 0, held, 0, !is_first);
        }
      }
      wait_for_matmuls<0>();
      sum.pin();
      shared.weight_pipeline.release_by_thread(weight_state);
      if (walk.is_last()) {
        break;
      }
      shared.held_pipeline[half].release_by_warp(held_state);
    }

    // The epilogue stages the result in the place of the last held tile.
    sync_warpgroup(half);
    store(sum, walk, reinterpret_cast<Staging*>(shared.held + half) + warp % 4 * HALF_SLABS, half * HALF_SLABS);
    wait_for_stores();
    shared.held_pipeline[half].release_by_warp(held_state);
  }
}

// The body of a kernel of four warpgroups.
template <class Walk, class Scheduler, class Shared, class Score, class Add>
INLINE void take_sliced_role(const Scheduler& scheduler, Shared& shared, const TensorMap* const (&fixed)[2],
                             const TensorMap& streamed, const TensorMap& held, Score score, Add add) {
  if (threadIdx.x == 0) {
    shared.init();
  }
  __syncthreads();

  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers_to<32>();
    if (warp == 1) {
      load_held_tiles(scheduler, shared, held);
    } else if (warp == 0 && elected()) {
      stream_slices<Walk>(scheduler, shared, fixed, streamed);
    }
  } else if (warp < 8) {
    grow_registers_to<144>();
    score(warp - 4);
  } else {
    grow_registers_to<168>();
    add(warp - 8);
  }
}
