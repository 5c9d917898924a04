// The Hopper pipeline's main loop: decode one chunk of weights into registers while wgmma multiplies the one before.
#pragma once

#include "ck_bquant/gemm/hopper/ring.hpp"
#include "ck_bquant/tile/fp8_weight_reader.hpp"

namespace ck_bquant::hopper {

// Where B's scales enter the product.
enum class Scaling {
  partial_sums,  // after each run of K, which is exact
  weights,       // cheaper for a wide tile, and needs no second set of sums; only bf16 has the range for it
  final_sums,    // the block spans K
};

// Sums the first `width` tokens of a tile.
template <class Problem, Policy policy, int width>
class MainLoop {
  static constexpr TileShape tile = policy.tile;
  using Ring = hopper::Ring<Problem, policy>;
  using Scales = typename Ring::Scales;
  using TokenTile = typename Ring::TokenTile;
  using Token = typename Ring::Token;
  using B = typename Problem::B;
  using Element = typename B::Element;
  using Fp8Reader = Fp8WeightReader<Element, Problem::layouts.b, Ring::half_rows, tile.k>;
  static constexpr int halves = Ring::halves;

 public:
  // A wave's slabs alternate between the halves of B.
  static constexpr int slabs = tile.n / slab_rows / policy.waves;
  static constexpr int fragments = width / fragment_tokens;
  using Sums = SumFragment[slabs][fragments];

 private:
  // Scaling sums costs a multiply for each token, and scaling weights a fixed number for each of K.
  static constexpr bool is_wide = 2 * tile.m > Ring::scale_k;
  static constexpr Scaling scaling = Ring::is_fp8                      ? Scaling::partial_sums
                                     : B::block.k == whole_axis        ? Scaling::final_sums
                                     : is_same<Token, bf16> && is_wide ? Scaling::weights
                                                                       : Scaling::partial_sums;
  static constexpr bool has_partial_sums = scaling == Scaling::partial_sums;

  // Partial sums get 64 registers. A larger tile goes through each run in passes: by slab, and then by part of M.
  static constexpr bool has_passes = has_partial_sums && slabs * width > 128;
  static constexpr int pass_slabs = has_passes ? 1 : slabs;
  static constexpr int parts = has_passes && width > 128 ? 2 : 1;
  static constexpr int pass_fragments = fragments / parts;
  static constexpr int passes = slabs / pass_slabs * parts;
  using PassSums = SumFragment[pass_slabs][pass_fragments];

  static constexpr int run_k = has_partial_sums ? Ring::scale_k : tile.k;
  static constexpr int runs = tile.k / run_k;
  static constexpr int step = 32 / sizeof(Token);
  // Two or more chunks to a stage let the two chunks in flight keep their own registers.
  static constexpr int chunk_k = min(min(tile.k / 2, 64), run_k);
  static constexpr int chunks = run_k / chunk_k;
  static constexpr int jobs = runs * passes;  // of a stage
  using Chunk = WeightFragment[pass_slabs][chunk_k / step];

 public:
  CK_DEVICE MainLoop(const typename Ring::Tiles& tiles, typename Ring::Control& control, typename Ring::Cursor& cursor,
                     int wave)
      : tiles(tiles), control(control), cursor(cursor), first_slab(wave * (slabs / halves)) {}

  static constexpr int next_narrower_width = width - (parts > 1 ? 32 : 16);

  // Within the slab's half.
  CK_DEVICE int even_row(int slab) const { return Ring::Weights::even_row(first_slab + slab / halves); }

  // `sums` starts at zero.
  CK_DEVICE void accumulate(Sums& sums, const Work& work) {
    if (work.k >= work.k_end) return;
    // Before the first job there is nothing to promote; these zeros and this stage's scales stand in for it.
    PassSums partial = {};
    u32 previous_slot = cursor.slot;

    for (int k = work.k; k < work.k_end; k += tile.k, previous_slot = cursor.slot, cursor.advance()) {
      control.wait_until_full(cursor);
      Chunk weights[chunks];
      CK_UNROLL
      for (int i = 0; i < jobs * chunks; ++i) {
        const int job = i / chunks, pass = job % passes, chunk = i % chunks;
        const int chunk_start = job / passes * run_k + chunk * chunk_k;
        const bool restarts = has_partial_sums && chunk == 0;
        if (pass % parts == 0) decode(weights[chunk], pass / parts, chunk_start);
        if (restarts) promote(sums, partial, job ? cursor.slot : previous_slot, (job + jobs - 1) % jobs);
        multiply(products_in(sums, partial), weights[chunk], pass % parts, chunk_start, restarts);
        arch::wait_for_wgmmas<1>();
        if (i == 0) control.release(previous_slot, k != work.k);
      }
    }

    if constexpr (has_partial_sums) {
      promote(sums, partial, previous_slot, jobs - 1);
    } else {
      wait_for(sums);
    }
    finish(sums, control.scales[previous_slot][0]);
    control.release(previous_slot);
  }

