// Reads a tile's scales and zeros. Beside integer products that time counts, so a preshuffled weight has a short way.
#pragma once

#include "ck_bquant/cpu/scales.hpp"

namespace ck_bquant::cpu {

template <class Isa>
class TileScales {
 public:
  explicit TileScales(const Problem& problem)
      : problem_(problem), b_(problem.b), block_rows_(ceil_div(problem.k, b_.block_k)) {
    const bool is_contiguous = b_.scales.column_stride == 1 && (!b_.zeros.data || b_.zeros.column_stride == 1);
    has_rows_ = b_.block_n == 1 && is_contiguous && b_.scales.dtype <= Dtype::fp32;
  }

  // Returns how many segments the tile at row `k` and column `n` has.
  CK_CPU_INLINE int read(i64 k, i64 n, Segment* segments) const {
    const int depth = min<i64>(tile_k, problem_.k - k);
    int count = 0;
    if (!has_rows_ || n + panel_n > problem_.n) {
      ScaleLoader<Isa>(problem_, n).for_each_segment(k, depth, segments, 1, [&](int, const Segment&) {
        return ++count;
      });
      return count;
    }
    Dense<Isa>::visit_activation(b_.scales.dtype, [&]<class Scale>(Scale) __attribute__((always_inline)) {
      i64 block_row = u32(k) / u32(b_.block_k), end;
      do {
        Segment& segment = segments[count++];
        read_row<Scale>(b_.scales, block_row, n, segment.scales);
        if (b_.zeros.data) read_row<u8>(b_.zeros, block_row, n, segment.zeros);
        end = ++block_row * b_.block_k - k;
        segment.end = min<i64>(end, depth);
      } while (end < depth);
    });
    return count;
  }

 private:
  static constexpr int rows_ahead = 16;

  template <class T>
  CK_CPU_INLINE void read_row(const Matrix& grid, i64 row, i64 n, float* __restrict values) const {
    const u8* __restrict first = grid.data + (row * grid.row_stride + n) * sizeof(T);
    // After the last row comes the first one of the next panel.
    const i64 ahead = min<i64>(rows_ahead, block_rows_);
    const i64 distance =
        row + ahead < block_rows_ ? ahead * grid.row_stride : (ahead - block_rows_) * grid.row_stride + panel_n;
    for (int byte = 0; byte < panel_n * int(sizeof(T)); byte += 64) prefetch(first, distance * i64(sizeof(T)) + byte);
    for (int i = 0; i < panel_n; ++i) values[i] = Dense<Isa>::widen(load<T>(first + i * sizeof(T)));
  }

  const Problem& problem_;
  const Weight& b_;
  const i64 block_rows_;
  bool has_rows_;  // a panel's scales are a run of bf16, fp16 or fp32
};

}  // namespace ck_bquant::cpu
