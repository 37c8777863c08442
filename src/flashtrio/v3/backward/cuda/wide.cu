// The backward pass for head dims above 128, where a consumer's registers hold dK or dV but not both.
//
// So the two consumers split the work by matrix. The first computes S, P and dV, and the second dP, dS and dK. Both sum
// their matrix transposed, which frees a job's keys from being a multiple of 64. More keys mean fewer additions into
// dQ, and those are what limits this kernel.
#include "mask.cuh"
#include "reweigh.cuh"
#include "roles.cuh"
#include "transposed.cuh"

using Scores = Accumulator<BLOCK_K>;  // queries x keys
constexpr int P = 0, DS = 1;          // the consumers, by what each hands to both
static_assert(BLOCK_Q == CONSUMER_ROWS);

// There is no room for P and its consumer's piece of dQ, but they are never needed together.
struct Exchange {
  using Tile = SharedTile<BLOCK_K, SLAB_ROW_BYTES>;  // keys x queries
  union { Tile p; float4 first_piece[PIECE_QUADS]; };
  Tile ds;
  float4 second_piece[PIECE_QUADS];

  INLINE Tile& tile(int consumer) { return consumer == P ? p : ds; }
  INLINE float4* piece(int consumer) { return consumer == P ? first_piece : second_piece; }
};
using Shared = SharedWith<Exchange>;

// G travels in the tile that dS will take. There, and where a piece takes P's place, threads write what other threads
// have read, and each arrives for itself.
constexpr int LANES_ARRIVING = is_direct(P) && !REWEIGHS ? 1 : 32;
INLINE void arrive_at_exchange(Barrier& barrier) { LANES_ARRIVING == 1 ? barrier.arrive_once_per_warp() : barrier.arrive(); }

// Here a query is a row, so a thread needs only two of each term.
struct RowTerms {
  Split minus[2];
  int unusual;

  INLINE RowTerms(const Terms& terms, Term term, int row) : minus{terms.minus[row][term], terms.minus[row + 8][term]}, unusual(terms.unusual) {}
};

// From capped and masked scores to G, in place. round_kept() completes p.
INLINE void weigh(Scores& s, Packed<BLOCK_K>& p, const Arguments& args, const TileChanges<BLOCK_K>& changes, RowTerms terms, const PlainTerms& plain, int row) {
  const bool unusual = in_any_lane(terms.unusual);
  auto huge = [&](float score, int i) { return exponent_of_huge(score, args.unit, plain.of[LSE][row + 8 * Scores::half(i)]); };
  if (!REWEIGHS) changes.penalise(s);
  if (!REWEIGHS && unusual) UNROLL for (int i = 0; i < Scores::SIZE; ++i) s.at[i] = huge(s.at[i], i);
  const float slope = unusual ? 1.f : args.unit_log2, shift[2] = {terms.minus[0].sum() * slope, terms.minus[1].sum() * slope};
  auto weight = [&](float score, int i) { return exp2_fast(fmaf(score, slope, shift[Scores::half(i)])); };
  if (!REWEIGHS) UNROLL for (int i = 0; i < Scores::SIZE; ++i) s.at[i] = weight(s.at[i], i);
  else if (unusual) reweigh(s, p, changes, [&](float score, int i) { return exp2_fast(huge(score, i)); });
  else reweigh(s, p, changes, weight);
}

INLINE Pair deltas(RowTerms terms, const PlainTerms& plain, int row) {
  if (in_any_lane(terms.unusual)) return {plain.of[DELTA][row], plain.of[DELTA][row + 8]};
  return {-terms.minus[0].sum(), -terms.minus[1].sum()};
}

