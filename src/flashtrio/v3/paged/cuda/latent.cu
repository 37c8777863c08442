// Attention over MLA's latent cache: S = QV V^T + Q K^T with 512 and 64 channels, and O = P V.
//
// No warpgroup can hold 512 channels of O, so each of the two consumers holds half. They take turns to compute a
// block's S and softmax, and pass its P to the other through shared memory. One's softmax then runs under the other's
// matmuls. That schedule is FlashMLA's. A block of V serves both matmuls, and Q and two blocks fill shared memory. So
// the ring counts half blocks, and each half is loaded again as soon as its consumer has finished with it.
#include "page_loader.cuh"
#include "row_results.cuh"

constexpr int HALF_SLABS = VALUE_SLABS / 2;
using Wide = SharedTile<BLOCK_K, (VALUE_SLABS + 1) * SLAB_ROW_BYTES>;  // V's slabs, and then K's one
using Weights = SharedTile<BLOCK_K, SLAB_ROW_BYTES>;                   // keys x rows
using State = PipelineState<STAGES>;
static_assert(BLOCK_Q == CONSUMER_ROWS && BLOCK_K == CONSUMER_ROWS && HEAD_SLABS == 1 && STAGES == 4);

struct Shared {
  Wide q;
  Wide blocks[2];
  Weights second_weights;    // The first consumer's P takes the place of its block's K, which is no longer needed.
  float maxima[2][BLOCK_Q];  // after each consumer's latest block
  Barrier passed[2];         // Each consumer announces its P and maxima here.
  Barrier turn;              // The second S waits here for the first, or both would end together.
  Barrier met;               // Named barriers would serve too, but racecheck cannot follow them in this kernel.
  Channels channels;

  INLINE Wide& block(State state) { return blocks[state.stage() / 2]; }
  INLINE Weights& weights(int scorer, State state) {
    return scorer ? second_weights : *reinterpret_cast<Weights*>(block(state).slab[VALUE_SLABS]);
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "config.py counts shared memory differently");

// With many heads, both blocks are in use for most of the time. So while the producer waits for one, it fetches the
// next as far as L2. Neighbouring tiles read the same keys, and take turns with that.
INLINE void load_blocks(const PagedCall& call, Shared& shared, int warp) {
  State state;
  auto load_half = [&](auto half, const GrainLoader& grain) {
    constexpr int IS_SECOND = decltype(half)::HOLDS;
    constexpr int FIRST = IS_SECOND * HALF_SLABS;
    Barrier& full = shared.channels.ring.acquire(state);
    const Wide& block = shared.block(state);
    if (grain.is_in_boxes()) {
      grain.for_each_box([&] { expect_for_warp(full, (HALF_SLABS + IS_SECOND) * GRAIN * SLAB_ROW_BYTES); },
                         [&](Corner at, int row) {
                           grain.load_slabs<HALF_SLABS, FIRST>(&block, call.v_map, at, row, full);
                           grain.load_slabs<IS_SECOND>(block.slab[VALUE_SLABS], call.k_map, at, row, full);
                         });
    } else {
      Strided v = call.v;
      v.base += FIRST * SLAB_ROW_BYTES;
      grain.gather_slabs<HALF_SLABS>(block.slab[FIRST], v, 2 * HALF_DIM);
      if constexpr (IS_SECOND) {
        grain.gather_slabs<1>(block.slab[VALUE_SLABS], call.k, 2 * HEAD_DIM);
      }
      arrive_after_gathers(full);
    }
    state.advance();
  };
  produce(call, shared.channels, warp, [&](const GrainLoader&, const GrainLoader& grain, int n_block, int blocks) {
    if (n_block == blocks) {
      return;
    }
    if (call.plan.short_tiles.value > 1 && n_block > 0 && (n_block + blockIdx.x) % 2 && grain.is_in_boxes()) {
      grain.for_each_box([] {},
                         [&](Corner at, int) {
                           prefetch_to_l2<VALUE_SLABS>(call.v_map, at);
                           prefetch_to_l2<1>(call.k_map, at);
                         });
    }
    load_half(Flag<false>(), grain);
    load_half(Flag<true>(), grain);
  });
}

// The consumer HALF. It scores the blocks of that parity. `warp` is counted within it.
template <int HALF>
struct LatentConsumer {
  const PagedCall& call;
  Shared& shared;
  int warp;
  Scores s{};
  Packed<BLOCK_K> p;
  Accumulator<HALF_DIM> o{};
  Softmax softmax{call.results.unit * LOG2_E};
  u32 parity = 0;  // of the other's next announcement
  u32 turn_parity = 0;

  INLINE void start_loading_q(const Work& work) {
    Strided half = call.qv;
    half.base += HALF * 2 * HALF_DIM;
    QueryRuns<HALF_SLABS>{shared.q.slab[HALF * HALF_SLABS], warp}.start_loading(call, work, half, 2 * HALF_DIM);
    if constexpr (HALF) {
      QueryRuns<1>{shared.q.slab[VALUE_SLABS], warp}.start_loading(call, work, call.q, 2 * HEAD_DIM);
    }
  }

  // S for the block whose first half is at `state`.
  INLINE void multiply_scores(State state, bool may_be_gathered, bool has_second) {
    const Rows q(shared.q), block(shared.block(state));
    auto wait = [&](State half) {
      shared.channels.ring.wait(half);
      if (may_be_gathered) {
        fence_async_shared();
      }
    };
    s.pin();
    if (HALF) {
      shared.turn.wait(turn_parity);
      turn_parity ^= 1;
    }
    wait(state);
    start_partial_product<HALF_DIM>(s, q, 0, block, 0, false);
    wait({state.count + 1});
    start_partial_product<HALF_DIM + HEAD_DIM>(s, q, HALF_DIM / 16, block, HALF_DIM / 16, true);
    if (!HALF && has_second) {
      shared.turn.arrive();
    }
    wait_for_matmuls<0>();
    s.pin();
  }

