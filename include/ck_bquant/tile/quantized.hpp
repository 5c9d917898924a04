// The type of a quantized operand, and the way to its scales.
#pragma once

#include "ck_bquant/numeric/packed.hpp"
#include "ck_bquant/tile/tensor_view.hpp"

namespace ck_bquant {

// A block size that no index reaches. Any tile divides it.
inline constexpr int whole_axis = 0;

struct Block {
  int k, n;
};

CK_HOST_DEVICE constexpr int block_index_of(int index, int block_size) {
  return block_size == whole_axis ? 0 : int(u32(index) / u32(block_size));
}

template <class ElementType, Block block_shape, class ScaleType, bool with_zeros = false>
struct Quantized {
  using Element = ElementType;
  using Scale = ScaleType;
  static constexpr Block block = block_shape;
  static constexpr bool has_zeros = with_zeros;

  // The longest run of K, within aligned tiles of `tile_k`, that has one scale.
  static constexpr int scale_run(int tile_k) { return gcd(tile_k, block.k); }
};

// A block's scale and zero as they were loaded. Converting them later leaves the load in flight until then.
template <class B>
struct StoredScale {
  typename B::Scale scale;
  u8 zero;

  CK_DEVICE BlockScale<B::has_zeros> widened() const {
    if constexpr (B::has_zeros) {
      return {widen(scale), zero};
    } else {
      return {widen(scale)};
    }
  }
};

// The scales along one row of an operand with `rows` x `k` elements.
template <class B>
class ScaleRow {
 public:
  ScaleRow() = default;

  // A row past the end is never stored, so it borrows the last row's scales.
  CK_DEVICE ScaleRow(const TensorView& scales, const TensorView& zeros, int row, int rows)
      : block_row(block_index_of(min(row, rows - 1), B::block.n)),
        first_scale(scales.at<const typename B::Scale>(block_row, 0)),
        first_zero(B::has_zeros ? zeros.at<const u8>(block_row, 0) : nullptr),
        scale_stride(scales.column_stride),
        zero_stride(zeros.column_stride) {}

  // Past the end of K the scale is finite, as it multiplies the zeros that pad A.
  CK_DEVICE StoredScale<B> load(int k, int k_end) const {
    StoredScale<B> stored{};
    if (k < k_end) {
      stored.scale = first_scale[block_index_of(k, B::block.k) * scale_stride];
      if constexpr (B::has_zeros) stored.zero = first_zero[block_index_of(k, B::block.k) * zero_stride];
    }
    return stored;
  }

  CK_DEVICE void prefetch(int k, int k_end) const {
    if (k >= k_end) return;
    arch::prefetch_to_l2(first_scale + block_index_of(k, B::block.k) * scale_stride);
    if constexpr (B::has_zeros) arch::prefetch_to_l2(first_zero + block_index_of(k, B::block.k) * zero_stride);
  }

 private:
  int block_row;
  const typename B::Scale* first_scale;
  const u8* first_zero;
  i64 scale_stride, zero_stride;
};

}  // namespace ck_bquant
