// The backward pass for head dims up to 128 (third paper, Algorithm 3).
//
// A job is 128 keys, and each of two consumers keeps dK and dV for 64 of them in registers while the queries stream
// past. It computes S and dP transposed, so that P and dS are already the left operands of dV and dK. Only dS goes to
// shared memory, where both consumers need all of it for their pieces of dQ.
#include "roles.cuh"
#include "staging.cuh"
#include "transposed.cuh"

using Scores = Accumulator<BLOCK_Q>;  // keys x queries
static_assert(BLOCK_K == 2 * CONSUMER_ROWS);

struct Exchange {
  SharedTile<BLOCK_Q, 2 * BLOCK_K> ds[2];  // of two steps, with a slab from each consumer
  float4 pieces[2][PIECE_QUADS];

  INLINE float4* piece(int consumer) { return pieces[consumer]; }
};
using Shared = SharedWith<Exchange>;

// A thread's terms for 16 queries, which are 8 of its scores.
struct Terms {
  float at[4];

  Terms() = default;
  INLINE Terms(const float* all, int first_score) {
    const float4 four = reinterpret_cast<const float4*>(all)[first_score / 2 + lane() % 4];
    at[0] = four.x, at[1] = four.y, at[2] = four.z, at[3] = four.w;
  }
  INLINE float of(int score) const { return at[score % 8 / 4 * 2 + score % 2]; }
};

// For the 16 keys from `warp_col` on, against the queries from `row` on.
INLINE void mask(Scores& s, const Arguments& args, int warp_col, int row) {
  if (warp_col + 16 <= args.seqlen_k && (!CAUSAL || args.first_to_see(warp_col + 15) <= row)) return;
  int limit[2];
  UNROLL for (int r = 0; r < 2; ++r) {
    const int key = warp_col + 8 * r + lane() / 4;
    limit[r] = key >= args.seqlen_k ? BLOCK_Q : CAUSAL ? args.first_to_see(key) - row - Scores::first_column() : 0;
  }
  UNROLL for (int i = 0; i < Scores::SIZE; ++i)
    if (Scores::column(i) < limit[Scores::half(i)]) s.at[i] = minus_infinity();
}

