// What narrow.cu and wide.cu share: the producer, and how a thread block's warps get their roles.
#pragma once
#include "dq.cuh"

// One thread. Each load waits for its buffer, so they are listed in the order in which the job before frees them.
template <class Shared> INLINE void produce(const Arguments& args, Shared& shared) {
  static_assert(K_STAGES <= 2 && Q_STAGES <= 2 && DO_STAGES <= 2, "a cursor is then a plain count, and they share registers");
  for (u32 jobs = 0, steps = 0;; ++jobs) {
    const Cursor<JOB_STAGES> job_at{jobs};
    const Cursor<K_STAGES> k_at{jobs};
    const Ticket ticket = args.next_ticket();
    Barrier& announced = shared.job_ring.acquire(job_at);
    shared.ticket[job_at.slot()] = ticket, announced.arrive();
    if (ticket.col < 0) return;

    const Job job = args.job(ticket, args.sequences.at(ticket.batch));
    const Corner keys = job.keys_to_load(u32(job.head) / args.parts);
    auto load_k = [&] { load_tile(shared.k[k_at.slot()], args.k, keys, shared.k_ring.acquire(k_at)); };
    if (K_STAGES > 1) load_k();
    else prefetch_to_l2(args.k, keys);
    prefetch_to_l2<VALUE_SLABS>(args.v, keys);

    bool first = true;
    ROLLED for (Step step(job);; step.advance(args), first = false) {
      const Cursor<Q_STAGES> q_at{steps};
      const Cursor<DO_STAGES> do_at{steps++};
      const Corner queries = step.corner(args, job);
      if (DO_STAGES == 1) prefetch_to_l2<VALUE_SLABS>(args.dout, queries);
      Barrier& filled = shared.q_ring.acquire(q_at);
      load_tile(shared.q[q_at.slot()], args.q, queries, filled);
      load_whole(shared.terms[q_at.slot()], args.workspace.travelling_terms() + step.index(args, job), filled);
      if (first) load_tile(shared.v, args.v, keys, shared.v_ring.acquire({jobs}));
      load_tile(shared.dout[do_at.slot()], args.dout, queries, shared.do_ring.acquire(do_at));
      if (first && K_STAGES == 1) load_k();
      if (step.is_last(args, job)) break;
    }
  }
}

// How many arrivals a barrier waits for, where the two kernels differ.
struct Arrivals { int q_read, v_read, exchange_read, exchange_written; };

template <class Shared, class Consume> INLINE void take_role(const Arguments& args, Shared& shared, Arrivals arrivals, Consume consume) {
  static_assert(sizeof(Shared) <= SHARED_BYTES, "v3/backward/config.py counts shared memory differently");
  if (threadIdx.x == 0) {
    shared.job_ring.init(32 * (CONSUMER_WARPS + WRITERS));
    shared.k_ring.init(CONSUMER_WARPS), shared.v_ring.init(arrivals.v_read);
    shared.q_ring.init(arrivals.q_read, 2), shared.do_ring.init(CONSUMER_WARPS);
    shared.exchange_ring.init(arrivals.exchange_read, arrivals.exchange_written);
    for (auto& ring : shared.dq_ring) ring.init(1, 4);
    publish_to_async_units();
  }
  __syncthreads();

  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers_to<24>();
    if (warp < WRITERS) write_pieces(args, shared, warp);
    else if (warp == WRITERS && elected()) produce(args, shared);
  } else {
    grow_registers_to<240>();
    consume(warp - 4);
    await_stores();
  }
}
