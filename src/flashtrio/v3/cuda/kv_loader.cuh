// The producer of both forward kernels: one thread that takes work tiles and has TMA load their K, V and Q.
#pragma once
#include "free_scores.cuh"
#include "headroom.cuh"
#include "tile_scheduler.cuh"

// A consumer starts S for a new block together with P V for the block before, so K runs one block ahead of V.
template <class Arguments, class Shared>
struct KVLoader {
  const Arguments& args;
  Shared& shared;
  PipelineState<Q_STAGES> q_state;
  PipelineState<KV_STAGES> k_state;
  Corner at;      // the latest block of K, which is the next block of V
  int final_row;  // what `at.row` will be at the end of the work tile. With SPARSE, where the list starts
  int listed;     // with SPARSE, the index of the entry for `at`
  Corner bias;    // with TILED_BIAS, the work tile's queries in it
  int to_slots;   // in 8 bits with VARLEN, what takes `at.row` to a token of the quantiser's blocks
  u32 ticket;     // for the next work tile. It is drawn with this one's last K, because the counter is slow to answer.

  INLINE void start() {
    const ForwardWorkTile work = args.scheduler.first_work();
    load_q(work);
    aim_at_bias(work);
    begin_work(work);
    if (!VARLEN || work.is_valid()) {
      load_k(at);
    }
    if constexpr (Q_STAGES > 1) {
      load_samples(work);
    }
  }

  INLINE bool has_more() const { return at.row >= 0; }

  // Loads one block of K and one of V. The kernels lay V out differently, so each passes its own
  // load_v(corner, is_last), where is_last says that no other block will follow.
  template <class LoadV>
  INLINE void step(LoadV load_v) {
    if ((SPARSE ? listed : at.row) > final_row) {
      const int next = SPARSE ? args.scheduler.lists.entry(listed - 1).block() * BLOCK_K : block_info::next_key(at.row);
      if ((SPARSE ? listed - 1 : next) == final_row) {
        ticket = args.scheduler.tiles.next_index();
      }
      load_k({at.batch, at.head, next});
      load_v(at, false);
      at.row = next;
      listed -= SPARSE;
      return;
    }

    // This is the last V of a work tile, and it goes with the first K of the next. If Q has only one stage, the next Q
    // cannot be loaded until this tile's last S is done. It is prefetched to L2 in the meantime.
    const ForwardWorkTile work = args.scheduler.work_for(ticket);
    if constexpr (Q_STAGES > 1) {
      load_q(work);
    } else if (work.is_valid()) {
      ROLLED
      for (int consumer = 0; consumer < CONSUMERS; ++consumer) {
        prefetch_to_l2(args.q, work.queries(consumer * CONSUMER_ROWS));
      }
    }
    if (work.is_valid()) {
      aim_at_bias(work);
      load_k(last_keys(work));
    } else {
      // Consumers wait for K before they learn that the work is over.
      Barrier& full = shared.k_pipeline.acquire(k_state);
      full.arrive();
      if constexpr (TILED_BIAS) {
        full.arrive();
      }
    }
    if constexpr (Q_STAGES > 1) {
      load_samples(work);
    } else if constexpr (SAMPLES_VALUES) {
      if (work.is_valid()) {
        prefetch_to_l2<VALUE_SLABS>(args.v_row, first_value(work));
      }
    }
    load_v(at, !work.is_valid());
    if constexpr (Q_STAGES == 1) {
      load_q(work);
    }
    begin_work(work);
  }

 private:
  INLINE Corner last_keys(const ForwardWorkTile& work) const {
    return args.scheduler.keys(work, SPARSE ? work.last_block : work.num_n_blocks - 1);
  }

  INLINE Corner first_value(const ForwardWorkTile& work) const {
    return work.seqlen_info.keys.corner(last_keys(work).head, 0);
  }

  INLINE void begin_work(const ForwardWorkTile& work) {
    if (SPARSE && !work.is_valid()) {
      at.row = -1;
      return;
    }
    at = last_keys(work);
    if constexpr (VARLEN && INPUT_BYTES == 1) {
      const Span keys = work.seqlen_info.keys;
      to_slots = Seqlens::first_slot(keys.start(), work.batch, BLOCK_K) * BLOCK_K - keys.corner(0, 0).row;
    }
    final_row = SPARSE ? work.list : args.scheduler.keys(work, 0).row;
    listed = work.list + work.num_n_blocks - 1;
    if (VARLEN && !work.is_valid()) {
      at.row = -1;
    }
    if (work.num_n_blocks == 1) {
      ticket = args.scheduler.tiles.next_index();
    }
  }

  INLINE void aim_at_bias(const ForwardWorkTile& work) {
    if constexpr (TILED_BIAS) {
      bias = extras_of(args).bias_corner(work.batch, work.head, work.row);
    }
  }

  // A tile of the bias shares the stage of K.
  INLINE void load_k(Corner from) {
    Barrier& full = shared.k_pipeline.acquire(k_state);
    load_tile(shared.k[k_state.stage()], args.k, from, full);
    if constexpr (TILED_BIAS) {
      load_tile(shared.bias(k_state.stage()), extras_of(args).bias_tiles, bias, full, from.row / SLAB_WORDS);
    }
    k_state.advance();
  }

  // Each consumer gets its own 64 queries, and the work tile's coordinates with them. Causal tiles run out of step, so
  // they need L2 for K and V.
  INLINE void load_q(ForwardWorkTile work) {
    ROLLED
    for (int consumer = 0; consumer < CONSUMERS; ++consumer) {
      Barrier& full = shared.q_pipeline[consumer].acquire(q_state);
      shared.work[consumer][q_state.stage()] = work;
      if (work.is_valid()) {
        constexpr L2 HINT = CAUSAL ? L2::EVICT_FIRST : L2::NORMAL;
        load_tile<HINT>(shared.q[consumer][q_state.stage()], args.q, work.queries(consumer * CONSUMER_ROWS), full);
      } else {
        full.arrive();
      }
      if constexpr (Q_STAGES == 1) {
        load_sample(work, consumer);  // It must not wait until the next consumer has released its Q.
      }
    }
    if constexpr (Q_STAGES == 1) {
      q_state.advance();
    }
  }

  // A sample of headroom.cuh completes a consumer's stage of Q.
  INLINE void load_sample(const ForwardWorkTile& work, int consumer) {
    if constexpr (SAMPLES_VALUES) {
      Barrier& full = shared.q_pipeline[consumer].full[q_state.stage()];
      if (work.is_valid()) {
        load_tile(shared.samples[consumer][q_state.stage()], args.v_row, first_value(work), full);
      } else {
        full.arrive();
      }
    }
  }

  // If Q is loaded ahead, the samples come after K, which must not wait for them.
  INLINE void load_samples(ForwardWorkTile work) {
    UNROLL
    for (int consumer = 0; consumer < CONSUMERS; ++consumer) {
      load_sample(work, consumer);
    }
    q_state.advance();
  }
};
