// How an element's codes lie in bytes and words. Loaders ask this, and never for the width of a code.
#pragma once

#include "ck_bquant/numeric/types.hpp"

namespace ck_bquant {

struct Packing {
  int bits;
  bool high_nibble_first;

  CK_HOST_DEVICE constexpr bool shares_bytes() const { return bits < 8; }
  CK_HOST_DEVICE constexpr int per_byte() const { return 8 / bits; }
  CK_HOST_DEVICE constexpr int per_word() const { return 32 / bits; }

  // Of a word whose first code is in its lowest bits.
  CK_HOST_DEVICE constexpr u32 mask_of(int index) const { return ((1u << bits) - 1) << index * bits; }
  CK_HOST_DEVICE constexpr u8 code_in(u32 word, int index) const { return (word & mask_of(index)) >> index * bits; }
};

template <class Element>
inline constexpr Packing packing_of{Element::bits, Element::high_nibble_first};
template <class Element>
inline constexpr bool shares_bytes = packing_of<Element>.shares_bytes();
template <class Element>
inline constexpr int codes_per_byte = packing_of<Element>.per_byte();

// Integers whose codes stand for themselves less a zero, and the zero that they have without `zeros`.
template <class Element>
inline constexpr bool takes_zeros = requires { Element::default_zero; };
template <class Element>
inline constexpr u32 default_zero_of = [] {
  if constexpr (takes_zeros<Element>) return Element::default_zero;
  return 0;
}();

// Codes are decoded from fields, which are nibbles or bytes. Narrower ones are stored squeezed, at their true size.
template <class Element>
using FieldOf = OffsetInteger<Element::bits <= 4 ? 4 : 8>;
template <class Element>
inline constexpr bool is_squeezed = Element::bits != FieldOf<Element>::bits;

// 32 codes take `bits` words when squeezed, and this many as fields.
template <class Element>
inline constexpr int field_words = FieldOf<Element>::bits;

// The lowest `count` bits of each field of a word.
template <class Element>
CK_HOST_DEVICE constexpr u32 low_bits_of_fields(int count = Element::bits) {
  return ((1u << count) - 1) * (0xffffffff / ((1u << FieldOf<Element>::bits) - 1));
}

// Word `index` of the fields of 32 codes, from the words `at(0)` to `at(bits - 1)` that
// ck_bquant/formats/bit_packing.py has squeezed them into. A field's bits above its code may hold anything. `at` may
// also give vectors of words.
template <class Element, class At>
CK_HOST_DEVICE auto unsqueezed(At at, int index) {
  constexpr int bits = Element::bits, spare = FieldOf<Element>::bits - bits;
  static_assert(spare > 0);
  // It has no branch, as `index` may differ from lane to lane.
  const bool is_stored = index < bits;
  const u32 first = is_stored ? 0 : (index - bits) * bits;
  const int start = is_stored ? index : first / spare;
  auto word = at(start) >> (is_stored ? 0 : bits + first % spare);
  CK_UNROLL
  for (int more = 1; more < ceil_div(bits, spare) + 1; ++more) {
    const int filled = more * spare - first % spare;
    const bool has_more = !is_stored && filled < bits;
    const u32 kept = has_more ? low_bits_of_fields<Element>(filled) : ~0u;
    word = (word & kept) | (at(start + has_more * more) >> (has_more ? bits - filled : 0) & ~kept);
  }
  return word;
}

// Eight plain codes, from the lowest bits of `stream` on, as fields.
template <class Element>
CK_HOST_DEVICE constexpr u64 fields_of_stream(u64 stream) {
  constexpr int bits = Element::bits, width = FieldOf<Element>::bits;
  // The upper half of each run of codes moves to its place, in runs of eight, four and two.
  CK_UNROLL
  for (int half = 4; half > 0; half /= 2) {
    const u64 starts = half == 4 ? 1 : (~0ull >> (64 - 8 * width)) / ((1ull << 2 * half * width) - 1);
    const u64 lower = ((1ull << half * bits) - 1) * starts;
    stream = (stream & lower) | (stream >> half * bits & lower) << half * width;
  }
  return stream;
}

// The inverse of fields_of_stream(), for fields that hold nothing but their codes. `Bits` holds all eight.
template <class Element, class Bits>
CK_HOST_DEVICE constexpr Bits stream_of_fields(Bits fields) {
  constexpr int bits = Element::bits, width = FieldOf<Element>::bits;
  CK_UNROLL
  for (int half = 1; half < 8; half *= 2) {
    const Bits starts = half == 4 ? 1 : ~Bits() / ((Bits(1) << 2 * half * width) - 1);
    const Bits lower = ((Bits(1) << half * bits) - 1) * starts;
    fields = (fields & lower) | (fields >> half * (width - bits) & lower << half * bits);
  }
  return fields;
}

// For a count that fills whole bytes.
template <class Element>
CK_HOST_DEVICE constexpr int bytes_of(int count) {
  return count * Element::bits / 8;
}

}  // namespace ck_bquant
