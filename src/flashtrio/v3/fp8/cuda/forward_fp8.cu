// The forward pass in FP8 (third paper, section 3.3). Its roles and steps are those of the 16-bit forward.cu.
//
// With BLOCK_SCALES the inputs come from the quantiser, which has transposed V. Otherwise TMA brings V as it lies in
// HBM, and the producer's three idle warps transpose it.
#include "consumer.cuh"
#include "producer.cuh"
#include "scaled_softmax.cuh"
#include "scales.cuh"
#include "transpose.cuh"
#include "vault.cuh"

constexpr int PRODUCER_REGISTERS = CONSUMERS > 2 ? 32 : BLOCK_SCALES ? 24 : 40;
constexpr int CONSUMER_REGISTERS = CONSUMERS > 2 ? 160 : BLOCK_SCALES ? 240 : 232;
constexpr int TRANSPOSERS = 3;

struct Arguments {  // v3/fp8/launch.py packs this
  TensorMap q, k, v;
  Output output;
  Schedule schedule;
  ScaleTables scales;
  float scale_log2;
};

struct Shared {
  SharedTile<CONSUMER_ROWS> q[CONSUMERS][Q_STAGES];
  SharedTile<BLOCK_K> k[KV_STAGES + (BLOCK_SCALES ? 0 : RAW_STAGES)];  // then V on its way to the transposers, if any
  TransposedValues v[KV_STAGES];
  VaultSpace vault[4 * CONSUMERS];
  alignas(8) float pending[128 * CONSUMERS][2];
  Ticket ticket[CONSUMERS][Q_STAGES];  // travels with Q
  int last_raw[RAW_STAGES];            // travels with the raw V
  Ring<Q_STAGES> q_ring[CONSUMERS];
  Ring<KV_STAGES> k_ring, v_ring;
  Ring<RAW_STAGES> raw_ring;

  INLINE SharedTile<BLOCK_K>& raw(Cursor<RAW_STAGES> at) { return k[KV_STAGES + at.slot()]; }
};
static_assert(sizeof(Shared) == SHARED_BYTES, "v3/fp8/config.py counts shared memory differently");

INLINE void produce(const Arguments& args, Shared& shared) {
  Cursor<KV_STAGES> v_at;
  Cursor<RAW_STAGES> raw_at;
  auto load_v = [&](Corner at, bool last) {
    if (BLOCK_SCALES) {
      at.row = u32(at.row) / BLOCK_K * HEAD_DIM;
      load_tile(shared.v[v_at.slot()], args.v, at, shared.v_ring.acquire(v_at)), v_at.advance();
    } else {
      Barrier& filled = shared.raw_ring.acquire(raw_at);
      shared.last_raw[raw_at.slot()] = last;
      load_tile(shared.raw(raw_at), args.v, at, filled), raw_at.advance();
    }
  };
  Loader<Arguments, Shared> loader{args, shared};
  ROLLED for (loader.start(); loader.has_more();) loader.step(load_v);
}

INLINE void transpose_values(Shared& shared, int transposer) {
  Cursor<RAW_STAGES> raw_at;
  Cursor<KV_STAGES> v_at;
  for (bool last = false; !last; v_at.advance()) {
    shared.raw_ring.await(raw_at);
    last = uniform(shared.last_raw[raw_at.slot()]);
    Barrier& filled = shared.v_ring.acquire(v_at);
    ROLLED for (u32 channel = 16 * transposer; channel < HEAD_DIM; channel += 16 * TRANSPOSERS)
      transpose_channels(shared.raw(raw_at), shared.v[v_at.slot()], channel);
    publish_to_async_units(), filled.arrive();
    shared.raw_ring.release_by_thread(raw_at);
  }
}

