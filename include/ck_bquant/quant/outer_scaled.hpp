// Quantization under an outer scale, as NVFP4 has it. Choosing that scale takes two launches before.
#pragma once

#include "ck_bquant/quant/quantize_rows.hpp"

namespace ck_bquant::quant {

// For PartialAmaxKernel: blocks that are not finite read as zeros.
template <class Source, int block_size>
struct FiniteBlocks : Source {
  using X = typename Source::X;
  using Source::Source;

  template <Policy policy>
  CK_DEVICE auto load(const QuantArgs& args, const RowTile<policy>& tile) const {
    auto pieces = Source::load(args, tile);
    CK_UNROLL
    for (auto& piece : pieces.values) {
      const float amax = reduce_lanes<block_size / piece_size>(amax_of<X>(piece), LargerMagnitude{});
      if (bit_cast<u32>(amax) >= fp32_infinity_bits) piece = {};
    }
    return pieces;
  }
};

// A block turns the partial maxima of one matrix into its outer scale.
template <Policy policy, class S>
struct OuterScaleKernel : RowKernel<policy, void> {
  CK_DEVICE static void run(const QuantArgs& args) {
    follow_previous_kernel();
    const float amax = PartialAmaxes<policy, false>::largest(args, {arch::block_index(), 0, 0}, Side::both);
    if (arch::thread_index() == 0) *args.out.row_at<float>(arch::block_index(), 0) = ScaleChoice<S>::outer_scale(amax);
  }
};

// `partials` has each row's outer scale, which is copied to `outer_scales`. Rows that share one have a stride of 0.
template <class Source, class S>
class QuantizeUnderOuterScale {
  using X = typename Source::X;
  using Element = typename S::Element;

 public:
  template <Policy policy>
  CK_DEVICE QuantizeUnderOuterScale(const QuantArgs& args, const RowTile<policy>& tile)
      : source(args, tile), out(args.out, args.scales, args.zeros, tile.origin) {}

  template <Policy policy>
  CK_DEVICE void run(const QuantArgs& args, const RowTile<policy>& tile) const {
    const auto pieces = source.load(args, tile);
    const auto [matrix, row, column] = tile.origin;
    const float outer = *args.partials.row_at<float>(matrix, min(row, args.rows - 1));
    if (column == 0 && row < (args.outer_scales.row_stride ? args.rows : 1))
      *args.outer_scales.row_at<float>(matrix, row) = outer;
    Vector<float, policy.pieces> amaxes;
    CK_UNROLL
    for (int i = 0; i < policy.pieces; ++i)
      amaxes[i] = reduce_lanes<S::block_size / piece_size>(amax_of<X>(pieces[i]), LargerMagnitude{});
    CK_UNROLL
    for (int i = 0; i < policy.pieces; ++i)
      out.store(tile.place(i), quantized(widen_words<X, piece_size>(pieces[i]), amaxes[i], outer));
  }

 private:
  CK_DEVICE static QuantizedPiece<S, piece_size> quantized(Values values, float amax, float outer) {
    const bool is_finite = bit_cast<u32>(amax) < fp32_infinity_bits;
    const auto scale = ScaleChoice<S>::under(outer, amax);
    const float step = widen(scale) * outer;
    if (amax < step * power_of_two(20) && bit_cast<u32>(step) < fp32_infinity_bits)
      return {BlockQuantizer<S>::with_step(scale, step).encode(values), scale};
    if (!is_finite) return {BlockQuantizer<S>::template blank_codes<piece_size>(), ScaleChoice<S>::not_a_number()};
    // A given outer scale that is far too small, or no positive number.
    CK_UNROLL
    for (float& value : values.values) value = scaled_by_given<Element>(value, step);
    return {encode_words<Element>(values), scale};
  }

  Source source;
  QuantizedWindow<S, 1, Element, Source::aligned> out;
};

}  // namespace ck_bquant::quant
