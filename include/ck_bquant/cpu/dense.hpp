// Runs of a strided matrix to and from fp32. The compiler vectorizes the scalar conversions.
#pragma once

#include "ck_bquant/arch/cpu/vectors.hpp"
#include "ck_bquant/cpu/problem.hpp"

namespace ck_bquant::cpu {

// `Isa` gives each instruction set its own copy of the code.
template <class Isa>
class Dense {
 public:
  static void read(const Matrix& matrix, i64 row, i64 column, int count, float* values) {
    const auto read_as = [&]<class T>(T) {
      const u8* __restrict first = matrix.data + offset(matrix, row, column) * sizeof(T);
      for_each(count, matrix.column_stride, [=](int i, i64 at) { values[i] = widen(load<T>(first + at * sizeof(T))); });
    };
    switch (matrix.dtype) {
      case Dtype::e4m3:
        return read_as(e4m3{});
      case Dtype::e5m2:
        return read_as(e5m2{});
      case Dtype::e8m0:
        return read_as(e8m0{});
      case Dtype::uint8:
        return read_as(u8{});
      default:
        return visit_activation(matrix.dtype, read_as);
    }
  }

  static void write(const Matrix& matrix, i64 row, i64 column, int count, const float* values) {
    visit_activation(matrix.dtype, [&]<class T>(T) {
      u8* __restrict first = matrix.data + offset(matrix, row, column) * sizeof(T);
      for_each(count, matrix.column_stride,
               [=](int i, i64 at) { store(first + at * sizeof(T), from_float<T>(values[i])); });
    });
  }

  static void prefetch_run(const Matrix& matrix, i64 row, i64 column, int count) {
    const int size = matrix.dtype == Dtype::fp32 ? 4 : matrix.dtype <= Dtype::fp16 ? 2 : 1;
    if (matrix.column_stride != 1) return;
    for (int byte = 0; byte < count * size; byte += 64)
      prefetch(matrix.data, offset(matrix, row, column) * size + byte);
  }

  static CK_CPU_INLINE void visit_activation(Dtype dtype, auto visit) {
    if (dtype == Dtype::bf16) return visit(bf16{});
    if (dtype == Dtype::fp16) return visit(fp16{});
    visit(fp32{});
  }

  static float widen(u8 value) { return value; }
  static float widen(auto value) { return to_float(value); }

 private:
  static i64 offset(const Matrix& matrix, i64 row, i64 column) {
    return row * matrix.row_stride + column * matrix.column_stride;
  }

  // The contiguous case has a loop of its own so that it vectorizes.
  static CK_CPU_INLINE void for_each(int count, i64 stride, auto body) {
    if (stride == 1) {
      for (int i = 0; i < count; ++i) body(i, i);
    } else {
      for (int i = 0; i < count; ++i) body(i, i * stride);
    }
  }
};

}  // namespace ck_bquant::cpu
