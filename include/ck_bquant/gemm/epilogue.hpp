// The epilogue that adds a bias.
#pragma once

#include "ck_bquant/gemm/scheduler.hpp"

namespace ck_bquant {

// Finishes a lane's two adjacent output columns. Pipelines make it before their main loop, which hides its loads.
template <class Problem, Policy policy>
class BiasEpilogue {
 public:
  using Out = typename Problem::Out;

  BiasEpilogue() = default;

  CK_DEVICE BiasEpilogue(const GemmArgs& args, const Work& work, int even_row) : n(work.n + even_row), bias{} {
    CK_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (args.bias.data && n + i < work.n_end) bias[i] = *args.bias.at<const typename Problem::Bias>(0, n + i);
    }
  }

  // The outputs of the lane's first or second token.
  CK_DEVICE Vector<Out, 2> finish(const SumFragment& sums, int token) const {
    return narrow<Out>(sums[token] + widen(bias[0]), sums[2 + token] + widen(bias[1]));
  }

  // Writes the `fragment`-th eight tokens of the tile.
  CK_DEVICE void store(const GemmArgs& args, const Work& work, int fragment, const SumFragment& sums) const {
    const int tokens = min(work.m_end - work.m, policy.tile.m);
    CK_UNROLL
    for (int token = 0; token < 2; ++token) {
      const int row = fragment * fragment_tokens + 2 * index_in_quad() + token;
      if (row >= tokens || n >= work.n_end) continue;
      const auto values = finish(sums, token);
      Out* first = args.out.at<Out>(work.m + row, n);
      if (Problem::layouts.aligned_out_rows && n + 1 < work.n_end) {
        view_as<Vector<Out, 2>>(first) = values;
      } else {
        first[0] = values[0];
        if (n + 1 < work.n_end) first[args.out.column_stride] = values[1];
      }
    }
  }

 private:
  int n;
  typename Problem::Bias bias[2];
};

}  // namespace ck_bquant
