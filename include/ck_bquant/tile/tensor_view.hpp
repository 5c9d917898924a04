// A matrix in global memory.
#pragma once

#include "ck_bquant/core.hpp"

namespace ck_bquant {

// How an operand's rows (M for A, N for B) and K lie in memory.
enum class Layout {
  along_k,          // neighbours along K are adjacent: row-major A, column-major B
  across_k,         // neighbouring rows are adjacent: column-major A, row-major B
  shuffled,         // see tile/shuffle.hpp
  shuffled_across,  // a shuffled weight with N and K swapped, as the backward pass reads it
};

struct Coordinate {
  int row, k;
};

// Strides count elements. The Problem supplies the element type.
struct TensorView {
  void* data;
  i64 row_stride, column_stride;

  template <class T>
  CK_HOST_DEVICE T* at(int row, int column) const {
    return static_cast<T*>(data) + row * row_stride + column * column_stride;
  }
  CK_HOST_DEVICE TensorView transposed() const { return {data, column_stride, row_stride}; }
};

}  // namespace ck_bquant
