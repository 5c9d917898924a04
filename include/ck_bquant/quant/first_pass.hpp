// Where no tile holds a whole block, a first pass leaves partial maxima: for each row, or else for each matrix.
#pragma once

#include "ck_bquant/quant/row_tile.hpp"

namespace ck_bquant::quant {

template <class X, Side side = Side::both, int count>
CK_DEVICE float amax_of_pieces(const Vector<Piece<X>, count>& pieces) {
  return amax_of<X, side>(bit_cast<Words<X, count * piece_size>>(pieces));
}

// The largest magnitude in each of their places.
template <class X, Side side, int count>
CK_DEVICE Piece<X> amaxes_by_place(const Vector<Piece<X>, count>& pieces) {
  Piece<X> amaxes;
  CK_UNROLL
  for (int word = 0; word < int(sizeof(amaxes) / sizeof(u32)); ++word)
    amaxes[word] = largest_magnitudes<X, side, count>([&](int i) { return pieces[i][word]; });
  return amaxes;
}

template <class X>
CK_DEVICE void keep_larger(Piece<X>& amaxes, const Piece<X>& other) {
  CK_UNROLL
  for (int word = 0; word < int(sizeof(amaxes) / sizeof(u32)); ++word)
    amaxes[word] = larger_bits<X>(amaxes[word], other[word]);
}

// Over the threads of a block that lie a multiple of `policy.lanes` apart. It takes a piece of shared memory for each
// thread and side.
template <Policy policy, class X>
CK_DEVICE Piece<X> amaxes_over_layers(Piece<X> amaxes, int side_index) {
  auto* shared = reinterpret_cast<Piece<X>*>(arch::shared_memory()) + side_index * policy.threads;
  shared[arch::thread_index()] = amaxes;
  arch::sync_block();
  CK_UNROLL
  for (int layer = 1; layer < policy.threads / policy.lanes; ++layer)
    keep_larger<X>(amaxes, shared[arch::thread_index() ^ layer * policy.lanes]);
  return amaxes;
}

template <Policy policy, bool by_row>
struct PartialAmaxes {
  static constexpr int sharers = by_row ? policy.lanes : policy.threads;  // the threads of a tile on one block
  static constexpr int per_thread = 4;                                    // at most

  CK_DEVICE static int place() { return u32(arch::thread_index()) % sharers; }
  CK_DEVICE static float* of(const QuantArgs& args, const Origin& origin, int side_index) {
    return args.partials.row_at<float>(origin.matrix, 2 * (by_row ? min(origin.row, args.rows - 1) : 0) + side_index);
  }

  // This thread's share. Nothing waits for it here, so it can arrive while the tile does.
  template <int sides>
  CK_DEVICE static auto load(const QuantArgs& args, const Origin& origin) {
    Vector<Words<fp32, per_thread>, 2> shares{};
    CK_UNROLL
    for (int i = 0; i < sides * per_thread; ++i) {
      const int side_index = i / per_thread, at = place() + i % per_thread * sharers;
      if (at < args.partial_count) shares[side_index][i % per_thread] = view_as<u32>(of(args, origin, side_index) + at);
    }
    return shares;
  }

  // All threads of the block call this together.
  CK_DEVICE static float reduced(float amax, int side_index) {
    return reduce_threads<sharers>(amax, LargerMagnitude{}, Scratch::shared().amax[side_index]);
  }
};

// Against the second pass's direction, so that it starts on what L2 still holds.
CK_DEVICE u32 first_pass_index(const QuantArgs& args) { return arch::block_count() - 1 - raster_index(args); }

// All bits of those places of a word, and none of the others.
template <class X>
CK_DEVICE u32 finite_places(u32 magnitudes) {
  constexpr u32 infinity = is_same<X, fp32> ? fp32_infinity_bits : is_same<X, bf16> ? 0x7f80 : 0x7c00;
  if constexpr (is_same<X, fp32>) return magnitudes < infinity ? ~0u : 0;
  const u32 overflows = (magnitudes + both_halves(0x8000 - infinity)) >> 15 & both_halves(1);
  return ~(overflows * 0xffff);
}

// A matrix, or a row of tiles, has `partial_count` blocks, and each takes every so-manyth tile. With a `finite_block`,
// any block of so many along a row that is not finite does not count.
template <Policy policy, class Source, bool by_row, bool is_two_sided, int finite_block>
struct PartialAmaxKernel : RowKernel<policy, void> {
  using X = typename Source::X;
  using Partials = PartialAmaxes<policy, by_row>;
  static constexpr Side first_side = is_two_sided ? Side::below : Side::both;

  CK_DEVICE static void run(const QuantArgs& args) {
    const u32 block = first_pass_index(args);
    const u32 tiles = (by_row ? 1 : args.tiles_down.value) * args.tiles_across.value;
    const u32 first_tile = block / args.partial_count * tiles, partial = block % args.partial_count;
    follow_previous_kernel();
    float amaxes[1 + is_two_sided] = {};
    for (u32 i = partial; i < tiles; i += args.partial_count) {
      const RowTile<policy> tile(args, first_tile + (args.reversed ? i : tiles - 1 - i));
      const auto pieces = Source(args, tile).load(args, tile);
      amaxes[0] = LargerMagnitude{}(amaxes[0], first_amax(pieces));
      if constexpr (is_two_sided) amaxes[1] = LargerMagnitude{}(amaxes[1], amax_of_pieces<X, Side::above>(pieces));
    }
    const Origin origin = RowTile<policy>(args, first_tile).origin;
    CK_UNROLL
    for (int i = 0; i <= is_two_sided; ++i) {
      const float amax = Partials::reduced(amaxes[i], i);
      if (Partials::place() == 0 && origin.row < args.rows) Partials::of(args, origin, i)[partial] = amax;
    }
  }

