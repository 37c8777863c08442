// The forward pass of the third paper (Algorithms 1 and 2, with ping-pong).
//
// One thread block stays on each SM and takes one work tile after another. Its first warpgroup is the producer, of
// which one thread has TMA fill the pipelines of Q, K and V. Each other warpgroup is a consumer, and owns 64 of a work
// tile's queries. In each step a consumer starts two matmuls: S = Q K^T for a new block of keys, and O += P V for the
// block before. It computes the new block's softmax while the second one runs. The steps carry on from one work tile
// into the next, so the tensor cores do not drain in between.
#include "consumer.cuh"
#include "kv_loader.cuh"
#include "rows.cuh"
#include "unseen_values.cuh"

using WorkTile = ForwardWorkTile;

// An SM has 512 registers for each lane of a warpgroup. They are handed out in eights, first to the RESIDENTS thread
// blocks that share the SM, and then within each.
constexpr int REGISTERS = 512 / RESIDENTS / (1 + CONSUMERS) / 8 * 8 * (1 + CONSUMERS);
constexpr int PRODUCER_REGISTERS = SPARSE && !FREE_SCORES ? 40 : CONSUMERS == 3 ? 32 : 24;
constexpr int CONSUMER_REGISTERS = (REGISTERS - PRODUCER_REGISTERS) / CONSUMERS / 8 * 8;

struct Shared {
  SharedTile<CONSUMER_ROWS> q[CONSUMERS][Q_STAGES];
  SharedTile<BLOCK_K> k[KV_STAGES];
  ValueTile<BLOCK_K> v[KV_STAGES];
  // The epilogue's staging buffers, and the tiles of a bias. They are bytes, because there may be none of either and an
  // array cannot be empty.
  static constexpr int STAGING_BYTES = 4 * CONSUMERS * OUT_STAGES * sizeof(Staging);
  alignas(1024) char staging[STAGING_BYTES + TILED_BIAS * KV_STAGES * sizeof(BiasTile) + 16];
  ForwardTileCoord work[CONSUMERS][Q_STAGES];  // It shares the pipeline of Q, and so do the samples.
  Pipeline<Q_STAGES> q_pipeline[CONSUMERS];
  Pipeline<KV_STAGES> k_pipeline;
  Pipeline<KV_STAGES> v_pipeline;
  UnseenValues unseen;
  alignas(1024) ValueSample samples[CONSUMERS][Q_STAGES];

  INLINE BiasTile& bias(int stage) { return reinterpret_cast<BiasTile*>(staging + STAGING_BYTES)[stage]; }
};
static_assert(sizeof(Shared) == SHARED_BYTES, "v3/forward/config.py counts shared memory differently");

struct Producer {
  KVLoader<Arguments, Shared> loader;
  PipelineState<KV_STAGES> v_state;
  PipelineState<KV_STAGES> unseen_state;

  INLINE void step() {
    loader.step([&](Corner at, bool) {
      Shared& shared = loader.shared;
      Barrier* full = &shared.v_pipeline.acquire(v_state);
      if (SPARSE && loader.args.scheduler.lists.entry(loader.listed).is(ListEntry::HAS_UNSEEN)) {
        full = &shared.unseen.detour(unseen_state, {int(v_state.stage()), at.row, u32(loader.listed)});
      }
      load_tile(shared.v[v_state.stage()], loader.args.v, at, *full);
      v_state.advance();
    });
  }
};

