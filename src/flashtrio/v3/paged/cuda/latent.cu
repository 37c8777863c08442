// Attention over MLA's latent cache: S = QV V^T + Q K^T with 512 and 64 channels, and O = P V.
//
// No warpgroup can hold 512 channels of O, so the roles are those of v3/cuda/sliced.cuh. The scorer computes S and the
// softmax, and two adders each hold half of O. A block of V serves both matmuls, so it is loaded once. Q and two blocks
// fill shared memory, and P takes the place of the block's K, which is no longer needed by then.
#include "page_loader.cuh"
#include "row_results.cuh"

constexpr int WARPS = 16;
constexpr int HALF_DIM = VALUE_DIM / 2;
constexpr int MATMUL_DIM = 128;                                        // for sliced.cuh's reason
using Wide = SharedTile<BLOCK_K, (VALUE_SLABS + 1) * SLAB_ROW_BYTES>;  // V's slabs, and then K's one
using Weights = SharedTile<BLOCK_K, SLAB_ROW_BYTES>;                   // keys x rows
static_assert(BLOCK_Q == CONSUMER_ROWS && BLOCK_K == CONSUMER_ROWS && HEAD_SLABS == 1);

struct Shared {
  Wide q;
  Wide tiles[STAGES];
  // What the adders multiply each row of O by: before they add a block, and after a work tile's last.
  float correction[STAGES][BLOCK_Q];
  float normalise[STAGES][BLOCK_Q];
  Barrier has_weights[STAGES];
  Channels<WARPS> channels;

  INLINE Weights& weights(int stage) { return *reinterpret_cast<Weights*>(tiles[stage].slab[VALUE_SLABS]); }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "config.py counts shared memory differently");

INLINE int own_row(int warp, int r) { return warp % 4 * 16 + 8 * r + lane() / 4; }

// Both stages are in use for most of the time, so the block that will follow is fetched as far as L2.
INLINE void load_blocks(const PagedCall& call, Shared& shared, int warp) {
  PipelineState<STAGES> state;
  produce(
      call, shared.channels, warp, [&](const Grain&, const Grain& grain, const Grain& after, int n_block, int blocks) {
        if (n_block == blocks) {
          return;
        }
        const bool evicts_first = uniform(grain.work.evicts_first);
        const bool is_in_boxes = grain.is_in_boxes();
        Barrier& full = shared.channels.ring.acquire(state);
        const Wide& tile = shared.tiles[state.stage()];
        if (is_in_boxes) {
          grain.for_each_box([&] { expect_for_warp(full, sizeof(Wide) / 4); },
                             [&](Corner at, int row) {
                               Grain::load_slabs<VALUE_SLABS>(&tile, call.v_map, at, row, full, evicts_first);
                               Grain::load_slabs<1>(tile.slab[VALUE_SLABS], call.k_map, at, row, full, evicts_first);
                             });
        } else {
          grain.gather_slabs<VALUE_SLABS>(&tile, call.v, 2 * VALUE_DIM);
          grain.gather_slabs<1>(tile.slab[VALUE_SLABS], call.k, 2 * HEAD_DIM);
          arrive_after_gathers(full);
        }
        state.advance();
        if (PREFETCHES && (PREFETCHES == 2 || call.plan.short_tiles.value > 1) && after.is_in_boxes()) {
          after.for_each_box([] {},
                             [&](Corner at, int) {
                               prefetch_to_l2<VALUE_SLABS>(call.v_map, at);
                               prefetch_to_l2<1>(call.k_map, at);
                             });
        }
      });
}

