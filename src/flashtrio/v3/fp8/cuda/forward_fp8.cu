// The forward pass in FP8 (third paper, section 3.3). Its warp roles and steps are those of the 16-bit forward.cu.
//
// With BLOCK_SCALES the inputs come from the quantiser, which has transposed V. Otherwise TMA loads the raw V, as it
// lies in HBM, and the producer's three idle warps transpose it. At head dim 256 no second buffer fits, so they
// do that IN_PLACE, and start on one slab while the other is still arriving.
#include "arguments.cuh"
#include "consumer.cuh"
#include "kv_loader.cuh"
#include "mask.cuh"
#include "operands.cuh"
#include "scaled_softmax.cuh"
#include "score_mod.cuh"
#include "two_level_accumulation.cuh"

using WorkTile = ForwardWorkTile;

constexpr int PRODUCER_REGISTERS = CONSUMERS > 2 ? 32 : BLOCK_SCALES || IN_PLACE&& OVERLAP ? 24 : 40;
constexpr int CONSUMER_REGISTERS = CONSUMERS > 2 ? 160 : (504 - PRODUCER_REGISTERS) / 2;
constexpr int TRANSPOSERS = 3;
static_assert(BLOCK_SCALES || !VARLEN, "the transposers count on at least one block");

struct Shared {
  SharedTile<CONSUMER_ROWS> q[CONSUMERS][Q_STAGES];
  SharedTile<BLOCK_K>
      k[KV_STAGES + (BLOCK_SCALES || IN_PLACE ? 0 : RAW_STAGES)];  // The stages of the raw V follow those of K.
  TransposedValues v[KV_STAGES];
  OuterSumStorage outer_sum[4 * CONSUMERS];
  alignas(8) float pending[128 * CONSUMERS][2];
  ForwardTileCoord work[CONSUMERS][Q_STAGES];  // It shares the pipeline of Q.
  int is_last_raw[RAW_STAGES];                 // It shares the pipeline of the raw V.
  Pipeline<Q_STAGES> q_pipeline[CONSUMERS];
  Pipeline<KV_STAGES> k_pipeline;
  Pipeline<KV_STAGES> v_pipeline;
  Pipeline<RAW_STAGES> raw_pipeline;

  INLINE SharedTile<BLOCK_K>& raw_v(PipelineState<RAW_STAGES> state) { return k[KV_STAGES + state.stage()]; }
  INLINE auto& raw_slab(PipelineState<KV_STAGES> state, int slab) {
    return reinterpret_cast<SharedTile<BLOCK_K, SLAB_ROW_BYTES>*>(v + state.stage())[slab];
  }
};
static_assert(sizeof(Shared) == SHARED_BYTES, "v3/fp8/config.py counts shared memory differently");

INLINE void produce(const Arguments& args, Shared& shared) {
  PipelineState<KV_STAGES> v_state;
  PipelineState<RAW_STAGES> raw_state;
  KVLoader<Arguments, Shared> loader{args, shared};
  auto load_v = [&](Corner at, bool is_last) {
    if constexpr (BLOCK_SCALES) {
      const u32 block = u32(at.row + (VARLEN ? loader.to_slots : 0)) / BLOCK_K;
      load_tile(shared.v[v_state.stage()], args.v, transposed_block(at.batch, at.head, block),
                shared.v_pipeline.acquire(v_state));
      v_state.advance();
    } else if constexpr (IN_PLACE) {
      shared.v_pipeline.acquire(v_state);
      shared.is_last_raw[v_state.stage()] = is_last;
      UNROLL
      for (int slab = 0; slab < HEAD_DIM / SLAB_ROW_BYTES; ++slab, raw_state.advance()) {
        load_tile(shared.raw_slab(v_state, slab), args.v, at, shared.raw_pipeline.full[raw_state.stage()], slab);
      }
      v_state.advance();
    } else {
      Barrier& full = shared.raw_pipeline.acquire(raw_state);
      shared.is_last_raw[raw_state.stage()] = is_last;
      load_tile(shared.raw_v(raw_state), args.v, at, full);
      raw_state.advance();
    }
  };
  loader.start();
  ROLLED
  while (loader.has_more()) {
    loader.step(load_v);
  }
}

