// Rounds blocks within rows to int8, to the same bits as ck_bquant/tensor_ops/encoding.py.
#pragma once

#include "ck_bquant/cpu/dense.hpp"
#include "ck_bquant/cpu/threads.hpp"

namespace ck_bquant::cpu {

template <class Isa>
class Int8Quantizer {
 public:
  static void run(const Rounding& job, const Team& team) {
    const i64 rows_per_task = ceil_div(values_per_task, job.k), count = ceil_div(job.m, rows_per_task);
    const Team few{int(min<i64>(team.size, count)), team.borrows_openmp};
    Tasks tasks(count, few.size);
    few.run([&](int member) {
      tasks.work(member, [&](i64 task) {
        Dense<Isa>::visit_activation(job.scale_dtype, [&]<class Scale>(Scale) {
          for (i64 row = task * rows_per_task; row < min((task + 1) * rows_per_task, job.m); ++row) {
            round_row<Scale>(job, row);
          }
        });
      });
    });
  }

 private:
  static constexpr i64 values_per_task = 1 << 15;
  static constexpr int piece = 1024, most_blocks = 32;

  // Several blocks go through each step together, so that choosing their scales vectorizes.
  template <class Scale>
  static void round_row(const Rounding& job, i64 row) {
    const i64 size = job.block_k, blocks = ceil_div(job.k, size),
              together = min<i64>(ceil_div<i64>(piece, size), most_blocks);
    Scale* scales = reinterpret_cast<Scale*>(job.scales) + row * blocks;
    for (i64 first = 0; first < blocks; first += together) {
      const int count = min(together, blocks - first);
      const auto for_each_piece = [&](auto visit) {
        for (int block = 0; block < count; ++block) {
          const i64 begin = (first + block) * size, end = min(begin + size, job.k);
          for (i64 k = begin; k < end; k += piece) {
            alignas(64) float values[piece];
            const int length = min<i64>(piece, end - k);
            Dense<Isa>::read(job.x, row, k, length, values);
            visit(block, k, length, values);
          }
        }
      };

      u32 largest[most_blocks] = {};
      for_each_piece([&](int block, i64, int length, const float* values) {
        u32 own = largest[block];
        for (int i = 0; i < length; ++i) own = max(own, bit_cast<u32>(values[i]) & 0x7fffffff);
        largest[block] = own;
      });
      if (!job.has_scales) {
        for (int block = 0; block < count; ++block)
          scales[first + block] = covering<Scale>(bit_cast<float>(largest[block]));
      }
      for (int block = 0; block < count; ++block) {
        if (largest[block] >= fp32_infinity_bits) scales[first + block] = not_a_number<Scale>();
      }
      for_each_piece([&](int block, i64 k, int length, const float* values) {
        encode(values, length, to_float(scales[first + block]), job.codes + row * job.k + k);
      });
    }
  }

  template <class Scale>
  static CK_CPU_INLINE Scale covering(float magnitude) {
    using Bits = conditional<is_same<Scale, fp32>, u32, u16>;
    double ideal = magnitude == 0 ? 1 : magnitude / 127.;
    if constexpr (!is_same<Scale, fp32>) ideal = min<double>(ideal, to_float(Scale{Scale::largest_code}));
    const Scale nearest = from_float<Scale>(float(ideal));
    return bit_cast<Scale>(Bits(bit_cast<Bits>(nearest) + (to_float(nearest) < ideal * (1 - 0x1p-23))));
  }

  template <class Scale>
  static Scale not_a_number() {
    if constexpr (is_same<Scale, fp32>) {
      return bit_cast<float>(fp32_nan_bits);
    } else {
      return {is_same<Scale, bf16> ? 0x7fc0 : 0x7e00};
    }
  }

  // Under a scale of 0 or NaN, every code is 0.
  static CK_CPU_INLINE void encode(const float* values, int count, float scale, u8* __restrict codes) {
    const float divisor = scale == 0 || scale != scale ? bit_cast<float>(fp32_infinity_bits) : scale;
    for (int i = 0; i < count; ++i) {
      const float steps = values[i] / divisor, clamped = steps < -128 ? -128 : steps > 127 ? 127 : steps;
      // The sum has no bits for a fraction, and its lowest byte is the code.
      codes[i] = bit_cast<u32>((steps == steps ? clamped : 0) + 0x1.8p23f);
    }
  }
};

}  // namespace ck_bquant::cpu