 private:
  static CK_DEVICE PassSums& products_in(Sums& sums, PassSums& partial) {
    if constexpr (has_partial_sums) {
      return partial;
    } else {
      return sums;
    }
  }

  CK_DEVICE u32 tile_row(int slab) const { return slab % halves * Ring::half_rows + even_row(slab); }

  CK_DEVICE void decode(Chunk& weights, int pass_slab, int k) const {
    CK_UNROLL
    for (int s = 0; s < pass_slabs; ++s) {
      const int slab = pass_slab + s;
      using Reader = conditional<Ring::is_fp8, Fp8Reader, typename Ring::Weights>;
      Reader::load(weights[s], tiles.weights[cursor.slot][slab % halves], first_slab + slab / halves, k / step);
      CK_UNROLL
      for (int i = 0; i < chunk_k / step * 4; ++i) {
        Scales& scales = control.scales[cursor.slot][(k + i / 4 * step) / Ring::scale_k];
        const auto block = Ring::has_bands ? typename Scales::Row{} : scales.row_pair(tile_row(slab))[i % 2];
        weights[s][i / 4][i % 4] = decoded(weights[s][i / 4][i % 4], block);
      }
    }
  }

  static CK_DEVICE u32 decoded(u32 codes, const typename Scales::Row& block) {
    if constexpr (Ring::is_fp8) {
      return decode_quad<Element>(codes, block.zero);
    } else if constexpr (scaling == Scaling::weights) {
      return decode_scaled_pair<Element, typename B::Scale>(codes, block.zero, block.scale);
    } else {
      return decode_pair<Token, Element>(codes, block.zero);
    }
  }

  CK_DEVICE void multiply(PassSums& sums, Chunk& weights, int part, int k, bool restart) const {
    using Weight = conditional<Ring::is_fp8, Fp8Of<Element>, Token>;
    constexpr int steps = chunk_k / step, tokens = pass_fragments * fragment_tokens;
    CK_UNROLL
    for (int i = 0; i < pass_slabs * steps * 4; ++i) arch::pin(weights[i / 4 / steps][i / 4 % steps][i % 4]);
    arch::begin_wgmmas();
    CK_UNROLL
    for (int i = 0; i < steps * pass_slabs; ++i) {
      const int at = i / pass_slabs, s = i % pass_slabs;
      arch::wgmma<Weight, Token, tokens, Ring::tokens_across_k>(
          sums[s], weights[s][at], token_descriptor(part * tokens, k + at * step), !restart || at > 0);
    }
    arch::commit_wgmmas();
  }

  // PTX's matrix descriptor for one step of the stage's tokens. Its fields count 16 bytes.
  CK_DEVICE u64 token_descriptor(int token, int k) const {
    constexpr u32 panel = TokenTile::panel_width;
    constexpr u32 swizzle_mode = panel == 128 ? 1 : panel == 64 ? 2 : 3;
    constexpr u32 next_panel = TokenTile::rows * panel / 16, next_eight_rows = 8 * panel / 16;
    const u32 offset = Ring::tokens_across_k ? TokenTile::offset(k, token * sizeof(Token))
                                             : TokenTile::offset(token, k * sizeof(Token));
    // In a cluster the address's upper bits hold the block's rank.
    const u32 first = arch::shared_address(tiles.tokens) / 16 % (1 << 14) | next_panel << 16;
    return u64(swizzle_mode << 30 | next_eight_rows) << 32 |
           (first + cursor.slot * (TokenTile::bytes / 16) + offset / 16);
  }

