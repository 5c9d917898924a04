// One thread's way through a tile of B: fetch its codes and scales, then multiply all of a task's rows by it.
#pragma once

#include <bit>

#include "ck_bquant/cpu/activations.hpp"
#include "ck_bquant/cpu/codes.hpp"
#include "ck_bquant/cpu/multiply.hpp"

namespace ck_bquant::cpu {

template <class Isa>
class Pipeline {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  using Segments = std::span<const Segment>;

 public:
  Pipeline(const Problem& problem, const Policy& policy)
      : codes_(problem),
        problem_(problem),
        policy_(policy),
        kernels_(ElementKernels<Isa>::select(problem.b.element, has_zeros() && !policy.folds_scales)) {}

  // sums[row][column] += a[row][k : k + tile_k] x b[k : k + tile_k][n + column]
  void accumulate(const PackedRows<Isa>& a, i64 k, i64 n, float* sums) {
    const Work work{
        .a = a.tile(k),
        .rows = a.count(),
        .k = k,
        .depth = int(min<i64>(tile_k, problem_.k - k)),
        .codes = codes_.tile(k, n),
        .scales = {problem_, n},
        .sums = sums,
    };
    if (!(policy_.folds_scales ? scale_weights(work) : scale_sums(work))) multiply_in_double(work);
  }

 private:
  struct Work {
    const u32* a;
    int rows;
    i64 k;
    int depth;
    const u8* codes;
    ScaleLoader<Isa> scales;
    float* sums;
  };

  bool has_zeros() const { return problem_.b.zeros.data != nullptr; }
  int codes_per_word() const { return 32 / bits_of(problem_.b.element); }
  // The inner loops take whole words. The rows beyond K meet zeros in A.
  int padded_depth(const Work& work) const { return (work.depth + codes_per_word() - 1) & -codes_per_word(); }

  static bool exceeds(const float* values, float limit) {
    u32 largest = 0;
    for (int i = 0; i < panel_n; ++i) largest = max(largest, bit_cast<u32>(values[i]) & 0x7fffffff);
    return largest > bit_cast<u32>(limit);
  }

  // Calls `visit(first_row, segment)` for each block row of the tile, until it returns false.
  bool for_each_segment(const Work& work, Segment* segment, int segment_stride, auto visit) const {
    i64 block_row = work.k / problem_.b.block_k;
    for (int row = 0; row < work.depth; ++block_row, segment += segment_stride) {
      work.scales.read(block_row, *segment);
      segment->end = min<i64>((block_row + 1) * problem_.b.block_k - work.k, work.depth);
      if (!visit(row, *segment)) return false;
      row = segment->end;
    }
    return true;
  }

  // Multiplies exact codes, and scales each block's partial sum. Declines a zero that is no code.
  bool scale_sums(const Work& work) {
    std::size_t count = 0;
    const bool decodable = for_each_segment(work, segments_, 1, [&](int, const Segment& segment) {
      ++count;
      return !(Isa::has_lookup && has_zeros() && exceeds(segment.zeros, largest_table_zero));
    });
    if (!decodable) return false;

    segments_[count - 1].end = padded_depth(work);
    const Segments segments(segments_, count);
    if (work.rows <= policy_.max_fused_rows) {
      multiply_fused(work, segments);
    } else {
      kernels_.decode(work.codes, segments, decoded_);
      multiply_rows(work, segments);
    }
    return true;
  }

  // Scales the decoded weights, row by row. Declines a scale that could make one overflow.
  bool scale_weights(const Work& work) {
    if constexpr (Isa::has_bf16_dot) return false;
    Segment& whole = segments_[0];
    std::fill_n(whole.scales, panel_n, 1.f);
    whole.end = padded_depth(work);
    kernels_.decode(work.codes, {&whole, 1}, decoded_);

    const bool in_range = for_each_segment(work, segments_ + 1, 0, [&](int row, const Segment& segment) {
      for (; row < segment.end; ++row) scale_row(position_of(row), segment);
      return !exceeds(segment.scales, 0x1p111f);
    });
    if (in_range) multiply_rows(work, {&whole, 1});
    return in_range;
  }

  void scale_row(int step, const Segment& segment) {
    const bool shifts = has_zeros();
    for (int vector = 0; vector < panel_n / Isa::lanes; ++vector) {
      Floats values = Floats(decoded_.operands[vector][step]);
      if (shifts) values += float(int4::default_zero) - load<Floats>(segment.zeros + vector * Isa::lanes);
      decoded_.operands[vector][step] = Words(values * load<Floats>(segment.scales + vector * Isa::lanes));
    }
  }

  // The inverse of `code_at`, for a row of the tile.
  int position_of(int row) const {
    const int half = codes_per_word() / 2;
    return (row & -2 * half) + 2 * (row & (half - 1)) + ((row & half) != 0);
  }

  void multiply_fused(const Work& work, Segments segments) const {
    for (int row = 0; row < work.rows;) {
      const int log_rows = min<int>(std::bit_width(u32(work.rows - row)), kernels_.fused_heights) - 1;
      kernels_.fused[log_rows](work.a + row * tile_steps<Isa>, work.codes, segments, work.sums + row * panel_n);
      row += 1 << log_rows;
    }
  }

  void multiply_rows(const Work& work, Segments segments) const {
    constexpr int most = max_decoded_rows<Isa>;
    for (int row = 0; row < work.rows;) {
      // The last two passes share their rows evenly, as a very short one cannot fill the multiplier.
      const int left = work.rows - row, count = left >= 2 * most ? most : left > most ? left / 2 : left;
      multiply_decoded(count, work.a + row * tile_steps<Isa>, decoded_, segments, work.sums + row * panel_n);
      row += count;
    }
  }

  // The slow way, for the tiles that the fast ones decline.
  __attribute__((cold, noinline)) void multiply_in_double(const Work& work) {
    const int bits = bits_of(problem_.b.element), per_word = codes_per_word();
    for_each_segment(work, segments_, 0, [&](int k, const Segment& segment) {
      for (; k < segment.end; ++k) {
        for (int column = 0; column < panel_n; ++column) {
          const u32 word = load<u32>(work.codes + (k / per_word * panel_n + column) * 4);
          const u8 code = word >> k % per_word * bits & ((1 << bits) - 1);
          const double value = has_zeros() ? code - segment.zeros[column] : kernels_.value(code);
          for (int row = 0; row < work.rows; ++row) {
            const double a = PackedRows<Isa>::value(work.a + row * tile_steps<Isa>, position_of(k));
            work.sums[row * panel_n + column] += a * value * segment.scales[column];
          }
        }
      }
      return true;
    });
  }

  DecodedTile<Isa> decoded_;
  Segment segments_[tile_k / segment_k];
  CodeLoader<Isa> codes_;
  const Problem& problem_;
  const Policy& policy_;
  const ElementKernels<Isa> kernels_;
};

}  // namespace ck_bquant::cpu
