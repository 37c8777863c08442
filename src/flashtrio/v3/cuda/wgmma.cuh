// Asynchronous matmuls of one warpgroup (128 threads) on the tensor cores.
#pragma once
#include "tma.cuh"
#include "wgmma_shapes.cuh"  // written by v3/source.py: mma_shared and mma_registers

// A 64 x COLS float32 matrix spread over a warpgroup. Each warp has 16 rows. A thread has two of them, 8 apart,
// and in each it has 2 adjacent columns out of every 8.
template <int COLS> struct Accumulator {
  static constexpr int SIZE = COLS / 2;
  float at[SIZE];

  static constexpr int half(int i) { return i / 2 % 2; }               // which of the thread's two rows
  static constexpr int column(int i) { return i / 4 * 8 + i % 2; }     // counted from first_column()
  static INLINE int first_column() { return lane() % 4 * 2; }

  INLINE void clear() { UNROLL for (int i = 0; i < SIZE; ++i) at[i] = 0.f; }
  INLINE void scale_rows(const float (&factor)[2]) { UNROLL for (int i = 0; i < SIZE; ++i) at[i] *= factor[half(i)]; }
  // The compiler does not know that a matmul runs on. This keeps it from moving uses across an issue or a wait.
  INLINE void pin() { UNROLL for (int i = 0; i < SIZE; ++i) asm volatile("" : "+f"(at[i]) :: "memory"); }
};

// The same matrix rounded to 16 bits. That is already the layout of a matmul's left operand.
template <int COLS> struct Packed {
  static constexpr int SIZE = COLS / 4;
  u32 at[SIZE];

  INLINE void round(const Accumulator<COLS>& x) {
    UNROLL for (int i = 0; i < SIZE; ++i) at[i] = pack(x.at[2 * i], x.at[2 * i + 1]);
  }
  INLINE void pin() { UNROLL for (int i = 0; i < SIZE; ++i) asm volatile("" : "+r"(at[i]) :: "memory"); }
};

// Names an operand in shared memory to the tensor cores: address, distance between slabs, distance between groups
// of eight rows, and the swizzle: 1 for rows of 128 bytes, 2 for 64. Distances are in units of 16 bytes.
template <class Tile> struct Operand {
  u32 address;

  INLINE explicit Operand(const Tile& tile) : address(shared_address(&tile) % 0x40000 / 16) {}
  INLINE u64 at(int row, int byte) const {
    constexpr u32 slab_bytes = sizeof(Tile) / Tile::SLABS, high = 8 * Tile::PITCH / 16 | 128u / Tile::PITCH << 30;
    return u64(high) << 32 | (address + (Tile::offset(row, byte) / 16 + (slab_bytes / 16 << 16)));
  }
};

INLINE void begin_matmul() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_matmul() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until all but the latest PENDING matmuls have finished.
template <int PENDING> INLINE void await_matmuls() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

// Starts c = a b^T.
template <int ROWS> INLINE void start_product(Accumulator<ROWS>& c, const SharedTile<64>& a, const SharedTile<ROWS>& b) {
  const Operand left(a);
  const Operand right(b);
  begin_matmul();
  UNROLL for (int byte = 0; byte < HEAD_DIM * INPUT_BYTES; byte += 32)
    mma_shared(c.at, left.at(0, byte), right.at(0, byte), byte > 0);
  commit_matmul();
}

// Starts c += a b.
template <int ROWS> INLINE void start_adding_product(Accumulator<HEAD_DIM>& c, Packed<ROWS>& a, const SharedTile<ROWS>& b) {
  const Operand right(b);
  c.pin(), a.pin();
  begin_matmul();
  UNROLL for (int row = 0; row < ROWS; row += 16) mma_registers(c.at, a.at + row / 4, right.at(row, 0));
  commit_matmul();
}
