// In the INT8 mode, a consumer rotates and rounds its own queries, so they never return to HBM. Each has its own scale.
#pragma once
#include "softmax.cuh"
#include "tile_scheduler.cuh"
#include "wide_rows.cuh"

struct WideQueries : WideRows {
  INLINE void start_loading(const RowSource& source, const ForwardWorkTile& work) {
    const Span queries = work.seqlen_info.queries;
    const int count = work.is_valid() ? queries.length - work.row : 0;
    WideRows::start_loading(source, queries.batch(), queries.start() + work.row, work.head, count);
  }

  // Writes the warp's 16 rows into the tile, and gives their scales.
  INLINE void quantize(const RowSource& source, SharedTile<CONSUMER_ROWS>& tile, int warp, float (&scale)[2]) const {
    float x[2][8 * RUNS];
    rotate(source, x);
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const float norm = 1.f / sqrtf(HEAD_DIM);
      scale[r] = scale_for(row_max(largest_held(x[r])), norm, INT8_MAX_VALUE);
      const float factor = norm / fmaxf(scale[r], SMALLEST_SCALE);
      UNROLL
      for (int i = 0; i < RUNS; ++i) {
        char* to = tile.slab[0] + tile.swizzled(warp % 4 * 16 + row(r), 8 * run(i));
        *reinterpret_cast<uint2*>(to) = rounded_run(x[r] + 8 * i, factor);
      }
    }
  }
};