  static CK_DEVICE void wait_for(PassSums& sums) {
    arch::wait_for_wgmmas<0>();
    CK_UNROLL
    for (int i = 0; i < pass_slabs * pass_fragments * 4; ++i)
      arch::pin(sums[i / 4 / pass_fragments][i / 4 % pass_fragments][i % 4]);
  }

  static CK_DEVICE bool has_odd_row_first() { return Ring::is_fp8 && Fp8Reader::has_odd_row_first(); }

  // Waits for a stage's `job`-th pass, and adds its scaled sums.
  CK_DEVICE void promote(Sums& sums, PassSums& partial, u32 slot, int job) const {
    Scales& scales = control.scales[slot][job / passes];
    const int pass_slab = job % passes / parts, first_fragment = job % parts * pass_fragments;
    constexpr int count = pass_slabs * pass_fragments;
    const auto token_scales_of = [&](int i) {
      return token_scales(scales, pass_slab + i / pass_fragments, first_fragment + i % pass_fragments);
    };

    // A few scales load while the wgmmas still run. One for each token would take shared memory's bandwidth from them.
    constexpr bool has_few_token_scales = Ring::band_tokens > 1;
    Vector<float, 2> rows[pass_slabs], tokens[count];
    CK_UNROLL
    for (int s = 0; s < pass_slabs; ++s) rows[s] = row_scales(scales, pass_slab + s);
    CK_UNROLL
    for (int i = 0; i < count && has_few_token_scales; ++i) tokens[i] = token_scales_of(i);
    wait_for(partial);
    CK_UNROLL
    for (int i = 0; i < count; ++i) {
      const int s = i / pass_fragments, f = i % pass_fragments;
      SumFragment& total = sums[pass_slab + s][first_fragment + f];
      if (!has_few_token_scales) tokens[i] = token_scales_of(i);
      if constexpr (Ring::token_scaling == TokenScaling::with_rows && parts > 1 && !is_same<typename B::Scale, e8m0>) {
        // The widest tiles are bound by register reads, and this takes one fewer than multiplying the scales first.
        CK_UNROLL
        for (int e = 0; e < 4; ++e) total[e] += partial[s][f][e] * rows[s][e / 2] * tokens[i][e % 2];
      } else {
        add_scaled(total, partial[s][f], rows[s][0], rows[s][1], tokens[i]);
      }
    }
  }

  // These two give 1 for a scale that enters elsewhere.
  CK_DEVICE Vector<float, 2> row_scales(Scales& scales, int slab) const {
    if constexpr (Ring::has_bands) return {1, 1};
    const auto rows = scales.row_pair(tile_row(slab));
    return {has_odd_row_first() ? rows[1].scale : rows[0].scale, has_odd_row_first() ? rows[0].scale : rows[1].scale};
  }
  CK_DEVICE Vector<float, 2> token_scales(Scales& scales, int slab, int fragment) const {
    using enum TokenScaling;
    if constexpr (Ring::token_scaling == in_bands) {
      const float band = scales.token(0, fragment * fragment_tokens / Ring::band_tokens);
      return {band, band};
    }
    if constexpr (Ring::token_scaling == none || Ring::token_scaling == at_the_end) return {1, 1};
    return scales.token_pair(Ring::has_bands ? tile_row(slab) / Ring::band_rows : 0, fragment);
  }

  // Puts the rows in order, and applies the scales that span K.
  CK_DEVICE void finish(Sums& sums, Scales& scales) const {
    CK_UNROLL
    for (int i = 0; i < slabs * fragments; ++i) {
      const int slab = i / fragments, fragment = i % fragments;
      const SumFragment before = sums[slab][fragment];
      CK_UNROLL
      for (int e = 0; e < 4; ++e) {
        float& sum = sums[slab][fragment][e];
        sum = has_odd_row_first() ? before[e ^ 2] : before[e];
        if constexpr (scaling == Scaling::final_sums) sum *= scales.row_pair(tile_row(slab))[e / 2].scale;
        if constexpr (Ring::token_scaling == TokenScaling::at_the_end) sum *= scales.token_pair(0, fragment)[e % 2];
      }
    }
  }

  const typename Ring::Tiles& tiles;
  typename Ring::Control& control;
  typename Ring::Cursor& cursor;
  int first_slab;
};

}  // namespace ck_bquant::hopper
