// Rows with their columns in another order, for a layer with act-order.
#pragma once

#include "ck_bquant/quant/quantize_rows.hpp"

namespace ck_bquant::quant {

// Column k is column `weight[k]` of x. A tile holds whole rows, which pass through shared memory: scattered reads of
// global memory would each take a cache line's time.
template <class Value, bool is_aligned>
struct GatheredRows {
  using X = Value;
  static constexpr bool aligned = is_aligned;

  Window<X, aligned> x;
  Window<u32, aligned> order;

  template <Policy policy>
  CK_DEVICE GatheredRows(const QuantArgs& args, const RowTile<policy>& tile)
      : x(args.x, tile.origin), order(args.weight, tile.origin) {
    tile.prefetch_once(order);
  }

  template <Policy policy>
  CK_DEVICE auto load(const QuantArgs& args, const RowTile<policy>& tile) const {
    const u32 thread = arch::thread_index();
    auto* row = reinterpret_cast<Piece<X>*>(arch::shared_memory() + sizeof(Scratch)) +
                thread / policy.lanes * policy.lanes * policy.pieces;
    auto pieces = tile.load(x);
    const auto columns = tile.load(order);
    CK_UNROLL
    for (int i = 0; i < policy.pieces; ++i) row[i * policy.lanes + thread % policy.lanes] = pieces[i];
    arch::sync_block();

    using Bits = conditional<sizeof(X) == 2, u16, u32>;
    CK_UNROLL
    for (int i = 0; i < policy.pieces; ++i) {
      Vector<Bits, piece_size> values{};
      CK_UNROLL
      for (int j = 0; j < piece_size; ++j) {
        // The bound keeps an order that has been overwritten within the row.
        const Bits* value = reinterpret_cast<const Bits*>(row) + min(columns[i][j], u32(args.columns) - 1);
        if ((aligned ? 0 : j) < tile.place(i).count) values[j] = *value;
      }
      pieces[i] = bit_cast<Piece<X>>(values);
    }
    return pieces;
  }
};

template <Policy policy, class X, class Step>
struct GatherKernel : RowKernel<policy, Step> {
  static constexpr int shared_bytes = sizeof(Scratch) + policy.threads * policy.pieces * sizeof(Piece<X>);
};

}  // namespace ck_bquant::quant
