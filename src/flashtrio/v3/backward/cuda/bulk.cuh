// Plain runs of bytes by TMA, additions into HBM, and the counters that put those in order.
#pragma once
#include "pipeline.cuh"

template <class T> INLINE void load_whole(T& target, const T* source, Barrier& filled) {
  filled.expect(sizeof(T));
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :: "r"(shared_address(&target)), "l"(source), "n"(sizeof(T)), "r"(shared_address(&filled)) : "memory");
}

// From shared memory. await_stores() tells when the source is free.
INLINE void start_adding(float4* sums, const float4* source, u32 bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2; cp.async.bulk.commit_group;"
               :: "l"(sums), "r"(shared_address(source)), "r"(bytes) : "memory");
}

INLINE void add_quad(float4* sums, const float* x) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" :: "l"(sums), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]) : "memory");
}

// It gives up as Barrier::wait does.
INLINE void await_count(const u32* counter, u32 count) {
  u32 seen, tries = 0;
  do asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
  while (seen != count && ++tries < 1 << 26);
  if (seen != count) asm volatile("st.global.u32 [%0], %1;" :: "l"(u64(0)), "r"(tries) : "memory");
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

INLINE void count_when_added(u32* counter) {
  asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global; red.release.gpu.global.add.u32 [%0], 1;"
               :: "l"(counter) : "memory");
}
