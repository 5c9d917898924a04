// The decode pipeline's matrix instructions, and the decoding of weights for them. Each class has
//   Sum                       an element of the partial sums
//   shared_bytes, prepare()   any table that the block shares
//   can_fold                  whether the weights may take their scales as they are decoded, exactly
//   load(...)                 a slab's Codes for a chunk
//   load_tokens(...)          a fragment of tokens, unless it has those for this step already
//   multiply(...)             one or two steps of a slab, with each fragment
//   factor(is_odd_row)        what the sums must then be multiplied by
#pragma once

#include "ck_bquant/gemm/decode/readers.hpp"
#include "ck_bquant/tile/fine_scales.hpp"
#include "ck_bquant/tile/pair_table.hpp"

namespace ck_bquant::decode {

template <class B, class Tokens, class Reader>
class Products {
  using Element = typename B::Element;
  using T = typename Tokens::T;
  using Table = PairTable<T, Element>;
  static constexpr bool looks_up = is_same<Element, nf4>;
  // Values that read too small may stay so, if fp32 has the range for their products.
  static constexpr bool stays_small = is_same<Element, e2m1> && is_same<T, fp16> && !has_fine_scales<B>;

 public:
  using Sum = float;
  using Codes = WeightFragment[chunk_steps];
  static constexpr int shared_bytes = looks_up ? Table::bytes : 0;
  static constexpr bool can_fold =
      has_fine_scales<B> || (is_same<T, bf16> && is_same<Element, e2m1> && is_same<typename B::Scale, e8m0>);

  // A power of two can take the place of the one that decoding multiplies by, unless it is large. The whole wave calls
  // this, and learns whether that holds for all its scales.
  template <int count>
  static CK_DEVICE bool prepare_to_fold(typename B::Widened (&blocks)[count]) {
    if constexpr (!can_fold) return false;
    constexpr int raised_by = bf16::bias - e2m1::bias;
    u32 largest = 0;
    CK_UNROLL
    for (const auto& block : blocks) largest = max(largest, bit_cast<u32>(block.scale));
    const bool folds = arch::wave_max(largest) < bit_cast<u32>(power_of_two(128 - raised_by));
    CK_UNROLL
    for (auto& block : blocks) block.scale *= folds ? power_of_two(raised_by) : 1;
    return folds;
  }

  // All the block's threads call this.
  template <int threads>
  CK_DEVICE void prepare(u8* memory) {
    if constexpr (looks_up) {
      table = Table::template filled<threads>(memory, arch::thread_index());
      arch::sync_block();
    }
  }

  static CK_DEVICE void load(Codes& codes, const u8* tile, u32 slab, int chunk) {
    Reader::load_pairs(codes, tile, slab, chunk);
  }

  static CK_DEVICE void load_tokens(Vector<u32, 4>& tokens, const u8* tile, int fragment, int step) {
    if constexpr (Tokens::is_widened_as_read) {
      tokens = Reader::template load_token_bytes<typename Tokens::StoredTile>(tile, fragment, step);
      CK_UNROLL
      for (u32& pair : tokens.values) pair = bytes_to_fp16_pair<typename Tokens::Stored>(pair);
    } else {
      tokens = Reader::template load_tokens<typename Tokens::Tile>(tile, fragment, step);
    }
  }

  // `scales` are the rows' blocks, or the chunk's fine scales.
  template <bool folds, int steps, int fragments>
  CK_DEVICE void multiply(Accumulator (&sums)[fragments], const Codes& codes, const Vector<u32, 4> (&tokens)[fragments],
                          int first_step, const auto& scales) const {
    CK_UNROLL
    for (int i = 0; i < steps; ++i) {
      const int step = first_step + i, at = step % 2 * 2;
      WeightFragment weights;
      CK_UNROLL
      for (int r = 0; r < 4; ++r) weights[r] = decoded<folds>(codes[step], r, step, scales);
      CK_UNROLL
      for (int f = 0; f < fragments; ++f) arch::mma<T>(sums[f], weights, tokens[f][at], tokens[f][at + 1]);
    }
  }

  static CK_DEVICE float factor(bool is_odd_row) {
    if constexpr (has_fine_scales<B>) return exact_scale_factor;
    return stays_small ? 1 << (fp16::bias - e2m1::bias) : is_odd_row ? odd_row_factor<T, Element> : 1;
  }

 private:
  template <bool folds>
  CK_DEVICE u32 decoded(const WeightFragment& codes, int r, int step, const auto& scales) const {
    if constexpr (has_fine_scales<B>) {
      return multiply_pairs<T>(word_in_place<T, Element>(codes[0], r), arch::repeat_half(scales[step], r % 2));
    } else if constexpr (folds) {
      return multiply_pairs<T>(word_in_place<T, Element>(codes[0], r),
                               arch::repeat_half(bit_cast<u32>(scales[r % 2].scale), true));
    } else if constexpr (looks_up) {
      return table.look_up(codes[0], r % 2, r / 2);
    } else if constexpr (is_same<Element, e2m1>) {
      const u32 small = word_in_place<T, Element>(codes[0], r);
      return stays_small ? small : multiply_pairs<T>(small, power_of_two_pair<T>(T::bias - Element::bias));
    } else {
      return decode_pair<T, Element>(codes[r], r % 2, scales[r % 2].zero);
    }
  }

  Table table;
};

template <class B, class Tokens, class Reader>
  requires is_same<typename Tokens::T, int8>
class Products<B, Tokens, Reader> {
  using Element = typename B::Element;

 public:
  using Sum = int;
  using Codes = WeightFragment[chunk_steps / 2];
  static constexpr int shared_bytes = 0;
  static constexpr bool can_fold = false;

  static CK_DEVICE bool prepare_to_fold(const auto&) { return false; }

  template <int threads>
  CK_DEVICE void prepare(u8*) {}

  static CK_DEVICE void load(Codes& codes, const u8* tile, u32 slab, int chunk) {
    Reader::load_quads(codes, tile, slab, chunk);
  }

  static CK_DEVICE void load_tokens(Vector<u32, 4>& tokens, const u8* tile, int fragment, int step) {
    if (step % chunk_steps == 0)
      tokens = Reader::template load_token_quads<typename Tokens::Tile>(tile, fragment, step / chunk_steps);
  }

  template <bool folds, int steps, int fragments>
  CK_DEVICE void multiply(Vector<int, 4> (&sums)[fragments], const Codes& codes,
                          const Vector<u32, 4> (&tokens)[fragments], int first_step, const auto& blocks) const {
    static_assert(steps == 2);
    WeightFragment weights;
    CK_UNROLL
    for (int r = 0; r < 4; ++r) {
      weights[r] = decode_int8_quad<Element, B::has_zeros>(codes[first_step / 2][r], blocks[r % 2].zero,
                                                           Reader::place_of_quad(r));
    }
    CK_UNROLL
    for (int f = 0; f < fragments; ++f)
      arch::mma<int8>(sums[f], weights, tokens[f][first_step], tokens[f][first_step + 1]);
  }

  static CK_DEVICE float factor(bool) { return int8_factor<Element, B::has_zeros>; }
};

}  // namespace ck_bquant::decode
