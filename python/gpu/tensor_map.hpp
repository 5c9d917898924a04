// Hopper's tensor maps.
#pragma once

#include <array>
#include <bit>

#include "driver.hpp"

namespace ck_bquant {

// The fields of TensorMap in ck_bquant/gpu/launch.py.
struct TensorMapRecipe {
  int offset, pointer, element_bytes;
  std::array<std::uint64_t, 3> shape;
  std::array<std::uint64_t, 2> pitches;
  std::array<std::uint32_t, 3> box;
  int swizzle;

  void encode(void* map, void* data) const {
    static const driver::Call<void*, int, unsigned, void*, const std::uint64_t*, const std::uint64_t*,
                              const std::uint32_t*, const std::uint32_t*, int, int, int, int>
        encode_tiled{"cuTensorMapEncodeTiled"};
    constexpr int uint64_type = 4, no_interleave = 0, promote_to_256_bytes = 3, fill_with_zeros = 0;
    constexpr std::uint32_t every_element[] = {1, 1, 1};
    // The driver numbers uint8, uint16 and uint32 from 0, and swizzles of 32, 64 and 128 bytes from 1.
    const int type = element_bytes == 8 ? uint64_type : std::countr_zero(unsigned(element_bytes));
    const int swizzle_mode = std::bit_width(unsigned(swizzle) / 32);
    encode_tiled(map, type, 3, data, shape.data(), pitches.data(), box.data(), every_element, no_interleave,
                 swizzle_mode, promote_to_256_bytes, fill_with_zeros);
  }
};

}  // namespace ck_bquant
