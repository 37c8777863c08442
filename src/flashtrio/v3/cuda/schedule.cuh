// Which queries a thread block takes next, and which keys they see.
#pragma once
#include "mask.cuh"
#include "rows.cuh"

// BLOCK_Q queries of one head, as the producer announces them. No key blocks means that the work is over.
struct alignas(16) Ticket { int batch, head, row, key_blocks; };

struct Job : Ticket {
  Sequence sequence;
  int first_key;  // where its blocks of keys start

  INLINE int col(int block) const { return first_key + block * BLOCK_K; }
  INLINE Corner queries(int ahead = 0) const { return sequence.queries.corner(head, row + ahead); }
  INLINE void mask(Scores& s, int block) const { hide_unseen(s, sequence, row, col(block)); }
};

struct Schedule {
  Order order;
  Sequences sequences;
  int group;

  INLINE Job first_job() const { return job_from(blockIdx.x); }
  INLINE Job next_job() const { return job_from(gridDim.x + order.draw()); }

  // For a whole warp, whose own queries start `ahead` rows into the job.
  INLINE Job read(Ticket ticket, int ahead) const {
    const int batch = uniform(ticket.batch), head = uniform(ticket.head), row = uniform(ticket.row);
    const Sequence sequence = sequences.at(batch).made_uniform();
    return {{batch, head, row + ahead, uniform(ticket.key_blocks)}, sequence, first_key(sequence, row)};
  }

 private:
  // A multiple of 16, as dropout needs.
  static INLINE int first_key(const Sequence& sequence, int row) { return WINDOW ? max(sequence.first_key(row), 0) & -16 : 0; }

  INLINE Job job_from(u32 index) const {
    for (; index < order.jobs; index = gridDim.x + order.draw()) {
      const Place place = sequences.locate(QUERIES, order.place(index), BLOCK_Q);
      const Sequence sequence = sequences.at(place.batch);
      const int row = place.rank * BLOCK_Q, first = first_key(sequence, row), keys = sequence.keys_end(row + BLOCK_Q - 1) - first;
      if (VARLEN && row >= sequence.queries.length) continue;
      return {{place.batch, place.head, row, max((keys + BLOCK_K - 1) / BLOCK_K, 1)}, sequence, first};
    }
    return {};
  }
};
