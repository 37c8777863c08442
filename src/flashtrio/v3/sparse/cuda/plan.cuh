// What classify.cu and list.cu share. BY_KEYS means that a line is a block of keys, as in the backward.
#pragma once
#include "pair_mask.cuh"
#include "seqlen_info.cuh"

// What classify.cu leaves in a tile's entry, for list.cu to read.
enum TileState : u32 { EMPTY, PARTIAL, FULL };

// v3/sparse/lists.py packs this.
struct alignas(64) Arguments {
  TileLists lists;
  Seqlens seqlens;
  u32* counts;  // (planes, lines): the length of each list
  u32 heads;    // among the planes
};