INLINE void score(const PagedCall& call, Shared& shared, int warp) {
  Channels<WARPS>& channels = shared.channels;
  PipelineState<WORK_STAGES> work_state;
  PipelineState<STAGES> state;
  Scores s{};
  Packed<BLOCK_K> p;
  Softmax softmax{call.results.unit * LOG2_E};
  auto share = [&](float* by_row, float first, float second) {
    if (lane() % 4 < 2) {
      by_row[own_row(warp, lane() % 2)] = lane() % 2 ? second : first;
    }
  };

  for (;; channels.work_pipeline.release_by_thread(work_state)) {
    const Work& work = channels.wait_for_work(work_state);
    const int blocks = uniform(work.blocks);
    if (!blocks) {
      return;
    }
    QueryRuns<VALUE_SLABS>{shared.q.slab[0], warp}.start_loading(call, work, call.qv, 2 * VALUE_DIM);
    QueryRuns<1>{shared.q.slab[VALUE_SLABS], warp}.start_loading(call, work, call.q, 2 * HEAD_DIM);
    const QueryRows rows(call, work, warp);
    const int first_key = uniform(work.first_key);
    softmax.reset();
    wait_for_gathers<0>();
    fence_async_shared();
    sync_warpgroup(0);

    ROLLED
    for (int n_block = 0; n_block < blocks; ++n_block, state.advance()) {
      channels.ring.wait(state);
      if (n_block == 0 || n_block == blocks - 1 || !is_aligned_with_boxes(call, first_key)) {
        fence_async_shared();
      }
      start_product<VALUE_DIM + HEAD_DIM, true>(s, Rows(shared.q), Rows(shared.tiles[state.stage()]));
      wait_for_matmuls<0>();
      s.pin();
      rows.change_and_mask(call, work, warp, s, first_key + n_block * BLOCK_K);
      softmax.update_max(s, n_block == 0);
      softmax.exp<0, Scores::SIZE>(s);
      p.round(s);

      sync_warpgroup(0);  // Every warp has read K.
      store_transposed(&shared.weights(state.stage()), p, warp);
      const bool rescales = softmax.needs_rescale && n_block > 0;
      share(shared.correction[state.stage()], rescales ? softmax.correction[0] : 1.f,
            rescales ? softmax.correction[1] : 1.f);
      if (n_block == blocks - 1) {
        float factor[2];
        finish_rows(call, work, warp, softmax, factor);
        share(shared.normalise[state.stage()], factor[0], factor[1]);
      }
      fence_async_shared();
      shared.has_weights[state.stage()].arrive();
    }
  }
}

// `warp` is counted over both adders.
INLINE void add(const PagedCall& call, Shared& shared, int warp) {
  Channels<WARPS>& channels = shared.channels;
  PipelineState<WORK_STAGES> work_state;
  PipelineState<STAGES> state;
  Accumulator<HALF_DIM> o{};
  for (;; channels.work_pipeline.release_by_thread(work_state)) {
    const Work& work = channels.wait_for_work(work_state);
    const int blocks = uniform(work.blocks);
    if (!blocks) {
      return;
    }
    float factor[2];
    ROLLED
    for (int n_block = 0; n_block < blocks; ++n_block) {
      const int stage = state.stage();
      shared.has_weights[stage].wait(state.parity());
      const float correction[2] = {shared.correction[stage][own_row(warp, 0)],
                                   shared.correction[stage][own_row(warp, 1)]};
      if (in_any_lane(correction[0] != 1.f || correction[1] != 1.f)) {
        o.scale_rows(correction);
      }
      o.pin();
      UNROLL
      for (int first = 0; first < HALF_DIM; first += MATMUL_DIM) {
        auto& part = reinterpret_cast<Accumulator<MATMUL_DIM>&>(o.at[first / 2]);
        const Columns values(shared.tiles[stage], (warp / 4 * HALF_DIM + first) / SLAB_WORDS);
        start_partial_product<BLOCK_K>(part, Columns(shared.weights(stage)), 0, values, 0, n_block > 0);
      }
      if (n_block == blocks - 1) {
        factor[0] = shared.normalise[stage][own_row(warp, 0)];
        factor[1] = shared.normalise[stage][own_row(warp, 1)];
      }
      wait_for_matmuls<0>();
      o.pin();
      channels.ring.release_by_thread(state);
    }
    store_rows(call, work, warp % 4, o, factor, warp / 4 * HALF_DIM);
  }
}

extern "C" __global__ __launch_bounds__(32 * WARPS, 1) void v3_paged(const __grid_constant__ PagedCall call) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  prefetch_tables(call);
  if (threadIdx.x == 128) {
    for (Barrier& barrier : shared.has_weights) {
      barrier.init(128);
    }
  }
  shared.channels.open(call, 2 * 128);
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers_to<PRODUCER_REGISTERS>();
    load_blocks(call, shared, warp);
  } else if (warp < 8) {
    shrink_registers_to<512 - 2 * 168 - PRODUCER_REGISTERS>();
    score(call, shared, warp - 4);
  } else {
    grow_registers_to<168>();
    add(call, shared, warp - 8);
  }
}
