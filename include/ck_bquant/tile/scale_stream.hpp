// A thread's way through the scales of a few rows.
#pragma once

#include "ck_bquant/tile/quantized.hpp"

namespace ck_bquant {

// Each load() starts reading `runs` runs of `run_k`, and then skips `skip_k`. `rows` may be 0.
template <class Operand, int rows, int runs, int run_k, int skip_k = 0>
class ScaleStream {
 public:
  struct Batch {
    StoredScale<Operand> scales[runs][max(rows, 1)];

    CK_DEVICE auto at(int run, int row) const { return scales[run][row].widened(); }
  };

  template <class CursorOfRow>
  CK_DEVICE explicit ScaleStream(CursorOfRow cursor_of) {
    CK_UNROLL
    for (int row = 0; row < rows; ++row) cursors[row] = cursor_of(row);
  }

  CK_DEVICE void prefetch(int length) const {
    CK_UNROLL
    for (int row = 0; row < rows; ++row) cursors[row].template prefetch<skip_k ? runs * run_k + skip_k : run_k>(length);
  }

  CK_DEVICE void load(Batch& batch) {
    CK_UNROLL
    for (int i = 0; i < runs * rows; ++i) {
      const int run = i / max(rows, 1), row = i % max(rows, 1);
      batch.scales[run][row] = cursors[row].load();
      cursors[row].template advance<run_k>();
      if (skip_k && run == runs - 1) cursors[row].template advance<skip_k>();
    }
  }

 private:
  ScaleCursor<Operand> cursors[max(rows, 1)];
};

}  // namespace ck_bquant
