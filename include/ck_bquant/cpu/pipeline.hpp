// One thread's way through a tile of B: fetch its codes and scales, then multiply all of a task's rows by it.
#pragma once

#include "ck_bquant/cpu/activations.hpp"
#include "ck_bquant/cpu/codes.hpp"
#include "ck_bquant/cpu/multiply.hpp"
#include "ck_bquant/cpu/passes.hpp"
#include "ck_bquant/cpu/row_tables.hpp"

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
        kernels_(ElementKernels<Isa>::select(problem.b.element, has_zeros() && !policy.folds_scales)) {
    for (int code = 0; code < 16; ++code) nibble_values_[code] = has_zeros() ? code : kernels_.value(code);
  }

  // sums[row][column] += a[row][k : k + tile_k] x b[k : k + tile_k][n + column]
  void accumulate(const PackedRows<Isa>& a, i64 k, i64 n, float* sums) {
    const Work work{
        .a = a.tile(k),
        .rows = a.count(),
        .k = k,
        .n = n,
        .depth = int(min<i64>(tile_k, problem_.k - k)),
        .scales = {problem_, n},
        .sums = sums,
    };
    if (!multiply_with_vectors(work)) multiply_in_double(work);
  }

 private:
  static constexpr int vectors = panel_n / Isa::lanes;
  // Every code is below 2^16.
  static constexpr float largest_folded_scale = 0x1p111f;

  struct Work {
    const u32* a;
    int rows;
    i64 k, n;
    int depth;
    ScaleLoader<Isa> scales;
    float* sums;
  };

  // Of a tile's scales within one block along N.
  struct Place {
    i64 k = -1, block = -1;

    bool operator==(const Place&) const = default;
  };

  Codes codes_of(const Work& work) { return codes_.tile(work.k, work.n); }
  bool has_zeros() const { return problem_.b.zeros.data || problem_.b.implied_zero; }
  bool has_nibbles() const { return problem_.b.packing.shares_bytes(); }
  // What the weights have had taken off when they are decoded to be scaled.
  float field_zero() const { return has_nibbles() ? int4::default_zero : uint8::default_zero; }
  int codes_per_word() const { return problem_.b.packing.per_word(); }
  // The inner loops take whole words. The rows beyond K meet zeros in A.
  int padded_depth(const Work& work) const { return (work.depth + codes_per_word() - 1) & -codes_per_word(); }

  static bool exceeds(const float* values, int count, float limit) {
    u32 largest = 0;
    for (int i = 0; i < count; ++i) largest = max(largest, bit_cast<u32>(values[i]) & 0x7fffffff);
    return largest > bit_cast<u32>(limit);
  }

  bool for_each_segment(const Work& work, Segment* segment, int segment_stride, auto visit) const {
    return work.scales.for_each_segment(work.k, work.depth, segment, segment_stride, visit);
  }

  bool multiply_with_vectors(const Work& work) { return policy_.folds_scales ? scale_weights(work) : scale_sums(work); }

  // Multiplies exact codes, and scales each block's partial sum. Declines a zero that is no code.
  bool scale_sums(const Work& work) {
    std::size_t count = 0;
    const bool decodable = for_each_segment(work, segments_, 1, [&](int, const Segment& segment) {
      ++count;
      return !(Isa::has_lookup && has_zeros() && has_nibbles() && exceeds(segment.zeros, panel_n, largest_table_zero));
    });
    if (!decodable) return false;

    segments_[count - 1].end = padded_depth(work);
    const Segments segments(segments_, count);
    if (work.rows <= policy_.max_fused_rows) {
      multiply_fused(work, segments);
    } else {
      kernels_.decode(codes_of(work), segments, decoded_);
      multiply_rows(work, segments);
    }
    return true;
  }

  // Scales the decoded weights, row by row. Declines a scale that could make one overflow.
  bool scale_weights(const Work& work) {
    Segment& whole = segments_[0];
    std::fill_n(whole.scales, panel_n, 1.f);
    std::fill_n(whole.zeros, panel_n, field_zero());
    whole.end = padded_depth(work);
    const Weight& b = problem_.b;
    const bool vectors_share_scales = b.block_k == 1 && (b.block_n % Isa::lanes == 0 || b.block_n == problem_.n);
    if constexpr (Isa::has_lookup) {
      if (vectors_share_scales && codes_per_word() == RowTables<Isa>::per_word) {
        const bool reads_in_place =
            b.layout == CodeLayout::transposed_panels && !b.implied_zero && work.n + panel_n <= problem_.n;
        return reads_in_place ? look_up(work, codes_.stored_tile(work.k, work.n), {&whole, 1})
                              : look_up(work, codes_of(work), {&whole, 1});
      }
    }
    kernels_.decode(codes_of(work), {&whole, 1}, decoded_);
    const bool in_range = vectors_share_scales ? scale_by_column(work) : scale_by_segment(work);
    if (in_range) multiply_rows(work, {&whole, 1});
    return in_range;
  }

  bool scale_by_segment(const Work& work) {
    if constexpr (Isa::has_bf16_dot) return false;  // the planner gives such blocks fp32 products
    return for_each_segment(work, segments_ + 1, 0, [&](int row, const Segment& segment) {
      for (; row < segment.end; ++row) {
        for (int column = 0; column < panel_n; column += Isa::lanes) {
          Words& operand = decoded_.operands[column / Isa::lanes][position_of(row, codes_per_word())];
          if (has_zeros()) shift(operand, load<Floats>(segment.zeros + column));
          scale(operand, load<Floats>(segment.scales + column));
        }
      }
      return !exceeds(segment.scales, panel_n, largest_folded_scale);
    });
  }

  // A transposed weight has a scale for each row, so its grid is read down the tile and not across it.
  // Calls `visit(vector, block)` for each vector of the panel, until it returns false. Those past N take the last
  // block.
  bool for_each_vector(const Work& work, auto visit) const {
    i64 block = work.n / problem_.b.block_n;
    for (int vector = 0; vector < vectors; ++vector) {
      const i64 n = work.n + vector * Isa::lanes;
      block += n >= (block + 1) * problem_.b.block_n && n < problem_.n;
      if (!visit(vector, block)) return false;
    }
    return true;
  }

  // Into `column_`, where the panel before may have left it. Declines a scale that could make a weight overflow.
  bool read_column(const Work& work, i64 block) {
    if (column_place_ == Place{work.k, block}) return true;
    if (work.depth < tile_k) column_ = {};
    work.scales.read(work.k, work.depth, block, column_);
    const bool in_range = !exceeds(column_.scales, tile_k, largest_folded_scale);
    column_place_ = in_range ? Place{work.k, block} : Place{};
    return in_range;
  }

  template <class Source>
  bool look_up(const Work& work, Source source, Segments whole) {
    TabledTile<Isa, Source> tile{source, {}};
    const bool in_range = for_each_vector(work, [&](int vector, i64 block) {
      const int slot = block % vectors;
      tile.of_vector[vector] = &tables_[slot];
      if (table_places_[slot] == Place{work.k, block}) return true;
      if (!read_column(work, block)) return false;
      const Floats values = load<Floats>(nibble_values_);
      has_zeros() ? tables_[slot].template fill<true>(values, column_)
                  : tables_[slot].template fill<false>(values, column_);
      table_places_[slot] = column_place_;
      return true;
    });
    if (!in_range) return false;
    if (work.rows <= min(policy_.max_fused_rows, 2 * ElementKernels<Isa>::max_rows)) {
      for_each_pass<ElementKernels<Isa>::max_rows>(
          work, [&](int count, const u32* a, float* sums) { multiply_tabled<Isa>(count, a, tile, whole, sums); });
    } else {
      decode_tile(tile, whole, decoded_);
      multiply_rows(work, whole);
    }
    return true;
  }

  bool scale_by_column(const Work& work) {
    return for_each_vector(work, [&](int vector, i64 block) {
      if (!read_column(work, block)) return false;
      Words* operands = decoded_.operands[vector];
      codes_per_word() == 8 ? scale_rows<8>(operands, column_, work) : scale_rows<4>(operands, column_, work);
      return true;
    });
  }

  template <int per_word>
  void scale_rows(Words* operands, const BlockColumn& grid, const Work& work) const {
    const bool shifts = has_zeros();
    for (int first = 0, depth = work.depth; first < depth; first += per_word) {
      CK_CPU_UNROLL
      for (int position = 0; position < per_word; position += k_per_step<Isa>) {
        const auto scaled = [&](Words value, int at) {
          const int row = first + code_at(at, per_word);
          if (shifts) shift(value, grid.zeros[row]);
          return Floats(value) * grid.scales[row];
        };
        Words& operand = operands[(first + position) / k_per_step<Isa>];
        if constexpr (Isa::has_bf16_dot) {
          operand = Isa::paired(scaled(operand << 16, position), scaled(operand & 0xffff0000, position + 1));
        } else {
          operand = Words(scaled(operand, position));
        }
      }
    }
  }

  void shift(Words& operand, auto zero) const { operand = Words(Floats(operand) + field_zero() - zero); }
  static void scale(Words& operand, auto factor) { operand = Words(Floats(operand) * factor); }

  // Calls `pass(count, a, sums)` for runs of at most `most` rows.
  template <int most>
  static void for_each_pass(const Work& work, auto pass) {
    cpu::for_each_pass<most>(
        work.rows, [&](int row, int count) { pass(count, work.a + row * tile_steps<Isa>, work.sums + row * panel_n); });
  }

  void multiply_fused(const Work& work, Segments segments) {
    const Codes codes = codes_of(work);
    for_each_pass<ElementKernels<Isa>::max_rows>(
        work, [&](int count, const u32* a, float* sums) { kernels_.fused[count - 1](a, codes, segments, sums); });
  }

  void multiply_rows(const Work& work, Segments segments) const {
    for_each_pass<max_decoded_rows<Isa>>(
        work, [&](int count, const u32* a, float* sums) { multiply_decoded(count, a, decoded_, segments, sums); });
  }

  // The slow way, for the tiles that the fast ones decline.
  __attribute__((cold, noinline)) void multiply_in_double(const Work& work) {
    const int per_word = codes_per_word();
    const Codes codes = codes_of(work);
    for_each_segment(work, segments_, 0, [&](int k, const Segment& segment) {
      for (; k < segment.end; ++k) {
        for (int column = 0; column < panel_n; ++column) {
          const u32 word = load<u32>(codes.words + (k / per_word * panel_n + column) * 4);
          const u8 code = problem_.b.packing.code_in(word, k % per_word);
          const double value = has_zeros() ? code - segment.zeros[column] : kernels_.value(code);
          for (int row = 0; row < work.rows; ++row) {
            const double a = PackedRows<Isa>::value(work.a + row * tile_steps<Isa>, position_of(k, per_word));
            work.sums[row * panel_n + column] += a * value * segment.scales[column];
          }
        }
      }
      return true;
    });
  }

  DecodedTile<Isa> decoded_;
  BlockColumn column_;
  RowTables<Isa> tables_[Isa::has_lookup ? vectors : 1];
  Place column_place_, table_places_[vectors];
  float nibble_values_[16];
  Segment segments_[tile_k / segment_k];
  CodeLoader<Isa> codes_;
  const Problem& problem_;
  const Policy& policy_;
  const ElementKernels<Isa> kernels_;
};

}  // namespace ck_bquant::cpu
