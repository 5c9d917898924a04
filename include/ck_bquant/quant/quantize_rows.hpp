// Dynamic quantization with blocks that are a run of one row, a whole row or a whole matrix.
#pragma once

#include "ck_bquant/quant/row_sources.hpp"
#include "ck_bquant/quant/staged_rows.hpp"

namespace ck_bquant::quant {

template <class X, Side side = Side::both, int count>
CK_DEVICE float amax_of_pieces(const Vector<Piece<X>, count>& pieces) {
  return amax_of<X, side>(bit_cast<Words<X, count * piece_size>>(pieces));
}

// `measure` is as for BlockQuantizer, and is called only where a block is a whole row or more.
template <class S, class X, int count, class Measure>
CK_DEVICE auto quantize_pieces(const Vector<Piece<X>, count>& pieces, Measure measure) {
  Vector<QuantizedPiece<S, piece_size>, count> results;
  if constexpr (S::block_size == whole_axis) {
    const auto quantizer = BlockQuantizer<S>::measured(measure);
    CK_UNROLL
    for (int i = 0; i < count; ++i)
      results[i] = {quantizer.encode(widen_words<X, piece_size>(pieces[i])), quantizer.scale, quantizer.zero};
  } else {
    CK_UNROLL
    for (int i = 0; i < count; ++i) results[i] = quantize_piece<S, X, piece_size>(pieces[i]);
  }
  return results;
}

// The largest magnitudes that a first pass leaves, for blocks that no tile holds whole: rows, or else matrices.
template <Policy policy, bool by_row>
struct PartialAmaxes {
  static constexpr int sharers = by_row ? policy.lanes : policy.threads;  // the threads of a tile on one block

  CK_DEVICE static int place() { return u32(arch::thread_index()) % sharers; }
  CK_DEVICE static float* of(const QuantArgs& args, const Origin& origin, int side_index) {
    return args.partials.row_at<float>(origin.matrix, 2 * (by_row ? min(origin.row, args.rows - 1) : 0) + side_index);
  }

  // All threads of the block call these together.
  CK_DEVICE static float reduced(float amax, int side_index) {
    return reduce_threads<sharers>(amax, LargerMagnitude{}, Scratch::shared().amax[side_index]);
  }
  CK_DEVICE static float largest(const QuantArgs& args, const Origin& origin, Side side) {
    const float* partials = of(args, origin, index_of(side));
    float amax = 0;
    for (int i = place(); i < args.partial_count; i += sharers) amax = LargerMagnitude{}(amax, partials[i]);
    return reduced(amax, index_of(side));
  }
};

// That first pass. A matrix, or a row of tiles, has `partial_count` blocks, and each takes every so-manyth tile.
template <Policy policy, class Source, bool by_row, bool is_two_sided>
struct PartialAmaxKernel : RowKernel<policy, void> {
  using X = typename Source::X;
  using Partials = PartialAmaxes<policy, by_row>;
  static constexpr Side first_side = is_two_sided ? Side::below : Side::both;

  CK_DEVICE static void run(const QuantArgs& args) {
    // Against the second pass's direction, so that it starts on what L2 still holds.
    const u32 block = args.reversed ? arch::block_index() : arch::block_count() - 1 - arch::block_index();
    const u32 tiles = (by_row ? 1 : args.tiles_down.value) * args.tiles_across.value;
    const u32 first_tile = block / args.partial_count * tiles, partial = block % args.partial_count;
    follow_previous_kernel();
    float amaxes[1 + is_two_sided] = {};
    for (u32 i = partial; i < tiles; i += args.partial_count) {
      const RowTile<policy> tile(args, first_tile + (args.reversed ? i : tiles - 1 - i));
      const auto pieces = Source(args, tile).load(args, tile);
      amaxes[0] = LargerMagnitude{}(amaxes[0], amax_of_pieces<X, first_side>(pieces));
      if constexpr (is_two_sided) amaxes[1] = LargerMagnitude{}(amaxes[1], amax_of_pieces<X, Side::above>(pieces));
    }
    const Origin origin = RowTile<policy>(args, first_tile).origin;
    CK_UNROLL
    for (int i = 0; i <= is_two_sided; ++i) {
      const float amax = Partials::reduced(amaxes[i], i);
      if (Partials::place() == 0 && origin.row < args.rows) Partials::of(args, origin, i)[partial] = amax;
    }
  }
};

// Stores a lane's quantized pieces. An `Out` other than the element gets the values that the codes stand for.
template <class S, int block_rows, class Out, bool aligned>
class QuantizedWindow {
 public:
  CK_DEVICE QuantizedWindow(const Stack& codes, const Stack& scales, const Stack& zeros, const Origin& origin)
      : out(codes, origin), grids(scales, zeros, origin) {}

  CK_DEVICE void store(const Place& place, const QuantizedPiece<S, piece_size>& piece) const {
    if constexpr (is_same<Out, typename S::Element>) {
      out.store(place, piece.codes);
      grids.store(place, piece);
    } else {
      Values values = widen_words<typename S::Element, piece_size>(piece.codes);
      CK_UNROLL
      for (float& value : values.values) {
        if constexpr (S::has_zeros) value += S::Element::default_zero - piece.zero;
        value *= to_float(piece.scale);
      }
      out.store(place, narrow_words<Out>(values));
    }
  }

 private:
  Window<Out, aligned> out;
  GridWindows<S, block_rows> grids;
};

// `block_rows` is 1 or whole_axis.
template <class Source, class S, int block_rows, class Out, bool is_second_pass = false>
class QuantizeRows {
  using X = typename Source::X;

 public:
  template <Policy policy>
  CK_DEVICE QuantizeRows(const QuantArgs& args, const RowTile<policy>& tile)
      : source(args, tile), out(args.out, args.scales, args.zeros, tile.origin) {}

  template <Policy policy>
  CK_DEVICE void run(const QuantArgs& args, const RowTile<policy>& tile) const {
    const auto pieces = source.load(args, tile);
    // Quantizing comes before any store, whose branch would keep the pieces' exchanges from overlapping.
    const auto results =
        quantize_pieces<S, X>(pieces, [&]<Side side>() { return shared_amax<side>(args, tile, pieces); });
    CK_UNROLL
    for (int i = 0; i < policy.pieces; ++i) out.store(tile.place(i), results[i]);
  }

 private:
  template <Side side, Policy policy, class Pieces>
  CK_DEVICE static float shared_amax(const QuantArgs& args, const RowTile<policy>& tile, const Pieces& pieces) {
    using Partials = PartialAmaxes<policy, block_rows == 1>;
    if constexpr (is_second_pass) return Partials::largest(args, tile.origin, side);
    return Partials::reduced(amax_of_pieces<X, side>(pieces), index_of(side));
  }

  Source source;
  QuantizedWindow<S, block_rows, Out, Source::aligned> out;
};

}  // namespace ck_bquant::quant