// `warp` is counted over all consumers. between_steps() is called after each block of keys.
template <class Callback>
INLINE void consume(const Arguments& args, Shared& shared, int warp, Callback between_steps) {
  Consumer<Shared> consumer{args.scheduler, shared, warp};
  Scores s{};
  Packed<BLOCK_K> p;
  Accumulator<VALUE_DIM> o{};
  Softmax softmax{args.unit_log2};
  DropoutBits<BLOCK_K> dropped;
  bool more_marked;  // with SPARSE, whether the next tile on the list is marked
  float normalise[2];
  bool starts_short = false;  // whether the work tile's first block is short

  // [excerpt: v3 matmuls]
  auto start_matmuls = [&](bool accumulate, bool short_qk = false) {
    consumer.pingpong.take_turn();
    consumer.start_qk(s, short_qk);
    softmax.rescale(o);
    consumer.start_pv(o, p, accumulate, /*is_short=*/starts_short && !accumulate);
    consumer.pingpong.pass_turn();
  };
  // [end: v3 matmuls]

  // The part of the softmax that overlaps P V. Only the prologue has no P V in flight.
  auto begin_softmax = [&](const WorkTile& work, int n_block, bool is_first, bool is_prologue = false) {
    const WarpPlace place{args.score_mod.sequence(work.batch), work.query_head, work.row, work.key_blocks.first_key};
    const StepMasks<BLOCK_K, /*BY_KEYS=*/false> masks(extras_of(args), args.scheduler.lists, work.list, n_block,
                                                      is_first || more_marked, place);
    more_marked = masks.entry.is(ListEntry::MORE_MARKED);
    const ScoreMod<BLOCK_K> score_mod(args.score_mod, work.seqlen_info, work.batch, work.query_head, work.row,
                                      masks.key);
    if (is_prologue) {
      consumer.wait_for_qk<0>(s, n_block == 0);
    } else {
      consumer.wait_for_qk<OVERLAP>(s, n_block == 0);
    }
    if constexpr (FREE_SCORES) {
      const BiasTile& bias = shared.bias(consumer.k_state.stage());
      score_mod.apply(s, {extras_of(args), place.batch, place.head, work.row, masks.key}, bias);
      s.pin();
      consumer.release_bias();
    } else {
      score_mod.apply(s);
    }
    masks.apply(s, work.seqlen_info);
    dropped = score_mod.dropped;
    if constexpr (!SPECULATIVE_MAX) {
      softmax.update_max(s, is_first);
      softmax.exp<0, EARLY>(s);
    }
    consumer.wait_for_k();
  };

  // The part that writes p, and so has to wait until P V is done.
  auto end_softmax = [&](const WorkTile& work, bool is_first) {
    if constexpr (SPECULATIVE_MAX) {
      // The exponentials are the limit here, so a consumer that skips them lets the others go faster.
      CONSUMERS > 1 && work.is_idle(is_first) ? softmax.skip(s, p) : softmax.exp_with_speculative_max(s, p, is_first);
    } else {
      softmax.exp<EARLY, Scores::SIZE>(s);
      ScoreMod<BLOCK_K>::drop_and_round(dropped, s, p);
    }
    between_steps();
  };

  // The epilogue has two halves too. The first frees the softmax for the next work tile while the last P V runs.
  auto begin_epilogue = [&](const WorkTile& work) {
    finish_rows(args, softmax, work, normalise);
    softmax.reset(consumer.allows_wide_headroom(args.v_channels));
  };
  auto end_epilogue = [&](const WorkTile& work) {
    Staging* staging = reinterpret_cast<Staging*>(shared.staging) + warp * OUT_STAGES;
    args.epilogue.store_output<OUT_STAGES, SAVES_LOW_BITS>(o, normalise, work, args.scheduler, staging);
  };

  // The prologue: the first S and its softmax.
  if constexpr (SHORT_QK) {  // If ptxas may zero these later, it often serialises the matmuls.
    s.pin();
    o.pin();
  }
  consumer.pingpong.open();
  WorkTile work = consumer.wait_for_work();
  if (VARLEN && !work.is_valid()) {  // All the slots that this thread block got were empty.
    consumer.pingpong.close();
    return;
  }
  softmax.reset(consumer.allows_wide_headroom(args.v_channels));
  consumer.wait_for_k();
  consumer.start_qk(s);
  begin_softmax(work, work.num_n_blocks - 1, /*is_first=*/true, /*is_prologue=*/true);
  end_softmax(work, /*is_first=*/true);

  while (true) {
    // [excerpt: v3 main loop]
    // The main loop: S for n_block, and P V for the block before it.
    softmax.needs_rescale = false;
    ROLLED
    for (int n_block = work.num_n_blocks - 2; n_block >= 0; --n_block) {
      start_matmuls(/*accumulate=*/n_block < work.num_n_blocks - 2);
      begin_softmax(work, n_block, /*is_first=*/false);
      consumer.wait_for_pv(o, p);
      end_softmax(work, /*is_first=*/false);
    }

    // The same step across two work tiles: the first S of the next, and the last P V of this one.
    const WorkTile next = consumer.wait_for_work();
    if (!next.is_valid()) {
      break;
    }
    start_matmuls(/*accumulate=*/work.num_n_blocks > 1, consumer.starts_short(next));
    starts_short = consumer.starts_short(next);
    begin_epilogue(work);
    begin_softmax(next, next.num_n_blocks - 1, /*is_first=*/true);
    consumer.wait_for_pv(o, p);
    end_softmax(next, /*is_first=*/true);
    end_epilogue(work);
    work = next;
    // [end: v3 main loop]
  }

  // The last P V and the last epilogue.
  softmax.rescale(o);
  consumer.start_pv(o, p, /*accumulate=*/work.num_n_blocks > 1);
  begin_epilogue(work);
  consumer.wait_for_pv(o, p);
  end_epilogue(work);
  consumer.pingpong.close();
  wait_for_stores();
}

// The ablation without warp specialisation has no producer. A thread of the last consumer loads between its steps.
INLINE void consume_and_produce(const Arguments& args, Shared& shared, int warp, Producer& producer) {
  static_assert(SPECIALISED || Q_STAGES > 1, "the thread would wait for a Q that it has yet to release");
  auto produce = [&](bool is_first) {
    if (warp != 4 * CONSUMERS - 1) {
      return;
    }
    if (elected()) {
      if (is_first) {
        producer.loader.start();
      }
      if (producer.loader.has_more()) {
        producer.step();
      }
    }
    __syncwarp();
  };
  produce(/*is_first=*/true);
  consume(args, shared, warp, [&] { produce(/*is_first=*/false); });
}

extern "C" __global__ __launch_bounds__(128 * (SPECIALISED + CONSUMERS), RESIDENTS)  //
    void v3_forward(const __grid_constant__ Launched<Arguments> args) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  if (threadIdx.x == 0) {
    for (auto& pipeline : shared.q_pipeline) {
      pipeline.init(128, 1 + SAMPLES_VALUES);
    }
    shared.k_pipeline.init((TILED_BIAS ? 128 : 4) * CONSUMERS, 1 + TILED_BIAS);
    shared.unseen.init();
    shared.v_pipeline.init(4 * CONSUMERS);
    fence_async_shared();
  }
  __syncthreads();

  // [excerpt: v3 warp roles]
  const int warp = uniform(threadIdx.x / 32);
  Producer producer{{args, shared}};
  if constexpr (!SPECIALISED) {
    consume_and_produce(args, shared, warp, producer);
  } else if (warp < 4) {
    shrink_registers_to<PRODUCER_REGISTERS>();
    if (warp == 0 && elected()) {
      producer.loader.start();
      ROLLED
      while (producer.loader.has_more()) {
        producer.step();
      }
      shared.unseen.close(producer.unseen_state);
    } else if (SPARSE && warp == 1) {
      shared.unseen.clear(shared, args.scheduler.lists);
    }
  } else {
    grow_registers_to<CONSUMER_REGISTERS>();
    consume(args, shared, warp - 4, [] {});
  }
  // [end: v3 warp roles]
}
