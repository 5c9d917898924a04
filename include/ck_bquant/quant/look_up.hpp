// Writes the values of the rows that a list of ids names, as an embedding does.
#pragma once

#include "ck_bquant/quant/dequantize.hpp"

namespace ck_bquant::quant {

// ck_bquant/gpu/gemm/dequantize.py mirrors this struct.
struct LookUpArgs {
  TensorView codes, scales, zeros, outer_scales;  // as in DequantizeArgs
  const void* ids;
  void* out;  // row-major
  Coordinate size;
  Divisor tiles_across;
};

// A thread reads one run. A shuffled one holds values of two rows, and half of those are wanted.
template <class B, Layout layout, class Id, class Out>
class LookUpKernel {
  using Geometry = Runs<layout, slab_rows, step_k>;
  using Run = conditional<B::has_outer_scales, OuterScaledRun<B, Geometry>, QuantizedRun<B, Geometry>>;
  static constexpr u32 run_rows = Geometry::is_shuffled ? 2 : 1, kept = run_length / run_rows;
  static constexpr u32 step_runs = step_k / kept;

 public:
  using Args = LookUpArgs;
  static constexpr int threads = 256, blocks_per_sm = 4, shared_bytes = 0;

  static CK_DEVICE void run(const Args& args) {
    const u32 token = args.tiles_across.quotient_of(arch::block_index());
    const u32 index = (arch::block_index() - token * args.tiles_across.value) * threads + arch::thread_index();
    const int k = index / step_runs * step_k + Geometry::origin(index % step_runs).k;
    arch::let_next_kernel_start();
    arch::wait_for_previous_kernel();
    if (k >= args.size.k) return;
    const Id id = static_cast<const Id*>(args.ids)[token];
    if (id < 0 || id >= args.size.row) return arch::abort_kernel("an index is outside the embedding's rows");

    const Coordinate at{int(u32(id) / run_rows * run_rows), k};
    Run run;
    run.fetch(at, args.size, args.codes, args.scales, args.zeros);
    if constexpr (B::has_outer_scales) run.fetch_outer_scales(at, args.size, args.outer_scales);
    Out* out = static_cast<Out*>(args.out) + i64(token) * args.size.k + k;
    // In the order of k.
    Vector<Vector<Out, 2>, kept / 2> pairs;
    CK_UNROLL
    for (int i = 0; i < kept / 2; ++i) {
      const auto value = [&](int place) {
        return id == at.row ? run[element_at(0, 2 * i + place)] : run[element_at(run_rows - 1, 2 * i + place)];
      };
      pairs[i] = narrow<Out>(value(0), value(1));
    }
    if (args.size.k % step_k == 0) return store<Geometry::is_shuffled ? 2 : kept>(out, pairs, step_k);
    store<1>(out, pairs, args.size.k - k);
  }

 private:
  // The element that is the `place`th of its row in the run.
  static CK_HOST_DEVICE constexpr int element_at(int row, int place) {
    return Geometry::is_shuffled ? row + place / 2 * 2 + place % 2 * 4 : place;
  }

  template <int width>
  static CK_DEVICE void store(Out* out, const Vector<Vector<Out, 2>, kept / 2>& pairs, int columns) {
    const auto pieces = bit_cast<Vector<Vector<Out, width>, kept / width>>(pairs);
    CK_UNROLL
    for (int i = 0; i < kept / width; ++i) {
      const int k = Geometry::offset(element_at(0, i * width)).k;
      if (k < columns) view_as<Vector<Out, width>>(out + k) = pieces[i];
    }
  }
};

}  // namespace ck_bquant::quant
