// The epilogue of a GEMM whose operands have traded places: the kernel's tokens are the columns of `out`.
//
// A scale for each row costs a lane two loads in each run of K, and one for each token costs it dozens. So FP8
// activations with a scale in every row do better as B, against weights whose blocks span many rows as A.
#pragma once

#include "ck_bquant/gemm/epilogue.hpp"

namespace ck_bquant {

template <class Problem, auto policy>
class TransposedEpilogue {
 public:
  using Out = typename Problem::Out;
  using OutQuant = void;
  static constexpr bool is_transposed = true;
  static constexpr int halves = halves_of_a<Problem>, rows_per_column = 1, split_k = policy.split_k;
  using Values = Vector<Out, 2>;
  static_assert(Problem::layouts.aligned_out_rows && !is_interleaved(Problem::activation));
  static_assert(!Problem::B::has_outer_scales);

  TransposedEpilogue() = default;
  CK_DEVICE TransposedEpilogue(const Work& work, int first_row, int row_step)
      : rows{work.n + first_row, work.n + first_row + row_step} {}

  static CK_DEVICE void prefetch(const GemmArgs& args, const Work& work) {
    const int first = first_row_of_a<halves>(args, work, arch::thread_index() % halves);
    const int column = first + arch::thread_index() / halves * 2;
    if (args.bias.data && column < min(work.m_end, first + policy.tile.m / halves))
      arch::prefetch_to_l2(args.bias.at<const typename Problem::Bias>(0, column));
  }

  // One part of a split does this, before the sums are added up.
  static CK_DEVICE void add_bias(const GemmArgs& args, const Work& work, int fragment, int half, Accumulator& sums) {
    const int column = first_column(work, fragment);
    if (column >= columns_of(work)) return;
    CK_UNROLL
    for (int token = 0; token < 2; ++token) {
      const float bias =
          widen(*args.bias.at<const typename Problem::Bias>(0, half * columns_of(work) + column + token));
      sums[token] += bias;
      sums[2 + token] += bias;
    }
  }

  // The outputs of the lane's first or second row. The sums include the bias. With one half, `second` is `first`.
  CK_DEVICE Values finish(const Accumulator& first, const Accumulator& second, int row) const {
    const auto output = [&](int at) { return activated<Problem>(first[at], second[at]); };
    return narrow<Out>(output(2 * row), output(2 * row + 1));
  }

  CK_DEVICE void store(const GemmArgs& args, const Work& work, int fragment, const Accumulator& first,
                       const Accumulator& second) const {
    const int column = first_column(work, 0), more_columns = fragment * fragment_tokens;
    CK_UNROLL
    for (int row = 0; row < 2; ++row) {
      Out* place = args.out.at<Out>(rows[row], 0) + column + more_columns;
      const int columns_left = rows[row] < work.n_end ? columns_of(work) - column : 0;
      arch::store_if(more_columns < columns_left, reinterpret_cast<Values*>(place), finish(first, second, row));
    }
  }

 private:
  static CK_DEVICE int first_column(const Work& work, int fragment) {
    return work.m / halves + fragment * fragment_tokens + 2 * index_in_quad();
  }
  static CK_DEVICE int columns_of(const Work& work) { return work.m_end / halves; }

  int rows[2];
};

}  // namespace ck_bquant
