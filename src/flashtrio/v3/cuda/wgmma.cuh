// Asynchronous matmuls of one warpgroup (128 threads) on the tensor cores.
#pragma once
#include "tma.cuh"
#include "wgmma_shapes.cuh"  // written by v3/codegen.py: mma_shared and mma_registers

// A 64 x COLS float32 matrix spread over a warpgroup. Each warp has 16 rows. A thread has two of them, 8 apart,
// and in each it has 2 adjacent columns out of every 8.
template <int COLS> struct Accumulator {
  static constexpr int SIZE = COLS / 2;
  float at[SIZE];

  static constexpr int half(int i) { return i / 2 % 2; }               // which of the thread's two rows
  static constexpr int column(int i) { return i / 4 * 8 + i % 2; }     // counted from first_column()
  static INLINE int first_column() { return lane() % 4 * 2; }

  INLINE void scale_rows(const float (&factor)[2]) { UNROLL for (int i = 0; i < SIZE; ++i) at[i] *= factor[half(i)]; }
  // The compiler does not know that a matmul runs on. This keeps it from moving uses across an issue or a wait.
  INLINE void pin() { UNROLL for (int i = 0; i < SIZE; ++i) asm volatile("" : "+f"(at[i]) :: "memory"); }
};

// A number for each of a thread's two rows.
struct Pair {
  float of_row[2];
  INLINE float operator[](int r) const { return of_row[r]; }
};

// An accumulator rounded to 16 bits. That is already the layout of a matmul's left operand.
template <int COLS> struct Packed {
  static constexpr int SIZE = COLS / 4;
  u32 at[SIZE];

  INLINE void round(const Accumulator<COLS>& x) {
    UNROLL for (int i = 0; i < SIZE; ++i) at[i] = pack(x.at[2 * i], x.at[2 * i + 1]);
  }
  INLINE void round(const Accumulator<COLS>& x, float scale) {
    UNROLL for (int i = 0; i < SIZE; ++i) at[i] = pack(x.at[2 * i] * scale, x.at[2 * i + 1] * scale);
  }
  INLINE void pin() { UNROLL for (int i = 0; i < SIZE; ++i) asm volatile("" : "+r"(at[i]) :: "memory"); }
};

// Names an operand in shared memory to the tensor cores: address, distance between slabs, distance between groups
// of eight rows, and the swizzle: 1 for rows of 128 bytes, 2 for 64, 0 for none.
INLINE u64 descriptor_of(u32 address, u32 slab_bytes, u32 group_bytes, u32 swizzle) {
  const u32 low = address % 0x40000 / 16 | slab_bytes / 16 << 16, high = group_bytes / 16 | swizzle << 30;
  u64 descriptor;
  asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(low), "r"(high));
  return descriptor;
}

template <class Tile> INLINE u64 describe(const Tile& tile, u32 offset) {
  return descriptor_of(shared_address(&tile) + offset, sizeof(Tile) / Tile::SLABS, 8 * Tile::PITCH, 128 / Tile::PITCH);
}

// A product takes the dot product of each vector of one operand with each of the other, 32 bytes in an instruction.
// The vectors are a tile's rows from `first` on, or, in 16 bits only, its columns from a slab on.
template <class Tile> struct Rows {
  static constexpr int TRANSPOSED = 0;
  u64 descriptor;

  INLINE explicit Rows(const Tile& tile, u32 first = 0) : descriptor(describe(tile, Tile::offset(first, 0))) {}
  INLINE u64 step(int i) const { return descriptor + Tile::offset(0, 32 * i) / 16; }
};

template <class Tile> struct Columns {
  static constexpr int TRANSPOSED = 1;
  u64 descriptor;

  INLINE explicit Columns(const Tile& tile, u32 slab = 0) : descriptor(describe(tile, slab * sizeof(tile.slab[0]))) {}
  INLINE u64 step(int i) const { return descriptor + Tile::offset(16 * i, 0) / 16; }
};

INLINE void begin_matmul() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_matmul() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until all but the latest PENDING matmuls have finished.
template <int PENDING> INLINE void await_matmuls() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

// Issues c = a b, for vectors of length DEPTH. With OWN, c keeps its registers between products. Otherwise they may
// hold something else meanwhile, which can lead ptxas to copy accumulators about.
template <int DEPTH, bool OWN = false, class C, class A, class B> INLINE void begin_product(C& c, A a, B b) {
  begin_matmul();
  if (OWN) mma_shared<A::TRANSPOSED, B::TRANSPOSED>(c.at, a.step(0), b.step(0), false);
  else mma_shared<A::TRANSPOSED, B::TRANSPOSED>(c.at, a.step(0), b.step(0));
  UNROLL for (int i = 1; i < DEPTH * INPUT_BYTES / 32; ++i) mma_shared<A::TRANSPOSED, B::TRANSPOSED>(c.at, a.step(i), b.step(i), true);
}

template <int DEPTH, bool OWN = false, class C, class A, class B> INLINE void start_product(C& c, A a, B b) {
  begin_product<DEPTH, OWN>(c, a, b), commit_matmul();
}

// Starts c = a b, plus the old c if `add`, with a in registers.
template <int DEPTH, class C, class A, class B> INLINE void start_sum(C& c, A& a, B b, bool add) {
  c.pin(), a.pin();
  begin_matmul();
  UNROLL for (int i = 0; i < DEPTH * INPUT_BYTES / 32; ++i) mma_registers<B::TRANSPOSED>(c.at, a.at + 4 * i, b.step(i), add || i > 0);
  commit_matmul();
}

// The same for a c of several slabs of rows, which are a's columns in shared memory.
template <int DEPTH, class C, int SLABS, class Tile, class B> INLINE void start_sums(C (&c)[SLABS], const Tile& a, B b, bool add) {
  UNROLL for (int slab = 0; slab < SLABS; ++slab) c[slab].pin();
  begin_matmul();
  UNROLL for (int slab = 0; slab < SLABS; ++slab)
    UNROLL for (int i = 0; i < DEPTH / 16; ++i)
      mma_shared<1, B::TRANSPOSED>(c[slab].at, Columns(a, slab).step(i), b.step(i), add || i > 0);
  commit_matmul();
}
