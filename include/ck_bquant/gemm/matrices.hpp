// The operands of one piece of work, from its first k to its last, as windows copy them.
#pragma once

#include "ck_bquant/gemm/problem.hpp"
#include "ck_bquant/tile/tile_window.hpp"

namespace ck_bquant {

// `Weights` is a WeightTile of that layout.
template <class B, class Weights, Layout layout>
CK_DEVICE ByteMatrix weight_matrix(const GemmArgs& args, const Work& work, int half) {
  const WorkWeights<B> b{args, work};
  if constexpr (layout == Layout::across_k || layout == Layout::shuffled_across) {
    const i64 pitch = layout == Layout::across_k ? args.b.column_stride : args.b.row_stride;
    const u8* first = b.codes().template at<const u8>(0, 0) + Weights::byte(b.first_row(half));
    return {first + Weights::tile_row(work.k) * pitch, pitch, Weights::tile_row(work.k_end - work.k),
            Weights::byte(work.n_end - work.n)};
  }
  const i64 start = Weights::byte(work.k);
  return {b.codes().template at<const u8>(Weights::tile_row(b.first_row(half)), 0) + start, args.b.row_stride,
          Weights::tile_row(work.n_end - work.n), Weights::byte(work.k_end) - start};
}

template <class Stored>
CK_DEVICE ByteMatrix token_matrix(const GemmArgs& args, const Work& work) {
  constexpr i64 item = sizeof(Stored);
  const auto* first = args.a.at<const Stored>(work.m + work.a_shift, 0) + work.k;
  return {reinterpret_cast<const u8*>(first), args.a.row_stride * item, work.m_end - work.m,
          (work.k_end - work.k) * item};
}

}  // namespace ck_bquant
