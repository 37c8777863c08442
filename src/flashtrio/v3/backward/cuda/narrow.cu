// The backward pass for head dims up to 128 (third paper, Algorithm 3).
//
// A job is 128 keys, and each of two consumers keeps dK and dV for 64 of them in registers while the queries stream
// past. It computes S and dP transposed, so that P and dS are already the left operands of dV and dK. Only dS goes to
// shared memory, where both consumers need all of it for their pieces of dQ. That product runs one step late, so the
// consumers need not keep in step, and one's exponentials fall under the other's matmuls.
#include "mask.cuh"
#include "reweigh.cuh"
#include "roles.cuh"
#include "staging.cuh"
#include "transposed.cuh"

using Scores = Accumulator<BLOCK_Q>;  // keys x queries
static_assert(BLOCK_K == 2 * CONSUMER_ROWS && K_STAGES == 2 && Q_STAGES == DO_STAGES && VALUE_DIM == HEAD_DIM && READS_TERMS == REWEIGHS);

struct Exchange {
  SharedTile<BLOCK_Q, 2 * BLOCK_K> ds[2];  // of two steps, with a slab from each consumer
  float4 pieces[2][PIECE_QUADS];

  INLINE float4* piece(int consumer) { return pieces[consumer]; }
};
using Shared = SharedWith<Exchange>;

// From scores less their LSE to P. Unusual terms have not been taken off, and plain(LSE, i) fetches them.
template <class Plain> INLINE void weigh(Scores& s, const Arguments& args, bool unusual, Plain plain) {
  if (unusual) UNROLL for (int i = 0; i < Scores::SIZE; ++i) s.at[i] = exponent_of_huge(s.at[i], args.unit, plain(LSE, i));
  const float slope = unusual ? 1.f : args.unit_log2;
  UNROLL for (int i = 0; i < Scores::SIZE; ++i) s.at[i] = exp2_fast(s.at[i] * slope);
}

