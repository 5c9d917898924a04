// Reductions over neighbouring threads. Each of them gets the result, with the same bits.
#pragma once

#include "ck_bquant/arch/arch.hpp"

namespace ck_bquant {

// Of two magnitudes; NaN wins.
struct LargerMagnitude {
  CK_DEVICE float operator()(float a, float b) const {
    return bit_cast<float>(max(bit_cast<u32>(a), bit_cast<u32>(b)));
  }
};

struct Sum {
  template <class T>
  CK_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

// Over each run of `lanes` lanes of a wave.
template <int lanes, class Combine>
CK_DEVICE float reduce_lanes(float value, Combine combine) {
  static_assert(lanes <= arch::wave_size && (lanes & (lanes - 1)) == 0);
  CK_UNROLL
  for (int mask = 1; mask < lanes; mask *= 2)
    value = combine(value, bit_cast<float>(arch::value_of_xor_lane(bit_cast<u32>(value), mask)));
  return value;
}

// Over each run of `threads` threads of a block. `scratch` is shared memory, a float a wave, that nothing else uses.
template <int threads, class Combine>
CK_DEVICE float reduce_threads(float value, Combine combine, float* scratch) {
  if constexpr (threads <= arch::wave_size) {
    return reduce_lanes<threads>(value, combine);
  } else {
    constexpr int waves = threads / arch::wave_size;
    const int wave = arch::thread_index() / arch::wave_size;
    value = reduce_lanes<arch::wave_size>(value, combine);
    if (arch::lane_index() == 0) scratch[wave] = value;
    arch::sync_block();
    const auto partials = view_as<Vector<float, waves>>(scratch + wave / waves * waves);
    value = partials[0];
    CK_UNROLL
    for (int i = 1; i < waves; ++i) value = combine(value, partials[i]);
    return value;
  }
}

// Combines the values of this lane and all before it in its wave.
template <class Combine>
CK_DEVICE int scan_lanes(int value, Combine combine) {
  CK_UNROLL
  for (int distance = 1; distance < arch::wave_size; distance *= 2) {
    const int earlier = arch::value_of_lane(value, max(arch::lane_index() - distance, 0));
    if (arch::lane_index() >= distance) value = combine(earlier, value);
  }
  return value;
}

}  // namespace ck_bquant