 private:
  CK_DEVICE static float first_amax(const Vector<Piece<X>, policy.pieces>& pieces) {
    if constexpr (finite_block == 0) {
      return amax_of_pieces<X, first_side>(pieces);
    } else {
      u32 largest = 0;
      CK_UNROLL
      for (const auto& piece : pieces.values) {
        const u32 amax = bit_cast<u32>(reduce_lanes<finite_block / piece_size>(amax_of<X>(piece), LargerMagnitude{}));
        largest = max(largest, amax & finite_places<fp32>(amax));
      }
      return bit_cast<float>(largest);
    }
  }
};

// The same for a column-major x, in whole and aligned pieces both ways. Lanes lie side by side down a column, and the
// layers of a block take turns along the rows. A band of rows has `tiles_across` blocks, and each leaves a partial
// maximum: for each row, or for all the bands that it goes on to. Two sides with a `finite_block` are each block's
// longer and shorter one, as whole scales need them.
template <Policy policy, class X, bool by_row, bool is_two_sided, int finite_block>
struct ColumnMajorAmaxKernel {
  using Args = QuantArgs;
  using Partials = PartialAmaxes<policy, by_row>;
  static constexpr int threads = policy.threads, blocks_per_sm = policy.blocks_per_sm,
                       shared_bytes = 2 * threads * sizeof(Piece<X>);
  static constexpr int layers = threads / policy.lanes, turn = max(policy.pieces, finite_block);
  static constexpr Side first_side = is_two_sided ? Side::below : Side::both;
  using Amaxes = Vector<Piece<X>, 1 + is_two_sided>;

  CK_DEVICE static void run(const Args& args) {
    const Tile tile = Tile::numbered(args, first_pass_index(args));
    const u32 lane = u32(arch::thread_index()) % policy.lanes, layer = u32(arch::thread_index()) / policy.lanes;
    const int first_row = (tile.down * policy.lanes + lane) * piece_size;
    follow_previous_kernel();
    Amaxes amaxes{};
    for (int row = first_row; row < args.rows; row += args.tiles_down.value * policy.lanes * piece_size) {
      const int step = args.tiles_across.value * layers * turn;
      for (int column = (tile.across * layers + layer) * turn; column < args.columns; column += step)
        take_turn(args, {tile.matrix, row, column}, amaxes);
    }
    CK_UNROLL
    for (int i = 0; i <= is_two_sided; ++i) {
      if constexpr (by_row) {
        const Values values = widen_words<X, piece_size>(amaxes_over_layers<policy, X>(amaxes[i], i));
        CK_UNROLL
        for (int j = 0; j < piece_size; ++j) {
          if (layer == j % layers && first_row < args.rows)
            Partials::of(args, {tile.matrix, first_row + j, 0}, i)[tile.across] = values[j];
        }
      } else {
        const float amax = Partials::reduced(amax_of<X>(amaxes[i]), i);
        if (Partials::place() == 0)
          Partials::of(args, {tile.matrix, 0, 0}, i)[tile.down * args.tiles_across.value + tile.across] = amax;
      }
    }
  }

 private:
  CK_DEVICE static void take_turn(const Args& args, const Origin& origin, Amaxes& amaxes) {
    constexpr int block = finite_block ? finite_block : turn, run = min(block, policy.pieces);
    const Window<X, true> x(transposed(args.x), {origin.matrix, int(origin.column), origin.row});
    Amaxes of_block{};
    CK_UNROLL_BY(1)
    for (int first = 0; first < turn; first += run) {
      Vector<Piece<X>, run> pieces;
      CK_UNROLL
      for (int i = 0; i < run; ++i) pieces[i] = x.load({first + i, 0, int(origin.column) + first + i < args.columns});
      if constexpr (is_two_sided) keep_larger<X>(of_block[1], amaxes_by_place<X, Side::above>(pieces));
      keep_larger<X>(of_block[0], amaxes_by_place<X, first_side>(pieces));
      if ((first + run) % block) continue;
      if constexpr (finite_block != 0) keep_finite(of_block);
      CK_UNROLL
      for (int i = 0; i <= is_two_sided; ++i) keep_larger<X>(amaxes[i], of_block[i]);
      of_block = {};
    }
  }

  // Also puts the longer side first.
  CK_DEVICE static void keep_finite(Amaxes& of_block) {
    CK_UNROLL
    for (int word = 0; word < int(sizeof(Piece<X>) / sizeof(u32)); ++word) {
      const u32 first = of_block[0][word], last = of_block[is_two_sided][word], longer = larger_bits<X>(first, last);
      const u32 finite = finite_places<X>(longer);
      of_block[is_two_sided][word] = (first ^ last ^ longer) & finite;
      of_block[0][word] = longer & finite;
    }
  }
};

}  // namespace ck_bquant::quant
