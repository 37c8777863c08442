// Loads whose addresses come from a table, and which so cannot be one TMA tile.
#pragma once
#include "tma.cuh"

// Starts to copy 16 bytes from HBM to shared memory. If `copies` is false, it reads nothing and writes zeros.
INLINE void gather_or_zero(u32 address, const void* from, bool copies) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(copies ? 16 : 0)
               : "memory");
}

// Closes a group of those copies.
INLINE void commit_gathers() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until only this thread's LATEST groups are still in flight.
template <int LATEST>
INLINE void wait_for_gathers() {
  asm volatile("cp.async.wait_group %0;" ::"n"(LATEST) : "memory");
}

// This thread arrives at the barrier once all its copies so far have.
INLINE void arrive_after_gathers(Barrier& full) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&full)) : "memory");
}

// Like Barrier::expect, by one lane in the name of all 32.
INLINE void expect_for_warp(Barrier& full, u32 bytes) {
  full.expect(bytes);
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], 31;" ::"r"(shared_address(&full)) : "memory");
}

// Starts TMA on one slab of a map's box. The barrier must expect its bytes.
INLINE void load_box(u32 target, const TensorMap& map, Corner at, int slab, Barrier& full, bool evicts_first) {
  const u64 policy = evicts_first ? 0x12F0000000000000 : 0x1000000000000000;  // as createpolicy makes them
  TMA("cp.async.bulk.tensor.", ".shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%6], ",
      ", [%7], %8;", AT(slab * SLAB_WORDS), "r"(target), "r"(shared_address(&full)), "l"(policy));
}

INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }
INLINE void prefetch_line(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }
