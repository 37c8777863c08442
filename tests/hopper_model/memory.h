// Shared memory, its barriers, and TMA.
#pragma once
#include <array>
#include <list>
#include <map>

#include "threads.h"

namespace model {

constexpr uint32_t SHARED_START = 1024;  // the driver keeps the first kilobyte
inline uint32_t shared_size;
inline uint32_t matrix_wavefronts;  // cycles of shared memory that ldmatrix and stmatrix took, with their bank conflicts

inline char* shared(uint32_t address, uint32_t size) {
  require(address >= SHARED_START && address - SHARED_START + size <= shared_size, "outside shared memory");
  require((address & size - 1) == 0, "misaligned in shared memory");
  return shared_base + (address - SHARED_START);
}

inline uint32_t swizzle(uint32_t address, uint32_t width) { return address ^ (address >> 7 & width / 16 - 1) << 4; }

struct Mbarrier {
  int expected, pending, bytes = 0;
  uint32_t phase = 0;

  void change(int arrivals, int more_bytes) {
    pending -= arrivals, bytes += more_bytes;
    require(pending >= 0, "too many arrivals at a barrier");
    if (pending == 0 && bytes == 0) pending = expected, phase ^= 1;
  }
};
inline std::map<uint32_t, Mbarrier> mbarriers;

inline Mbarrier& mbarrier(uint32_t address) {
  require(mbarriers.contains(address), "a barrier is used before it is initialised");
  return mbarriers[address];
}

using Corner = std::array<int, 5>;  // a map of four axes has a fifth of size 1

struct TensorMap {  // as __init__.py packs it
  uint64_t data;
  int64_t sizes[5];
  uint64_t byte_strides[4];
  int64_t box[2];

  // Calls `move(global, shared)` for every 16 bytes of a box. Outside the tensor, `global` is null.
  template <class Move> void each_chunk(uint32_t address, Corner corner, Move move) const {
    const int width = 2 * box[0];
    for (int row = 0; row < box[1]; ++row)
      for (int byte = 0; byte < width; byte += 16) {
        const int64_t at[5] = {corner[0] + byte / 2, corner[1] + row, corner[2], corner[3], corner[4]};
        uint64_t sum = data + 2 * at[0];  // it wraps, as the card's does
        for (int axis = 1; axis < 5; ++axis) sum += at[axis] * byte_strides[axis - 1];
        char* global = reinterpret_cast<char*>(sum);
        for (int axis = 0; axis < 5; ++axis)
          if (at[axis] < 0 || at[axis] >= sizes[axis]) global = nullptr;
        move(global, shared(swizzle(address + row * width + byte, width), 16));
      }
  }
};

// The target turns to NaN at once and gets its data late, so a reader on either side of the barrier is caught.
inline void start_load(uint32_t address, const TensorMap& map, Corner corner, uint32_t barrier) {
  map.each_chunk(address, corner, [](char*, char* target) { std::memset(target, 0xff, 16); });
  deliveries.push_back([=, &full = mbarrier(barrier)] {
    map.each_chunk(address, corner, [](char* from, char* to) { from ? std::memcpy(to, from, 16) : std::memset(to, 0, 16); });
    full.change(0, -2 * map.box[0] * map.box[1]);
  });
}

// A thread's asynchronous work, in the groups that it committed. Each piece happens only when it is waited for.
template <class Piece> struct Groups {
  std::vector<Piece> open;
  std::list<std::vector<Piece>> committed;

  void commit() { committed.push_back(std::move(open)), open.clear(); }
  std::vector<Piece> all_but(size_t latest) {
    std::vector<Piece> due;
    for (; committed.size() > latest; committed.pop_front()) due.insert(due.end(), committed.front().begin(), committed.front().end());
    return due;
  }
};
inline std::vector<Groups<std::function<void()>>> stores, copies;  // each thread's, by TMA and by cp.async

}  // namespace model
