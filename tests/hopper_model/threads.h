// The threads of one block, as coroutines. Each runs until it has to wait.
#pragma once
#include <ucontext.h>

#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <vector>

struct Index { unsigned x; };
inline Index threadIdx, blockIdx, gridDim;

namespace model {

struct Thread {
  ucontext_t context;
  std::function<bool()> ready;
  const char* waiting_for = nullptr;
  bool finished = false;
};

struct Meeting { unsigned arrived = 0, round = 0; };

inline ucontext_t scheduler;
inline std::vector<Thread> threads;
inline std::deque<std::function<void()>> deliveries;  // TMA loads on their way
inline std::string fault;

inline void require(bool holds, const char* otherwise) {
  if (holds) return;
  fault = "thread " + std::to_string(threadIdx.x) + ": " + otherwise;
  setcontext(&scheduler);
}

inline void wait_until(const char* what, std::function<bool()> ready) {
  if (ready()) return;
  Thread& self = threads[threadIdx.x];
  self.ready = ready, self.waiting_for = what;
  swapcontext(&self.context, &scheduler);
}

// The last of `count` threads to arrive does `work`, before any leaves.
template <class Work> void meet(const char* what, Meeting& meeting, unsigned count, bool wait, Work work) {
  const unsigned round = meeting.round;
  if (++meeting.arrived == count) work(), meeting.arrived = 0, ++meeting.round;
  if (wait) wait_until(what, [&meeting, round] { return meeting.round != round; });
}

inline Meeting warp_meetings[32], named_barriers[16];
inline unsigned lane() { return threadIdx.x % 32; }
inline unsigned warp() { return threadIdx.x / 32; }

// A warp-wide instruction. `work` sees the operands of all 32 lanes, and may change them.
template <class Operands, class Work> void across_warp(Operands& mine, Work work) {
  static Operands* posted[32][32];
  posted[warp()][lane()] = &mine;
  meet("its warp", warp_meetings[warp()], 32, true, [&] { work(posted[warp()]); });
}

// A warp runs as far ahead of the others as it can, and loads arrive only when nothing else can happen.
inline void run_block(unsigned count, void (*body)()) {
  constexpr size_t STACK = 1 << 16;
  const std::unique_ptr<char[]> stacks(new char[count * STACK]);
  threads.assign(count, {}), deliveries.clear();
  std::fill_n(warp_meetings, 32, Meeting{}), std::fill_n(named_barriers, 16, Meeting{});
  for (unsigned i = 0; i < count; ++i) {
    ucontext_t& context = threads[i].context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = &stacks[i * STACK], .ss_size = STACK}, context.uc_link = &scheduler;
    makecontext(&context, body, 0);
  }
  auto step_warp = [&](unsigned first) {
    bool moved = false;
    for (threadIdx.x = first; threadIdx.x < first + 32 && fault.empty(); ++threadIdx.x) {
      Thread& thread = threads[threadIdx.x];
      if (thread.finished || (thread.waiting_for && !thread.ready())) continue;
      thread.waiting_for = nullptr, moved = true;
      swapcontext(&scheduler, &thread.context);
      thread.finished = !thread.waiting_for;
    }
    return moved;
  };
  for (bool moved = true; moved && fault.empty();) {
    moved = false;
    for (unsigned first = 0; first < count; first += 32)
      while (step_warp(first)) moved = true;
    if (!moved && !deliveries.empty()) deliveries.front()(), deliveries.pop_front(), moved = true;
  }
  if (!fault.empty()) return;
  for (unsigned i = 0; i < count; i += 32)
    if (!threads[i].finished) fault += "deadlock: warp " + std::to_string(i / 32) + " waits for " + threads[i].waiting_for + ". ";
}

}  // namespace model