INLINE void consume(const Arguments& args, Shared& shared, int warp) {
  Consumer<Shared> me{args.schedule, shared, warp};
  Scores s{};
  Weights p;
  Accumulator<HEAD_DIM> o{};
  ScaledSoftmax softmax{};
  Scales scales{};
  Vault vault{shared.vault[warp], shared.pending[threadIdx.x - 128]};
  float normalise[2];

  auto rescale = [&] {
    if (softmax.moved) vault.rescale(o, softmax.shrink);
  };
  auto start_both = [&](bool add) {
    me.turns.take();
    me.start_scores(s);
    rescale();
    me.start_values(o, p, add);
    me.turns.pass();
  };
  auto begin_softmax = [&](Job job, int block, float slope, float convert) {
    scales.apply_sign(s);
    job.mask(s, block);
    softmax.follow(s, slope, convert, block == job.key_blocks - 2);
    me.await_keys();
  };
  auto end_softmax = [&] { softmax.weigh(s), p.round(s); };
  auto finish_rows = [&](Job job) {
    float lse[2];
    softmax.finish(scales.unit, normalise, lse);
    args.output.store_lse(lse, job, args.schedule);
    softmax.reset();
  };
  auto store_output = [&](Job job) {
    Packed<HEAD_DIM> rounded;
    vault.settle(o, job.key_blocks);
    o.scale_rows(normalise), rounded.round(o);
    store_staged<OUT_STAGES>(rounded, args.output.map, job.queries(), vault.space.staging);
  };

  // Without overlap a consumer waits for each of its matmuls, and the others fill the gaps.
  if (!OVERLAP) {
    me.turns.open();
    for (Job job = me.await_job(); job.key_blocks; job = me.await_job()) {
      scales.fetch_job(args.scales, job);
      softmax.reset(), scales.take_first_unit();
      ROLLED for (int block = job.key_blocks - 1; ; --block) {
        me.await_keys(), me.turns.take(), me.start_scores(s), me.turns.pass();
        const float slope = scales.slope(args.scale_log2), convert = scales.take_next_unit();
        scales.fetch_block(args.scales, max(block - 1, 0));
        me.await_scores<0>(s, block == 0);
        scales.apply_sign(s);
        job.mask(s, block);
        softmax.follow(s, slope, convert, block == job.key_blocks - 2), rescale(), softmax.weigh(s), p.round(s);
        me.start_values(o, p, vault.left_over(block, job.key_blocks)), me.await_values(o, p);
        if (block == 0) break;
        vault.carry_on(o, block, job.key_blocks);
      }
      finish_rows(job), store_output(job);
    }
    me.turns.close();
    return await_stores();
  }

  // Fill the pipeline.
  me.turns.open();
  Job job = me.await_job();
  scales.fetch_job(args.scales, job);
  softmax.reset();
  me.await_keys(), me.start_scores(s), me.await_scores<0>(s, job.key_blocks == 1);
  begin_softmax(job, job.key_blocks - 1, scales.slope(args.scale_log2), 1.f), end_softmax();

  while (true) {
    // The main loop.
    scales.take_first_unit(), softmax.moved = false;
    scales.fetch_block(args.scales, max(job.key_blocks - 2, 0));
    ROLLED for (int block = job.key_blocks - 2; block >= 0; --block) {
      start_both(vault.left_over(block + 1, job.key_blocks));
      const float slope = scales.slope(args.scale_log2), convert = scales.take_next_unit();
      me.await_scores<OVERLAP>(s, block == 0), begin_softmax(job, block, slope, convert);
      scales.fetch_block(args.scales, max(block - 1, 0));
      me.await_values(o, p), end_softmax();
      vault.carry_on(o, block + 1, job.key_blocks);
    }

    // The same step across two jobs.
    const Job next = me.await_job();
    if (!next.key_blocks) break;
    scales.fetch_job(args.scales, next);
    start_both(vault.left_over(0, job.key_blocks));
    finish_rows(job);
    me.await_scores<OVERLAP>(s, next.key_blocks == 1);
    begin_softmax(next, next.key_blocks - 1, scales.slope(args.scale_log2), 1.f);
    me.await_values(o, p), end_softmax();
    store_output(job);
    job = next;
  }

  // Drain the pipeline.
  rescale();
  me.start_values(o, p, vault.left_over(0, job.key_blocks));
  finish_rows(job);
  me.await_values(o, p);
  store_output(job);
  me.turns.close();
  await_stores();
}

extern "C" __global__ __launch_bounds__(128 * (1 + CONSUMERS), 1) void v3_forward_fp8(const __grid_constant__ Arguments args) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  if (threadIdx.x == 0) {
    for (auto& ring : shared.q_ring) ring.init(128);
    shared.k_ring.init(4 * CONSUMERS), shared.raw_ring.init(32 * TRANSPOSERS);
    shared.v_ring.init(4 * CONSUMERS, BLOCK_SCALES ? 1 : 32 * TRANSPOSERS);
    publish_to_async_units();
  }
  __syncthreads();

  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers_to<PRODUCER_REGISTERS>();
    if (warp > 0 && !BLOCK_SCALES) transpose_values(shared, warp - 1);
    else if (warp == 0 && elected()) produce(args, shared);
  } else {
    grow_registers_to<CONSUMER_REGISTERS>();
    consume(args, shared, warp - 4);
  }
}