INLINE void transpose_values(Shared& shared, int transposer) {
  PipelineState<RAW_STAGES> raw_state;
  PipelineState<KV_STAGES> v_state;
  for (bool is_last = false; !is_last; v_state.advance()) {
    shared.raw_pipeline.wait(raw_state);
    is_last = uniform(shared.is_last_raw[raw_state.stage()]);
    Barrier& full = shared.v_pipeline.acquire(v_state);
    ROLLED
    for (u32 channel = 16 * transposer; channel < HEAD_DIM; channel += 16 * TRANSPOSERS) {
      transpose_channels(shared.raw_v(raw_state), shared.v[v_state.stage()], channel);
    }
    fence_async_shared();
    full.arrive();
    shared.raw_pipeline.release_by_thread(raw_state);
  }
}

// A block of V has two slabs. They are numbered through, so that one counter gives the stages too.
template <int TRANSPOSER>
INLINE void transpose_values_in_place(Shared& shared) {
  ROLLED
  for (u32 slab = 0;; ++slab) {
    const PipelineState<KV_STAGES> v_state{slab / 2};
    shared.raw_pipeline.wait({slab});
    SquareSlab{shared_address(&shared.raw_slab(v_state, slab % 2))}.transpose_share<TRANSPOSER>();
    if (slab % 2) {
      const bool is_last = uniform(shared.is_last_raw[v_state.stage()]);
      fence_async_shared();
      shared.v_pipeline.full[v_state.stage()].arrive();
      if (is_last) {
        return;
      }
    }
  }
}

