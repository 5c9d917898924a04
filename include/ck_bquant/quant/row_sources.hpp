// Where the values that QuantizeRows quantizes come from, and a step that only stores them.
#pragma once

#include "ck_bquant/quant/row_tile.hpp"

namespace ck_bquant::quant {

template <class Value, bool is_aligned>
struct PlainRows {
  using X = Value;
  static constexpr bool aligned = is_aligned;

  Window<X, aligned> x;

  template <Policy policy>
  CK_DEVICE PlainRows(const QuantArgs& args, const RowTile<policy>& tile) : x(args.x, tile.origin) {}

  template <Policy policy>
  CK_DEVICE auto load(const QuantArgs&, const RowTile<policy>& tile) const {
    return tile.load(x);
  }
};

// RMSNorm of x, or of x + residual, for a tile that holds whole rows. The sum and the result are each rounded to X,
// as they would be on their way through memory.
template <class Value, bool is_aligned, class Weight, bool adds_residual>
struct NormedRows {
  using X = Value;
  static constexpr bool aligned = is_aligned;

  Window<X, aligned> x;
  Window<Weight, aligned> weight;

  template <Policy policy>
  CK_DEVICE NormedRows(const QuantArgs& args, const RowTile<policy>& tile)
      : x(args.x, tile.origin), weight(args.weight, tile.origin) {
    tile.prefetch_once(weight);
  }

  template <Policy policy>
  CK_DEVICE auto load(const QuantArgs& args, const RowTile<policy>& tile) const {
    auto pieces = tile.load(x);
    const auto weights = tile.load(weight);
    if constexpr (adds_residual) {
      const auto residuals = tile.template load<X, aligned>(args.residual);
      CK_UNROLL
      for (int i = 0; i < policy.pieces; ++i) pieces[i] = combined<X>(pieces[i], residuals[i], Sum{});
      tile.template store<X, aligned>(args.sum, pieces);
    }

    float squares = 0;
    CK_UNROLL
    for (int i = 0; i < policy.pieces; ++i) {
      const Values values = widen_words<X, piece_size>(pieces[i]);
      CK_UNROLL
      for (const float value : values.values) squares = arch::fused_multiply_add(value, value, squares);
    }
    squares = reduce_threads<policy.lanes>(squares, Sum{}, Scratch::shared().squares);
    const float inverse_rms = arch::fast_reciprocal_sqrt(squares / float(args.columns) + args.eps);

    const auto normed = [=](float value, float factor) { return value * inverse_rms * factor; };
    CK_UNROLL
    for (int i = 0; i < policy.pieces; ++i) pieces[i] = combined<Weight>(pieces[i], weights[i], normed);
    return pieces;
  }

 private:
  template <class Other, class Combine>
  CK_DEVICE static Piece<X> combined(const Piece<X>& piece, const Piece<Other>& other, Combine combine) {
    Values values = widen_words<X, piece_size>(piece);
    const Values others = widen_words<Other, piece_size>(other);
    CK_UNROLL
    for (int i = 0; i < piece_size; ++i) values[i] = combine(values[i], others[i]);
    return narrow_words<X>(values);
  }
};

template <class Source>
class StoreRows {
 public:
  template <Policy policy>
  CK_DEVICE StoreRows(const QuantArgs& args, const RowTile<policy>& tile)
      : source(args, tile), out(args.out, tile.origin) {}

  template <Policy policy>
  CK_DEVICE void run(const QuantArgs& args, const RowTile<policy>& tile) const {
    const auto pieces = source.load(args, tile);
    CK_UNROLL
    for (int i = 0; i < policy.pieces; ++i) out.store(tile.place(i), pieces[i]);
  }

 private:
  Source source;
  Window<typename Source::X, Source::aligned> out;
};

}  // namespace ck_bquant::quant
