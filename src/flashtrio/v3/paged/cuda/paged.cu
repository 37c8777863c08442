// Attention over a paged KV cache, for prefill and decoding alike, up to head dim 256.
//
// The main loop is that of forward.cu: a consumer starts S = Q K^T for a new block together with O += P V for the block
// before, and computes the softmax while the second runs. Every row goes through this one loop, whether its tile is
// full or holds a single query's heads, so without splits its bits do not depend on the call.
#include "row_results.cuh"
#include "widener.cuh"

using KeyTile = SharedTile<BLOCK_K, (HEAD_SLABS > VALUE_SLABS ? HEAD_SLABS : VALUE_SLABS) * SLAB_ROW_BYTES>;
using Staged = Widener<KeyTile>::Staged;

struct Shared {
  SharedTile<CONSUMER_ROWS> q[CONSUMERS];
  KeyTile tiles[STAGES];  // K of block 0, K of 1, V of 0, K of 2, V of 1, and so on
  alignas(16) char staged[CACHE_IS_E4M3 * RAW_STAGES * sizeof(Staged) + 16];
  Channels channels;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "config.py counts shared memory differently");

INLINE void load_keys_and_values(const PagedCall& call, Shared& shared, int warp) {
  Pipeline<STAGES>& ring = shared.channels.ring;
  PipelineState<STAGES> state;
  Widener<KeyTile> widener{reinterpret_cast<Staged*>(shared.staged), shared.tiles, ring};
  auto load = [&](auto is_values, const GrainLoader& grain) {
    constexpr int SLABS = is_values.HOLDS ? VALUE_SLABS : HEAD_SLABS;
    const Strided& x = is_values.HOLDS ? call.v : call.k;
    const u32 row_bytes = is_values.HOLDS ? call.v_bytes : call.k_bytes;
    if constexpr (CACHE_IS_E4M3) {
      widener.load(grain, x, row_bytes);
    } else {
      Barrier& full = ring.acquire(state);
      const KeyTile* tile = shared.tiles + state.stage();
      if (grain.is_in_boxes()) {
        grain.for_each_box([&] { expect_for_warp(full, SLABS * GRAIN * SLAB_ROW_BYTES); },
                           [&](Corner at, int row) {
                             grain.load_slabs<SLABS>(tile, is_values.HOLDS ? call.v_map : call.k_map, at, row, full);
                           });
      } else {
        grain.gather_slabs<SLABS>(tile, x, row_bytes);
        arrive_after_gathers(full);
      }
      state.advance();
    }
  };
  produce(call, shared.channels, warp,
          [&](const GrainLoader& before, const GrainLoader& grain, int n_block, int blocks) {
            if (n_block < blocks) {
              load(Flag<false>(), grain);
            }
            if (n_block > 0) {
              load(Flag<true>(), before);
            }
          });
  if constexpr (CACHE_IS_E4M3) {
    widener.drain();
  }
}

