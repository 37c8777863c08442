// What classify.cu and list.cu share. BY_KEYS means that a line is a block of keys, as in the backward.
#pragma once
#include "pair_mask.cuh"
#include "seqlen_info.cuh"

// What classify.cu finds of a tile. A visible tile also has ListEntry's EDGE and PARTIAL.
enum TileState : u32 { EMPTY = 0, VISIBLE = 1u << 31 };

// v3/sparse/lists.py packs this.
struct alignas(64) Arguments {
  TileLists lists;
  Seqlens seqlens;
  u32* states;  // (planes, lines, blocks)
  u32* counts;  // (planes, lines): the length of each list
  u32 heads;    // among the planes
  u32 tiles;    // in all of them
};
