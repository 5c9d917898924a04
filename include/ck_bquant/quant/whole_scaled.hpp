// Quantization with whole scales, under an outer scale for each row.
#pragma once

#include "ck_bquant/quant/quantize_rows.hpp"

namespace ck_bquant::quant {

// A tile holds whole rows, unless a first pass has measured them. An `Out` other than the element gets the values that
// the codes stand for.
template <class Source, class S, class Out, bool is_second_pass>
class QuantizeWithWholeScales {
  using X = typename Source::X;

 public:
  template <Policy policy>
  CK_DEVICE QuantizeWithWholeScales(const QuantArgs& args, const RowTile<policy>& tile)
      : source(args, tile), out(args.out, args.scales, args.zeros, tile.origin) {}

  template <Policy policy>
  CK_DEVICE void run(const QuantArgs& args, const RowTile<policy>& tile) const {
    using Turns = ScaleTurns<S::block_size, policy.pieces>;
    using Row = PartialAmaxes<policy, true>;
    constexpr int turns = ceil_div(policy.pieces, Turns::size);
    const auto partials = Row::template load<2 * is_second_pass>(args, tile.origin);
    const auto pieces = source.load(args, tile);
    float below[turns], above[turns], longer = 0, shorter = 0;
    CK_UNROLL
    for (int t = 0; t < turns; ++t) {
      below[t] = Turns::template own_amax<X, Side::below>(pieces, t * Turns::size);
      above[t] = Turns::template own_amax<X, Side::above>(pieces, t * Turns::size);
      if (bit_cast<u32>(LargerMagnitude{}(below[t], above[t])) >= fp32_infinity_bits) continue;
      longer = max(longer, max(below[t], above[t])), shorter = max(shorter, min(below[t], above[t]));
    }
    if constexpr (is_second_pass) longer = amax_of<fp32>(partials[0]), shorter = amax_of<fp32>(partials[1]);
    longer = Row::reduced(longer, 0);
    const float outer = ScaleChoice<S>::whole_outer_scale(longer, Row::reduced(shorter, 1));

    Vector<QuantizedPiece<S, piece_size>, policy.pieces> results;
    BlockQuantizer<S> own;
    CK_UNROLL
    for (int i = 0; i < policy.pieces; ++i) {
      if (i % Turns::size == 0) own = BlockQuantizer<S>::under(outer, below[i / Turns::size], above[i / Turns::size]);
      const auto quantizer = own.of_lane(Turns::chooser_of(i));
      results[i] = {quantizer.encode(widen_words<X, piece_size>(pieces[i])), quantizer.scale};
    }
    CK_UNROLL
    for (int i = 0; i < policy.pieces; ++i) out.store(tile.place(i), results[i], outer);
    const auto [matrix, row, column] = tile.origin;
    if (is_same<Out, typename S::Element> && column == 0 && row < args.rows)
      *args.outer_scales.row_at<float>(matrix, row) = outer;
  }

 private:
  Source source;
  QuantizedWindow<S, 1, Out, Source::aligned> out;
};

}  // namespace ck_bquant::quant
