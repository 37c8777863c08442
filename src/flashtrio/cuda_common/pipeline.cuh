// Barriers, and the pipelines that are made of them.
#pragma once
#include "base.cuh"

// An mbarrier in shared memory. It opens when a given number of threads have arrived, and then starts its next phase.
struct Barrier {
  u64 state;

  INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  INLINE void arrive_once_per_warp() {
    asm volatile(
        "{.reg .pred chosen; elect.sync _|chosen, 0xffffffff; @chosen mbarrier.arrive.shared::cta.b64 _, [%0];}"
        :
        : "r"(shared_address(this))
        : "memory");
  }

  // One lane arrives in the name of all 32, which is faster than if each did.
  INLINE void arrive_for_warp() {
    asm volatile(
        "{.reg .pred chosen; elect.sync _|chosen, 0xffffffff; @chosen mbarrier.arrive.shared::cta.b64 _, [%0], 32;}"
        :
        : "r"(shared_address(this))
        : "memory");
  }

  // Arrives, and holds the barrier shut until TMA has delivered this many bytes.
  INLINE void expect(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :
                 : "r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Waits until the phase of this parity has ended. Each failed try sleeps in hardware. So that a deadlock does not
  // hang the GPU, a store to address 0 ends the kernel with an error after 2^26 tries. `trap` cannot be used for that,
  // because ptxas would then hold the consumers to the registers that they were launched with.
  INLINE void wait(u32 parity) {
    asm volatile(
        "{.reg .pred done, again; .reg .u32 tries;\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@done bra DONE;\n"
        "mov.u32 tries, 0;\n"
        "RETRY: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "add.u32 tries, tries, 1;\n"
        "setp.lt.and.u32 again, tries, 0x4000000, !done;\n"
        "@again bra RETRY;\n"
        "@!done st.global.u32 [%2], tries;\n"
        "DONE:}"
        :
        : "r"(shared_address(this)), "r"(parity), "l"(u64(0))
        : "memory");
  }
};

// Makes ordinary writes to shared memory visible to TMA and the tensor cores.
INLINE void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A named barrier is a hardware barrier for THREADS of a block's threads. The id 0 belongs to __syncthreads().
template <int THREADS>
INLINE void named_barrier_sync(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(THREADS) : "memory");
}

// Counts towards a named barrier without waiting for it.
template <int THREADS>
INLINE void named_barrier_arrive(int id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(THREADS) : "memory");
}

INLINE void sync_warpgroup(int consumer) { named_barrier_sync<128>(1 + consumer); }

// Each of the two consumers may reach this from an instruction of its own, which the aligned bar.sync does not allow.
INLINE void sync_both_consumers() { asm volatile("barrier.sync 3, 256;" ::: "memory"); }

// A position in a Pipeline. The producer and each consumer keep their own. The parity flips on every lap.
template <int STAGES>
struct PipelineState {
  static constexpr u32 LAP = STAGES > 4 ? 8 : STAGES == 3 ? 4 : STAGES;  // STAGES, rounded up to a power of two
  u32 count = 0;                                                         // the stage and the parity, in one register

  INLINE u32 stage() const { return count % LAP; }
  INLINE u32 parity() const { return count / LAP % 2; }
  INLINE void advance() { count += STAGES < LAP && stage() == STAGES - 1 ? LAP - STAGES + 1 : 1; }
};

// The barriers of a circular buffer of STAGES stages. The producer acquires an empty stage and has TMA fill it. A
// consumer waits until the stage is full, reads it, and releases it.
template <int STAGES>
struct Pipeline {
  using State = PipelineState<STAGES>;
  Barrier full[STAGES];
  Barrier empty[STAGES];

  // The arguments are the numbers of arrivals that empty and that fill a stage.
  INLINE void init(int readers, int writers = 1) {
    for (int stage = 0; stage < STAGES; ++stage) {
      full[stage].init(writers);
      empty[stage].init(readers);
    }
  }

  // Waits until the stage is empty, and returns the barrier that will announce it as full.
  INLINE Barrier& acquire(State state) {
    empty[state.stage()].wait(state.parity() ^ 1);  // On the first lap this passes at once.
    return full[state.stage()];
  }

  INLINE void wait(State state) { full[state.stage()].wait(state.parity()); }

  INLINE void release_by_warp(State& state) {
    empty[state.stage()].arrive_once_per_warp();
    state.advance();
  }

  // For a pipeline that counts threads, where this warp's threads have not read the stage themselves.
  INLINE void release_for_threads(State& state) {
    empty[state.stage()].arrive_for_warp();
    state.advance();
  }

  // racecheck cannot see that a warp moves as one, so a thread that has read the stage itself must arrive itself.
  INLINE void release_by_thread(State& state) {
    empty[state.stage()].arrive();
    state.advance();
  }
};