template <int ME> INLINE void consume(const Arguments& args, Shared& shared, int warp) {
  Cursor<JOB_STAGES> job_at;
  Cursor<K_STAGES> k_at;
  Cursor<1> v_at;
  u32 steps = 0;
  Cursor<Q_STAGES> q_at;
  Cursor<DO_STAGES> do_at;
  PieceSender<Shared> sender{shared, warp};
  constexpr int SLABS = ME == P ? VALUE_SLABS : HEAD_SLABS;
  Accumulator<BLOCK_K> sum[SLABS] = {};  // dV or dK
  Scores s;                              // or dP
  Packed<BLOCK_K> rounded;
  Piece dq;

  auto slot_of = [&](int which) { return Cursor<2>{2 * steps + which}; };  // P and dS alternate in one ring
  auto await_shared = [&](int which) { shared.exchange_ring.await(slot_of(which)); };
  auto release_shared = [&](int which) { arrive_at_exchange(shared.exchange_ring.drained[which]); };
  auto acquire_tile = [&]() -> Barrier& {
    if (ME == P && !is_direct(P)) sender.await_room();
    return shared.exchange_ring.acquire(slot_of(ME));
  };
  auto share = [&] {
    Barrier& filled = acquire_tile();
    store_transposed(&shared.exchange.tile(ME), rounded, warp), publish_to_async_units(), __syncwarp();
    arrive_at_exchange(filled), await_shared(ME);
  };
  auto start_dq = [&](int piece) { start_product<BLOCK_K>(dq, Columns(shared.k[k_at.slot()], piece), Columns(shared.exchange.ds)); };
  auto pin_sum = [&] { UNROLL for (auto& slab : sum) slab.pin(); };

  for (Job job; (job = shared.await_job(args, job_at)).col >= 0;) {
    bool add = false;
    ROLLED for (Step step(job);; step.advance(args), add = true) {
      const bool last = step.is_last(args, job);
      const auto& q = shared.q[q_at.slot()];
      const auto& dout = shared.dout[do_at.slot()];
      const int row = warp % 4 * 16 + lane() / 4;
      auto send_dq = [&](int piece) {
        if (is_direct(piece)) add_direct(dq, args.workspace.sums_of(step.index(args, job), piece), warp);
        else sender.await_room(), sender.send(dq);
      };

      if constexpr (ME == P) {
        if (!add) shared.k_ring.await(k_at);
        shared.q_ring.await(q_at);
        const RowTerms terms(shared.terms[q_at.slot()], LSE, row);
        start_product<HEAD_DIM>(s, Rows(q), Rows(shared.k[k_at.slot()]));
        const TileChanges<BLOCK_K> changes(args.changes, job.sequence, job.batch, step.head(args, job), step.row() + 16 * warp, job.col);
        await_matmuls<0>(), s.pin();
        changes.cap(s), hide_unseen(s, job.sequence, step.row() + 16 * warp, job.col);
        weigh(s, rounded, args, changes, terms, step.plain_terms(args, job), row);
        shared.q_ring.release_by_thread(q_at), round_kept(s, rounded);
        if (REWEIGHS) {
          Packed<BLOCK_K> g;
          g.round(s), shared.exchange_ring.acquire(slot_of(DS)), store_transposed(&shared.exchange.ds, g, warp);
        }
        share();

        shared.do_ring.await(do_at), start_sums<BLOCK_Q>(sum, dout, Rows(shared.exchange.p), add);
        await_matmuls<0>(), pin_sum();
        shared.do_ring.release_by_warp(do_at), release_shared(P);
        await_shared(DS), start_dq(ME);
        if (!is_direct(P)) shared.exchange_ring.acquire(slot_of(P + 2));  // a piece takes P's place
        await_matmuls<0>(), dq.pin(), send_dq(ME);
      } else {
        if (!add) shared.v_ring.await(v_at);
        shared.do_ring.await(do_at), start_product<VALUE_DIM>(s, Rows(dout), Rows(shared.v));
        shared.q_ring.await(q_at);
        const Pair delta = deltas({shared.terms[q_at.slot()], DELTA, row}, step.plain_terms(args, job), row);
        await_matmuls<0>(), s.pin();
        shared.do_ring.release_by_warp(do_at);
        if (last) shared.v_ring.release_by_warp(v_at);
        await_shared(P);
        UNROLL for (int i = 0; i < Scores::SIZE; i += 2) {
          u32& pair = rounded.at[i / 2];
          if (i % 8 == 0) load_matrices_transposed(transposed_address(&shared.exchange.tile(REWEIGHS ? DS : P), warp) + 2 * i * SLAB_ROW_BYTES, &pair);
          float g[2];
          unpack(pair, g[0], g[1]);
          pair = pack(score_gradient(g[0], s.at[i], delta[Scores::half(i)]), score_gradient(g[1], s.at[i + 1], delta[Scores::half(i)]));
        }
        __syncwarp(), release_shared(P), share();

        if (!add) shared.k_ring.await(k_at);
        start_dq(ME), start_sums<BLOCK_Q>(sum, q, Rows(shared.exchange.ds), add);
        await_matmuls<1>(), dq.pin(), send_dq(ME);
      }

      if (ME + 2 < PIECES) await_shared(DS), start_dq(ME + 2);
      await_matmuls<0>(), dq.pin(), pin_sum();
      release_shared(DS), ++steps;
      if (ME == DS) shared.q_ring.release_by_thread(q_at);
      if (last) shared.k_ring.release_by_warp(k_at);
      if (ME + 2 < PIECES) send_dq(ME + 2);
      if (last) break;
    }

    // dV and dK leave through the buffers of P and dS, a slab at a time.
    acquire_tile();
    UNROLL for (int slab = 0; slab < SLABS; ++slab) {
      if (ME == DS) sum[slab].scale_rows({args.scale, args.scale});
      rounded.round(sum[slab]);
      if (slab > 0) await_stores(), meet_warpgroup(ME);
      store_transposed(&shared.exchange.tile(ME), rounded, warp), publish_to_async_units(), meet_warpgroup(ME);
      if (warp % 4 == 0) store_slab(ME == P ? args.dv : args.dk, job.keys(job.head), slab, shared_address(&shared.exchange.tile(ME)));
    }
    await_stores(), meet_warpgroup(ME);
    if (REWEIGHS) meet_consumers();  // the next G must not overwrite dK
  }
}

extern "C" __global__ __launch_bounds__(384, 1) void v3_backward(const __grid_constant__ Arguments args) {
  extern __shared__ Shared memory[];
  take_role(args, memory[0], {32 * CONSUMER_WARPS, 4, LANES_ARRIVING * CONSUMER_WARPS, LANES_ARRIVING * 4}, [&](int warp) {
    if (warp < 4) consume<P>(args, memory[0], warp);
    else consume<DS>(args, memory[0], warp);
  });
}