INLINE void consume(const Arguments& args, Shared& shared, int warp) {
  const int consumer = warp / 4;
  Cursor<JOB_STAGES> job_at;
  Cursor<K_STAGES> k_at, k_before;
  Cursor<1> v_at;
  Cursor<Q_STAGES> q_at;
  Cursor<DO_STAGES> do_at;
  Cursor<2> ds_at, ds_before;
  PieceSender<Shared> sender{shared, warp};
  Accumulator<HEAD_DIM> dk{}, dv{};
  Scores s, dp;
  Packed<BLOCK_Q> p, ds;
  Piece dq;

  auto turn = [&](int mode, bool take) {
    if (PINGPONG != mode) return;
    if (take) asm volatile("bar.sync %0, 256;" :: "r"(1 + consumer) : "memory");
    else asm volatile("bar.arrive %0, 256;" :: "r"(2 - consumer) : "memory");
  };
  auto start_dq = [&](Cursor<K_STAGES> keys, Cursor<2> at) {
    start_product<BLOCK_K>(dq, Columns(shared.k[keys.slot()], slab_of(consumer)), Rows(shared.exchange.ds[at.slot()], first_row_of(consumer)));
  };
  auto store = [&](Accumulator<HEAD_DIM>& x, const TensorMap& map, Job job, float scale = 1.f) {
    Packed<HEAD_DIM> rounded;
    rounded.round(x, scale);
    constexpr int ROOM = WARP_QUADS * 16 / sizeof(Staging);
    store_staged<ROOM>(rounded, map, {job.batch, job.head, job.col + 16 * warp}, reinterpret_cast<Staging*>(sender.room()));
  };

  Job job = shared.await_job(job_at);
  Step step(args);
  bool add = false;
  if (job.col < 0) return;
  if (consumer == 1) turn(1, false), turn(2, false), turn(3, false);
  turn(1, true);
  do {
    const RowTerms& terms = shared.terms[q_at.slot()];
    const auto &q = shared.q[q_at.slot()], &dout = shared.dout[do_at.slot()];
    const bool last = step.is_last(args, job), behind = ds_at.count > 0;

    // S and dP. The tensor cores go first at shared memory, so the row terms are asked for well ahead.
    if (!add) shared.k_ring.await(k_at);
    shared.q_ring.await(q_at);
    constexpr int GROUPS = Scores::SIZE / 8;
    Terms ahead[2 * GROUPS];
    auto fetch = [&](int i) {
      if (i < 2 * GROUPS) ahead[i] = Terms(i < GROUPS ? terms.shift : terms.delta, i % GROUPS * 8);
    };
    const int flag = terms.huge;
    UNROLL for (int i = 0; i < WINDOW; ++i) fetch(i);
    start_product<HEAD_DIM>(s, Rows(shared.k[k_at.slot()], consumer * CONSUMER_ROWS), Rows(q));
    if (!add) shared.v_ring.await(v_at);
    shared.do_ring.await(do_at);
    start_product<HEAD_DIM>(dp, Rows(shared.v, consumer * CONSUMER_ROWS), Rows(dout));
    turn(1, false);

    // P and dS.
    await_matmuls<1>(), s.pin();
    turn(2, true), turn(3, true);
    mask(s, args, job.col + 16 * warp, step.block * BLOCK_Q);
    const bool huge = in_any_lane(flag);
    if (huge) UNROLL for (int i = 0; i < Scores::SIZE; ++i) s.at[i] = exponent_of_huge(s.at[i], args.scale, Terms(terms.lse, i / 8 * 8).of(i));
    const float slope = huge ? 1.f : args.scale_log2;
    UNROLL for (int i = 0; i < Scores::SIZE; ++i) {
      s.at[i] = exp2_fast(fmaf(s.at[i], slope, -ahead[i / 8].of(i)));
      if (i % 8 == 7) fetch(i / 8 + WINDOW);
    }
    s.pin();
    Barrier& filled = shared.exchange_ring.acquire(ds_at);
    await_matmuls<0>(), dp.pin();
    UNROLL for (int i = 0; i < Scores::SIZE; ++i) {
      dp.at[i] = s.at[i] * (dp.at[i] - ahead[GROUPS + i / 8].of(i));
      if (i % 8 == 7) fetch(GROUPS + i / 8 + WINDOW);
    }
    p.round(s), ds.round(dp), p.pin(), ds.pin();
    turn(3, false);
    if (last) shared.v_ring.release_by_warp(v_at);
    if (LAG && behind) shared.exchange_ring.await(ds_before);
    store_transposed(shared.exchange.ds[ds_at.slot()].slab[consumer], ds, warp);
    turn(2, false), turn(1, true);

    // dQ of the step before, dV and dK.
    if (LAG) start_dq(k_before, ds_before);
    start_sum<BLOCK_Q>(dv, p, Columns(dout), add);
    if (LAG) start_sum<BLOCK_Q>(dk, ds, Columns(q), add);
    publish_to_async_units(), __syncwarp(), filled.arrive_once_per_warp();
    if (!LAG) shared.exchange_ring.await(ds_at), start_dq(k_at, ds_at), start_sum<BLOCK_Q>(dk, ds, Columns(q), add);
    ds_at.advance();
    sender.await_room();
    if (!add) await_stores<0>(), __syncwarp();
    await_matmuls<LAG ? 2 : 1>(), dq.pin();
    if (behind || !LAG) {
      shared.exchange_ring.release_by_warp(ds_before), sender.send(dq);
      if (LAG ? !add : last) shared.k_ring.release_by_warp(k_before);
    }
    await_matmuls<0>(), dk.pin(), dv.pin(), p.pin(), ds.pin();
    shared.q_ring.release_by_warp(q_at), shared.do_ring.release_by_warp(do_at);

    // dK and dV leave through this warp's room for dQ.
    step.advance(args, job), add = !last;
    if (last) {
      sender.await_room();
      store(dv, args.dv, job), store(dk, args.dk, job, args.scale);
      k_at.advance(), step = Step(args), job = shared.await_job(job_at);
    }
  } while (job.col >= 0);

  turn(1, false);
  if (consumer == 0) turn(1, true), turn(2, true), turn(3, true);
  if (!LAG) return;
  shared.exchange_ring.await(ds_before), start_dq(k_before, ds_before);
  await_stores<0>(), __syncwarp();
  await_matmuls<0>(), dq.pin(), sender.send(dq);
}

extern "C" __global__ __launch_bounds__(384, 1) void v3_backward(const __grid_constant__ Arguments args) {
  extern __shared__ Shared memory[];
  take_role<CONSUMER_WARPS, CONSUMER_WARPS>(args, memory[0], [&](int warp) { consume(args, memory[0], warp); });
}