INLINE void consume(const Arguments& args, Shared& shared, int warp) {
  Consumer<Shared> consumer{args.scheduler, shared, warp};
  Scores s{};
  Weights p;
  Accumulator<HEAD_DIM> o{};
  ScaledSoftmax softmax{};
  Scales scales{};
  OuterSum outer_sum{shared.outer_sum[warp], shared.pending[threadIdx.x - 128]};
  float normalise[2];

  auto rescale = [&] {
    if (softmax.needs_rescale) {
      outer_sum.rescale(o, softmax.correction);
    }
  };
  auto start_matmuls = [&](bool accumulate) {
    consumer.pingpong.take_turn();
    consumer.start_qk(s);
    rescale();
    consumer.start_pv(o, p, accumulate);
    consumer.pingpong.pass_turn();
  };

  auto update_max = [&](WorkTile work, int n_block, float slope, float convert) {
    scales.apply_sign(s);
    apply_cap(s, slope / args.cap_log2);
    const Mask mask{work.seqlen_info, work.row, work.key_blocks.start(n_block)};
    mask.apply(s);
    softmax.update_max(s, CAPS_SCORES ? args.cap_log2 : slope, convert, /*is_second=*/n_block == work.num_n_blocks - 2);
  };

  // The softmax and the epilogue each have a half that overlaps P V, and a half that comes after it.
  auto begin_softmax = [&](WorkTile work, int n_block, float slope, float convert) {
    update_max(work, n_block, slope, convert);
    consumer.wait_for_k();
  };
  auto end_softmax = [&] {
    softmax.exp(s);
    p.round(s);
  };
  auto begin_epilogue = [&](WorkTile work) {
    float lse[2];
    softmax.finalize(scales.unit, normalise, lse);
    finish_rows(args, work, normalise, lse);
    softmax.reset();
  };
  auto end_epilogue = [&](WorkTile work) {
    outer_sum.finalize(o, work.num_n_blocks);
    args.epilogue.store_output<OUT_STAGES, /*WITH_LOW_BITS=*/false>(o, normalise, work, args.scheduler,
                                                                    outer_sum.storage.staging);
  };

  if constexpr (!OVERLAP) {
    // The main loop without overlap. A consumer waits for each of its matmuls, and the other consumers fill the gaps.
    consumer.pingpong.open();
    for (WorkTile work = consumer.wait_for_work(); work.is_valid(); work = consumer.wait_for_work()) {
      ROLLED
      for (const int blocks = own_blocks(work, warp); !PINGPONG && work.num_n_blocks > blocks; --work.num_n_blocks) {
        consumer.pass_over_block();
      }
      scales.load_for_work(args.scales, work);
      softmax.reset();
      scales.take_first_unit();
      ROLLED
      for (int n_block = work.num_n_blocks - 1;; --n_block) {
        // S = Q K^T.
        consumer.wait_for_k();
        consumer.pingpong.take_turn();
        consumer.start_qk(s);
        consumer.pingpong.pass_turn();
        const float slope = scales.slope(args.scale_log2);
        const float convert = scales.take_next_unit();
        scales.load_for_block(args.scales, max(n_block - 1, 0));
        consumer.wait_for_qk<0>(s, n_block == 0);

        // The softmax.
        update_max(work, n_block, slope, convert);
        rescale();
        softmax.exp(s);
        p.round(s);

        // O += P V.
        consumer.start_pv(o, p, outer_sum.accumulates(n_block, work.num_n_blocks));
        consumer.wait_for_pv(o, p);
        if (n_block == 0) {
          break;
        }
        outer_sum.promote(o, n_block, work.num_n_blocks);
      }
      begin_epilogue(work);
      end_epilogue(work);
    }
  } else {
    // The prologue: the first S and its softmax.
    consumer.pingpong.open();
    WorkTile work = consumer.wait_for_work();
    if (VARLEN && !work.is_valid()) {  // All the slots that this thread block got were empty.
      consumer.pingpong.close();
      return;
    }
    scales.load_for_work(args.scales, work);
    softmax.reset();
    consumer.wait_for_k();
    consumer.start_qk(s);
    consumer.wait_for_qk<0>(s, work.num_n_blocks == 1);
    begin_softmax(work, work.num_n_blocks - 1, scales.slope(args.scale_log2), /*convert=*/1.f);
    end_softmax();

    while (true) {
      // The main loop: S for n_block, and P V for the block before it, which is n_block + 1.
      scales.take_first_unit();
      softmax.needs_rescale = false;
      scales.load_for_block(args.scales, max(work.num_n_blocks - 2, 0));
      ROLLED
      for (int n_block = work.num_n_blocks - 2; n_block >= 0; --n_block) {
        start_matmuls(outer_sum.accumulates(n_block + 1, work.num_n_blocks));
        const float slope = scales.slope(args.scale_log2);
        const float convert = scales.take_next_unit();
        consumer.wait_for_qk<OVERLAP>(s, n_block == 0);
        begin_softmax(work, n_block, slope, convert);
        scales.load_for_block(args.scales, max(n_block - 1, 0));
        consumer.wait_for_pv(o, p);
        end_softmax();
        outer_sum.promote(o, n_block + 1, work.num_n_blocks);
      }

      // The same step across two work tiles: the first S of the next, and the last P V of this one.
      const WorkTile next = consumer.wait_for_work();
      if (!next.is_valid()) {
        break;
      }
      scales.load_for_work(args.scales, next);
      start_matmuls(outer_sum.accumulates(0, work.num_n_blocks));
      begin_epilogue(work);
      consumer.wait_for_qk<OVERLAP>(s, next.num_n_blocks == 1);
      begin_softmax(next, next.num_n_blocks - 1, scales.slope(args.scale_log2), /*convert=*/1.f);
      consumer.wait_for_pv(o, p);
      end_softmax();
      end_epilogue(work);
      work = next;
    }

    // The last P V and the last epilogue.
    rescale();
    consumer.start_pv(o, p, outer_sum.accumulates(0, work.num_n_blocks));
    begin_epilogue(work);
    consumer.wait_for_pv(o, p);
    end_epilogue(work);
  }
  consumer.pingpong.close();
  wait_for_stores();
}

extern "C" __global__ __launch_bounds__(128 * (1 + CONSUMERS), 1)  //
    void v3_forward_fp8(const __grid_constant__ Arguments args) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  if (threadIdx.x == 0) {
    for (auto& pipeline : shared.q_pipeline) {
      pipeline.init(128);
    }
    shared.k_pipeline.init(4 * CONSUMERS);
    shared.raw_pipeline.init(32 * TRANSPOSERS);
    shared.v_pipeline.init(4 * CONSUMERS, BLOCK_SCALES ? 1 : 32 * TRANSPOSERS);
    fence_async_shared();
  }
  __syncthreads();

  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers_to<PRODUCER_REGISTERS>();
    if (warp > 0 && !BLOCK_SCALES && IN_PLACE) {
      warp == 1   ? transpose_values_in_place<0>(shared)
      : warp == 2 ? transpose_values_in_place<1>(shared)
                  : transpose_values_in_place<2>(shared);
    } else if (warp > 0 && !BLOCK_SCALES) {
      transpose_values(shared, warp - 1);
    } else if (warp == 0 && elected()) {
      produce(args, shared);
    }
  } else {
    grow_registers_to<CONSUMER_REGISTERS>();
    consume(args, shared, warp - 4);
  }
}
