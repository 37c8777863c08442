// The forward pass in FP8 (third paper, section 3.3). Its roles and steps are those of the 16-bit forward.cu.
//
// With BLOCK_SCALES the inputs come from the quantiser, which has transposed V. Otherwise TMA brings V as it lies in
// HBM, and the producer's three idle warps transpose it.
#include "producer.cuh"
#include "scaled_softmax.cuh"
#include "scales.cuh"
#include "transpose.cuh"
#include "vault.cuh"

constexpr int PRODUCER_REGISTERS = CONSUMERS > 2 ? 32 : BLOCK_SCALES ? 24 : 40;
constexpr int CONSUMER_REGISTERS = CONSUMERS > 2 ? 160 : BLOCK_SCALES ? 240 : 232;
constexpr int TRANSPOSERS = 3;

struct Arguments {  // v3/fp8/forward.py packs this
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
  Job job[CONSUMERS][Q_STAGES];  // travels with Q
  int last_raw[RAW_STAGES];      // travels with the raw V
  Ring<Q_STAGES> q_ring[CONSUMERS];
  Ring<KV_STAGES> k_ring, v_ring;
  Ring<RAW_STAGES> raw_ring;

  INLINE SharedTile<BLOCK_K>& raw(Cursor<RAW_STAGES> at) { return k[KV_STAGES + at.slot]; }
};
static_assert(sizeof(Shared) == SHARED_BYTES, "v3/fp8/table.py counts shared memory differently");

INLINE void produce(const Arguments& args, Shared& shared) {
  Cursor<KV_STAGES> v_at;
  Cursor<RAW_STAGES> raw_at;
  load_jobs(args, shared, [&](Corner at, bool last) {
    if (BLOCK_SCALES) {
      at.row = u32(at.row) / BLOCK_K * HEAD_DIM;
      load_tile(shared.v[v_at.slot], args.v, at, shared.v_ring.acquire(v_at)), v_at.advance();
    } else {
      Barrier& filled = shared.raw_ring.acquire(raw_at);
      shared.last_raw[raw_at.slot] = last;
      load_tile(shared.raw(raw_at), args.v, at, filled), raw_at.advance();
    }
  });
}

INLINE void transpose_values(Shared& shared, int transposer) {
  Cursor<RAW_STAGES> raw_at;
  Cursor<KV_STAGES> v_at;
  for (bool last = false; !last; v_at.advance()) {
    shared.raw_ring.await(raw_at);
    last = uniform(shared.last_raw[raw_at.slot]);
    Barrier& filled = shared.v_ring.acquire(v_at);
    ROLLED for (u32 channel = 16 * transposer; channel < HEAD_DIM; channel += 16 * TRANSPOSERS)
      transpose_channels(shared.raw(raw_at), shared.v[v_at.slot], channel);
    publish_to_async_units(), filled.arrive();
    shared.raw_ring.release_by_thread(raw_at);
  }
}

INLINE void consume(const Arguments& args, Shared& shared, int warp) {
  const int consumer = warp / 4;
  const Turns turns{consumer};
  Cursor<Q_STAGES> q_at;
  Cursor<KV_STAGES> k_at, v_at;
  Scores s;
  Weights p;
  Accumulator<HEAD_DIM> o;
  ScaledSoftmax softmax;
  Scales scales;
  Vault vault{shared.vault[warp]};
  float normalise[2];

  auto await_job = [&] {
    shared.q_ring[consumer].await(q_at);
    const Job job = shared.job[consumer][q_at.slot];
    return Job{uniform(job.batch), uniform(job.head), uniform(job.row) + 16 * warp, uniform(job.key_blocks)};
  };
  auto start_scores = [&] { start_product(s, shared.q[consumer][q_at.slot], shared.k[k_at.slot]); };
  auto start_values = [&] {
    shared.v_ring.await(v_at);
    start_adding_product(o, p, shared.v[v_at.slot]);
  };
  auto start_both = [&] {
    shared.k_ring.await(k_at);
    turns.take(), start_scores(), start_values(), turns.pass();
  };
  auto weigh_scores = [&](Job job, int block) {
    s.pin();
    shared.k_ring.release_by_warp(k_at);
    if (block == 0) shared.q_ring[consumer].release_by_thread(q_at);
    args.schedule.hide_unseen(s, job.row, block * BLOCK_K);
    softmax.update(s, scales.slope(args.scale_log2));
    s.pin();
  };
  auto await_values = [&] {
    if (OVERLAP) shared.v_ring.await(v_at);  // ends the basic block, which keeps the wait below the softmax
    await_matmuls<0>(), o.pin(), p.pin();
    shared.v_ring.release_by_warp(v_at);
  };
  auto finish_softmax = [&](Job job) {
    float lse[2];
    softmax.finish(scales.unit, normalise, lse);
    args.output.store_lse(lse, {job.batch, job.head, job.row}, args.schedule);
    softmax.reset();
  };
  auto store_output = [&](Job job) {
    Packed<HEAD_DIM> rounded;
    vault.settle(o, job.key_blocks);
    o.scale_rows(normalise), rounded.round(o);
    args.output.store_staged(rounded, {job.batch, job.head, job.row}, vault.space.staging);
  };

  // Fill the pipeline.
  turns.open();
  Job job = await_job();
  scales.fetch_job(args.scales, job, args.schedule.seqlen_q);
  softmax.reset();
  shared.k_ring.await(k_at);
  start_scores(), await_matmuls<0>();
  weigh_scores(job, job.key_blocks - 1);
  p.round(s);

  while (true) {
    // The main loop.
    o.clear(), scales.take_first_unit();
    ROLLED for (int block = job.key_blocks - 2; block >= 0; --block) {
      scales.fetch_block(args.scales, block);
      start_both();
      await_matmuls<OVERLAP ? 1 : 0>(), weigh_scores(job, block);
      const float convert = scales.take_next_unit();
      await_values(), p.round(s);
      vault.carry_on(o, {convert * softmax.shrink[0], convert * softmax.shrink[1]}, block + 1, job.key_blocks);
    }

    // The same step across two jobs.
    const Job next = await_job();
    if (!next.key_blocks) break;
    scales.fetch_job(args.scales, next, args.schedule.seqlen_q);
    start_both();
    finish_softmax(job);
    await_matmuls<OVERLAP ? 1 : 0>(), weigh_scores(next, next.key_blocks - 1);
    await_values(), p.round(s);
    store_output(job);
    job = next;
  }

  // Drain the pipeline.
  start_values();
  finish_softmax(job);
  await_values();
  store_output(job);
  turns.close();
  await_stores<0>();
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
