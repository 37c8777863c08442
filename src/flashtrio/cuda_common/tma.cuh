// The tensor memory accelerator (TMA): one thread asks for a tile, and the hardware moves it.
//
// Rows past the end of a sequence, and channels past the head dim, read as zero and are never written.
#pragma once
#include "pipeline.cuh"

// The driver's description of a tensor's shape and strides.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// Where a tile starts, in the coordinates of a TensorMap.
struct Corner {
  int batch;
  int head;
  int row;
};

// TMA has to stop at the end of each VARLEN sequence, but it knows only the end of the tensor. So that map has FAR
// rows, and a sequence is addressed as the last few of them. The batch axis steps by single tokens, to the sequence's
// end. A fifth axis, whose coordinate is always FAR, goes back by FAR rows.
constexpr int FAR = 1 << 30;

// In shared memory a tile is cut into slabs: groups of columns whose rows have up to 128 bytes.
constexpr int SLAB_ROW_BYTES = 128;
constexpr int SLAB_WORDS = SLAB_ROW_BYTES / 2;  // TMA counts in 16-bit words.

// How many slabs hold this many 16-bit channels.
constexpr int slabs_of(int channels) { return (channels + SLAB_WORDS - 1) / SLAB_WORDS; }
constexpr int HEAD_SLABS = slabs_of(HEAD_DIM);
constexpr int VALUE_SLABS = slabs_of(VALUE_DIM);

template <int ROWS, int ROW_BYTES = HEAD_SLABS * SLAB_WORDS * INPUT_BYTES>
struct alignas(1024) SharedTile {
  static constexpr int PITCH = ROW_BYTES < SLAB_ROW_BYTES ? ROW_BYTES : SLAB_ROW_BYTES;
  static constexpr int SLABS = ROW_BYTES / PITCH;
  char slab[SLABS][ROWS * PITCH];

  static constexpr u32 offset(u32 row, u32 byte) { return (byte / PITCH * ROWS + row) * PITCH + byte % PITCH; }

  // Where a byte really lies. TMA and the tensor cores swizzle each row's 16-byte chunks to spread them over the banks.
  static constexpr u32 swizzled(u32 row, u32 byte) { return offset(row, byte) ^ (row * PITCH / 8 & PITCH - 16); }
};

template <int ROWS>
using ValueTile = SharedTile<ROWS, VALUE_SLABS * SLAB_WORDS * INPUT_BYTES>;

// Each instruction has a form for four axes and one for five. AT gives the operands %0 to %5 of both.
#define AT(word) "l"(&map), "r"(word), "r"(at.row), "r"(at.head), "r"(at.batch), "r"(FAR)
#define TMA(BEFORE, BETWEEN, AFTER, ...)                                                          \
  if constexpr (VARLEN) {                                                                         \
    asm volatile(BEFORE "5d" BETWEEN "[%0, {%1, %2, %3, %4, %5}]" AFTER::__VA_ARGS__ : "memory"); \
  } else {                                                                                        \
    asm volatile(BEFORE "4d" BETWEEN "[%0, {%1, %2, %3, %4}]" AFTER::__VA_ARGS__ : "memory");     \
  }

// What L2 is told of an access. Data that passes through only once should be the first to leave.
enum class L2 { NORMAL, EVICT_FIRST };
#define FIRST_TO_LEAVE "0x12F0000000000000"  // the policy that createpolicy makes for L2::evict_first

// An ordinary load of data that should not displace anything in the caches.
INLINE uint4 load_once(const uint4* address) {
  uint4 x;
  asm("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], " FIRST_TO_LEAVE ";"
      : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
      : "l"(address));
  return x;
}

// Starts a load. The barrier `full` opens when the tile has arrived.
template <L2 HINT = L2::NORMAL, class Tile>
INLINE void load_tile(Tile& tile, const TensorMap& map, Corner at, Barrier& full, int first_slab = 0) {
  full.expect(sizeof(tile));
  UNROLL
  for (int slab = 0; slab < Tile::SLABS; ++slab) {
    const int word = (first_slab + slab) * SLAB_WORDS;
    const u32 target = shared_address(tile.slab[slab]);
    if constexpr (HINT == L2::NORMAL) {
      TMA("cp.async.bulk.tensor.", ".shared::cluster.global.mbarrier::complete_tx::bytes [%6], ", ", [%7];", AT(word),
          "r"(target), "r"(shared_address(&full)));
    } else {
      TMA("cp.async.bulk.tensor.", ".shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%6], ",
          ", [%7], " FIRST_TO_LEAVE ";", AT(word), "r"(target), "r"(shared_address(&full)));
    }
  }
}

template <int SLABS = SharedTile<CONSUMER_ROWS>::SLABS>
INLINE void prefetch_to_l2(const TensorMap& map, Corner at) {
  UNROLL
  for (int slab = 0; slab < SLABS; ++slab) {
    TMA("cp.async.bulk.prefetch.tensor.", ".L2.global ", ";", AT(slab * SLAB_WORDS));
  }
}

// Starts a store. A branch on the lane would cost the caller its uniform registers, so the whole warp calls this, and
// the instruction elects one lane.
template <L2 HINT = L2::NORMAL>
INLINE void store_slab(const TensorMap& map, Corner at, int slab, u32 source) {
#define ELECTED "{.reg .pred chosen; elect.sync _|chosen, 0xffffffff; @chosen cp.async.bulk.tensor."
  if constexpr (HINT == L2::NORMAL) {
    TMA(ELECTED, ".global.shared::cta.bulk_group ", ", [%6]; cp.async.bulk.commit_group;}", AT(slab * SLAB_WORDS),
        "r"(source));
  } else {
    TMA(ELECTED, ".global.shared::cta.bulk_group.L2::cache_hint ",
        ", [%6], " FIRST_TO_LEAVE "; cp.async.bulk.commit_group;}", AT(slab * SLAB_WORDS), "r"(source));
  }
}

// Like store_slab(), for a single thread to call.
INLINE void store_slab_alone(const TensorMap& map, Corner at, int slab, u32 source) {
  TMA("cp.async.bulk.tensor.", ".global.shared::cta.bulk_group ", ", [%6]; cp.async.bulk.commit_group;",
      AT(slab * SLAB_WORDS), "r"(source));
}

// Waits until this thread's stores have left shared memory.
INLINE void wait_for_stores() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(0) : "memory"); }