// `warp` is counted over both consumers.
INLINE void consume(const PagedCall& call, Shared& shared, int warp) {
  Channels& channels = shared.channels;
  auto& q = shared.q[warp / 4];
  const QueryRuns<HEAD_SLABS> q_runs{q.slab[0], warp};
  PipelineState<WORK_STAGES> work_state;
  PipelineState<STAGES> reading, releasing;
  Scores s{};
  Packed<BLOCK_K> p;
  Accumulator<VALUE_DIM> o{};
  Softmax softmax{call.results.unit * LOG2_E};

  auto has_rows = [&](const Work& work) {
    return uniform(work.blocks &&
                   work.first_row + warp / 4 * CONSUMER_ROWS < work.sequence.queries * call.results.group.value);
  };
  auto start_loading_q = [&](PipelineState<WORK_STAGES> state) {
    const Work& work = channels.wait_for_work(state);
    if (has_rows(work)) {
      q_runs.start_loading(call, work, call.q, call.q_bytes);
    }
  };
  auto wait_for_tile = [&](bool may_be_gathered) {
    channels.ring.wait(reading);
    if (CACHE_IS_E4M3 || may_be_gathered) {
      fence_async_shared();
    }
  };
  auto start_qk = [&] {
    start_product<HEAD_DIM, true>(s, Rows(q), Rows(shared.tiles[reading.stage()]));
    reading.advance();
  };
  auto start_pv = [&](bool accumulate) {
    start_sum<BLOCK_K>(o, p, Columns(shared.tiles[reading.stage()]), accumulate);
    reading.advance();
  };
  auto wait_for_pv = [&] {
    wait_for_matmuls<0>();
    o.pin();
    p.pin();
    channels.ring.release_by_warp(releasing);
  };

  start_loading_q(work_state);
  for (;; channels.work_pipeline.release_by_thread(work_state)) {
    const Work& work = channels.work[work_state.stage()];
    const int blocks = uniform(work.blocks);
    if (!blocks) {
      return;
    }
    if (!has_rows(work)) {  // The other consumer holds them all.
      ROLLED
      for (int tile = 0; tile < 2 * blocks; ++tile, reading.advance()) {
        channels.ring.wait(reading);
        channels.ring.release_by_warp(releasing);
      }
      start_loading_q({work_state.count + 1});
      continue;
    }

    // The prologue: Q, the first S and its softmax.
    QueryRows rows(call, work, warp);
    int key = uniform(work.first_key);
    const bool has_boxes = is_aligned_with_boxes(call, key);
    wait_for_gathers<0>();
    if constexpr (CACHE_IS_E4M3) {
      rows.gain[0] *= q_runs.to_float16(0);
      rows.gain[1] *= q_runs.to_float16(1);
    }
    fence_async_shared();
    sync_warpgroup(warp / 4);

    // The softmax up to where it would write p. It ends by waiting for the next tile, for consumer.cuh's reason.
    auto begin_softmax = [&](bool is_first, bool is_near_end) {
      s.pin();
      channels.ring.release_by_warp(releasing);
      rows.change_and_mask(call, work, warp, s, key);
      key += BLOCK_K;
      softmax.update_max(s, is_first);
      softmax.exp<0, EARLY>(s);
      wait_for_tile(is_near_end || !has_boxes);
    };
    auto end_softmax = [&] {
      softmax.exp<EARLY, Scores::SIZE>(s);
      p.round(s);
    };
    softmax.reset();
    wait_for_tile(true);
    start_qk();
    wait_for_matmuls<0>();
    begin_softmax(/*is_first=*/true, blocks <= 2);
    end_softmax();
    softmax.needs_rescale = false;

    // [excerpt: paged main loop]
    ROLLED
    for (int n_block = 1; n_block < blocks; ++n_block) {
      start_qk();
      softmax.rescale(o);
      wait_for_tile(n_block == 1 || !has_boxes);
      start_pv(/*accumulate=*/n_block > 1);
      wait_for_matmuls<1>();
      begin_softmax(/*is_first=*/false, n_block >= blocks - 2);
      wait_for_pv();
      end_softmax();
    }
    // [end: paged main loop]

    // The last P V, during which the next Q is asked for, and the epilogue.
    softmax.rescale(o);
    start_pv(/*accumulate=*/blocks > 1);
    start_loading_q({work_state.count + 1});
    float factor[2];
    finish_rows(call, work, warp, softmax, factor);
    wait_for_pv();
    store_rows(call, work, warp, o, factor);
  }
}

extern "C" __global__ __launch_bounds__(32 * WARPS, 1) void v3_paged(const __grid_constant__ PagedCall call) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  shared.channels.open(call, 4 * CONSUMERS);
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers_to<PRODUCER_REGISTERS>();
    load_keys_and_values(call, shared, warp);
  } else {
    grow_registers_to<CONSUMER_REGISTERS>();
    consume(call, shared, warp - 4);
  }
}