INLINE void consume(const Arguments& args, Shared& shared, int warp) {
  const int consumer = warp / 4;
  Cursor<JOB_STAGES> job_at;
  Cursor<K_STAGES> k_at, k_before;
  Cursor<1> v_at;
  Cursor<Q_STAGES> q_at;  // and of dO
  Cursor<2> ds_at, ds_before;
  PieceSender<Shared> sender{shared, warp};
  Accumulator<HEAD_DIM> dk{}, dv{};
  Scores s, dp;
  Packed<BLOCK_Q> p, ds;
  Piece dq;
  Picker lse(LSE), delta(DELTA);

  auto start_dq = [&](Cursor<K_STAGES> keys, Cursor<2> at) {
    start_product<BLOCK_K>(dq, Columns(shared.k[keys.slot()], slab_of(consumer)), Rows(shared.exchange.ds[at.slot()], first_row_of(consumer)));
  };
  auto store = [&](Accumulator<HEAD_DIM>& x, const TensorMap& map, const Job& job, float scale = 1.f) {
    Packed<HEAD_DIM> rounded;
    rounded.round(x, scale);
    constexpr int ROOM = WARP_QUADS * 16 / sizeof(Staging);
    store_staged<ROOM>(rounded, map, job.keys(job.head, 16 * warp), reinterpret_cast<Staging*>(sender.room()));
  };

  Job job = shared.await_job(args, job_at);
  Step step(job);
  bool add = false;  // whether the job has had a step
  if (job.col < 0) return;
  do {
    const SharedTerms& terms = shared.terms[q_at.slot()];
    const auto &q = shared.q[q_at.slot()], &dout = shared.dout[q_at.slot()];
    const bool last = step.is_last(args, job), behind = ds_at.count > 0;
    auto plain = [&](Term term, int i) {
      return terms.plain(step.plain_terms(args, job)).of[term][Scores::first_column() + Scores::column(i)];
    };

    // [excerpt: v3 backward S and dP]
    // S and dP, each less its term.
    if (!add) shared.k_ring.await(k_at);
    shared.q_ring.await(q_at);
    const int flag = terms.unusual_in_one_lane();
    start_product_less(s, Rows(shared.k[k_at.slot()], consumer * CONSUMER_ROWS), Rows(q), terms, lse);
    if (!add) shared.v_ring.await(v_at);
    shared.do_ring.await(q_at);
    start_product_less(dp, Rows(shared.v, consumer * CONSUMER_ROWS), Rows(dout), terms, delta);

    // [excerpt: v3 backward P and dS]
    // P and dS. Once all of the dS before is there, the dQ before that is done, which frees a buffer for this dS.
    const TileChanges<BLOCK_Q, true> changes(args.changes, job.sequence, job.batch, step.head(args, job), step.row(), job.col + 16 * warp);
    await_matmuls<1>(), s.pin();
    changes.cap(s), hide_unseen_transposed(s, job.sequence, step.row(), job.col + 16 * warp);
    const bool unusual = !REWEIGHS && in_any_lane(flag);
    if (REWEIGHS) reweigh(s, p, changes, [&](float score, int i) { return exp2_fast(exponent_of_huge(score, args.unit, plain(LSE, i))); });
    else changes.penalise(s), weigh(s, args, unusual, plain);
    s.pin();
    if (DV_FIRST) round_kept(s, p), p.pin();
    if (behind) shared.exchange_ring.await(ds_before);
    if (DV_FIRST) start_sum<BLOCK_Q>(dv, p, Columns(dout), add);
    await_matmuls<DV_FIRST>(), dp.pin();
    if (!READS_TERMS) lse.pin(), delta.pin();
    if (unusual) UNROLL for (int i = 0; i < Scores::SIZE; ++i) dp.at[i] -= plain(DELTA, i);
    UNROLL for (int i = 0; i < Scores::SIZE; ++i) dp.at[i] = REWEIGHS ? score_gradient(s.at[i], dp.at[i], plain(DELTA, i)) : dp.at[i] * s.at[i];
    if (!DV_FIRST) round_kept(s, p), p.pin();
    ds.round(dp), ds.pin();
    if (last) shared.v_ring.release_by_warp(v_at);

    // dQ of the step before, dV and dK.
    store_transposed(shared.exchange.ds[ds_at.slot()].slab[consumer], ds, warp);
    start_dq(k_before, ds_before);
    if (!DV_FIRST) start_sum<BLOCK_Q>(dv, p, Columns(dout), add);
    start_sum<BLOCK_Q>(dk, ds, Columns(q), add);
    publish_to_async_units(), sender.await_room();
    if (!add) await_stores();
    await_matmuls<2 - DV_FIRST>(), dq.pin(), __syncwarp();
    shared.exchange_ring.filled[ds_at.slot()].arrive_once_per_warp(), ds_before = ds_at, ds_at.advance();
    if (behind) sender.send(dq);
    if (behind && !add) shared.k_ring.release_by_warp(k_before);
    await_matmuls<0>(), dk.pin(), dv.pin(), p.pin(), ds.pin();
    shared.do_ring.drained[q_at.slot()].arrive_once_per_warp();
    if (READS_TERMS) shared.q_ring.release_by_thread(q_at);
    else shared.q_ring.release_by_warp(q_at);

    // dK and dV leave through this warp's room for dQ.
    step.advance(args), add = !last;
    if (last) {
      sender.await_room();
      store(dv, args.dv, job), store(dk, args.dk, job, args.scale);
      k_at.advance(), job = shared.await_job(args, job_at), step = Step(job);
    }
  } while (job.col >= 0);

  shared.exchange_ring.await(ds_before), start_dq(k_before, ds_before);
  await_stores(), __syncwarp();
  await_matmuls<0>(), dq.pin(), sender.send(dq);
}

extern "C" __global__ __launch_bounds__(384, 1) void v3_backward(const __grid_constant__ Arguments args) {
  extern __shared__ Shared memory[];
  const Arrivals arrivals{(READS_TERMS ? 32 : 1) * CONSUMER_WARPS, CONSUMER_WARPS, CONSUMER_WARPS, CONSUMER_WARPS};
  take_role(args, memory[0], arrivals, [&](int warp) { consume(args, memory[0], warp); });
}