  // The softmax of this consumer's own block, whose P and maxima then go to the other.
  INLINE void weigh_and_pass(State state) {
    softmax.update_max(s, /*is_first=*/false);
    softmax.exp<0, Scores::SIZE>(s);
    p.round(s);
    if constexpr (!HALF) {
      sync_warpgroup(0);  // Every warp has read K.
    }
    store_transposed(&shared.weights(HALF, state), p, warp);
    if (lane() % 4 < 2) {
      shared.maxima[HALF][own_row(lane() % 2)] = lane() % 2 ? softmax.m[1] : softmax.m[0];
    }
    fence_async_shared();
    shared.passed[HALF].arrive();
  }

  INLINE void start_own_pv(State state, bool accumulate) {
    softmax.rescale(o);
    start_sum<BLOCK_K>(o, p, Columns(shared.block(state), HALF * HALF_SLABS), accumulate);
  }

  INLINE void start_others_pv(State state, bool accumulate) {
    shared.passed[1 - HALF].wait(parity);
    parity ^= 1;
    softmax.follow({shared.maxima[1 - HALF][own_row(0)], shared.maxima[1 - HALF][own_row(1)]});
    softmax.rescale(o);
    o.pin();
    const Columns weights(shared.weights(1 - HALF, state));
    start_partial_product<BLOCK_K>(o, weights, 0, Columns(shared.block(state), HALF * HALF_SLABS), 0, accumulate);
  }

  INLINE void finish_pv(State state) {
    wait_for_matmuls<0>();
    o.pin();
    p.pin();
    state.count += HALF;
    shared.channels.ring.release_by_warp(state);
  }

  // Waits for both consumers. They meet four times in a work tile, so each place has a fixed parity.
  INLINE void meet(u32 parity) {
    shared.met.arrive();
    shared.met.wait(parity);
  }

  // Each has summed the weights of its own blocks. They trade those sums in the place of Q.
  INLINE void join_sums() {
    float4* sums = reinterpret_cast<float4*>(&shared.q) + 32 * warp + lane();
    meet(1);
    sums[128 * HALF] = {softmax.l[0], softmax.l[1], softmax.largest[0], softmax.largest[1]};
    meet(0);
    const float4 other = sums[128 * (1 - HALF)];
    softmax.l[0] += other.x;
    softmax.l[1] += other.y;
    softmax.largest[0] = fmaxf(softmax.largest[0], other.z);
    softmax.largest[1] = fmaxf(softmax.largest[1], other.w);
    meet(1);
  }

  INLINE void run() {
    PipelineState<WORK_STAGES> work_state;
    State first;  // of the pair of blocks that is next
    auto begin_work = [&](PipelineState<WORK_STAGES> state) {
      if (const Work& work = shared.channels.wait_for_work(state); uniform(work.blocks)) {
        start_loading_q(work);
      }
    };
    begin_work(work_state);
    for (;; shared.channels.work_pipeline.release_by_thread(work_state)) {
      const Work& work = shared.channels.work[work_state.stage()];
      const int blocks = uniform(work.blocks);
      if (!blocks) {
        return;
      }
      const QueryRows rows(call, work, warp);
      const int first_key = uniform(work.first_key);
      softmax.reset();
      wait_for_gathers<0>();
      fence_async_shared();
      meet(0);

      auto score = [&](State state, int n_block) {
        multiply_scores(state, n_block == 0 || n_block == blocks - 1 || !is_aligned_with_boxes(call, first_key),
                        n_block + 1 < blocks);
        rows.change_and_mask(call, work, warp, s, first_key + n_block * BLOCK_K);
      };
      // [excerpt: latent main loop]
      ROLLED
      for (int n_block = 0; n_block < blocks; n_block += 2) {
        const State second = {first.count + 2};
        const bool has_second = n_block + 1 < blocks;
        if constexpr (HALF == 0) {
          score(first, n_block);
          weigh_and_pass(first);
          start_own_pv(first, /*accumulate=*/n_block > 0);
          finish_pv(first);
          if (has_second) {
            start_others_pv(second, /*accumulate=*/true);
            finish_pv(second);
          }
        } else {
          if (has_second) {
            score(second, n_block + 1);
          }
          start_others_pv(first, /*accumulate=*/n_block > 0);
          finish_pv(first);
          if (has_second) {
            weigh_and_pass(second);
            start_own_pv(second, /*accumulate=*/true);
            finish_pv(second);
          }
        }
        first.count += has_second ? 4 : 2;
      }
      // [end: latent main loop]

      join_sums();
      begin_work({work_state.count + 1});
      float factor[2];
      finish_rows(call, work, warp, softmax, factor, /*stores_lse=*/HALF == 0);
      store_rows(call, work, warp, o, factor, HALF * HALF_DIM);
    }
  }

 private:
  INLINE int own_row(int r) const { return 16 * warp + 8 * r + lane() / 4; }
};

extern "C" __global__ __launch_bounds__(32 * WARPS, 1) void v3_paged(const __grid_constant__ PagedCall call) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  if (threadIdx.x == 0) {
    shared.passed[0].init(128);
    shared.passed[1].init(128);
    shared.turn.init(128);
    shared.met.init(256);
  }
  shared.channels.open(call, /*readers=*/4);
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers_to<PRODUCER_REGISTERS>();
    load_blocks(call, shared, warp);
  } else {
    grow_registers_to<CONSUMER_REGISTERS>();
    warp < 8 ? LatentConsumer<0>{call, shared, warp - 4}.run() : LatentConsumer<1>{call, shared, warp - 8}.run();
  }
}
