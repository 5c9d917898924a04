// From the ids of all ranks' experts to the matrices that this rank holds.
#pragma once

#include "ck_bquant/arch/arch.hpp"

namespace ck_bquant::moe {

// ck_bquant/gpu/moe/launches.py mirrors this struct.
struct ExpertMap {
  const void* entries;
  i64 stride, size;

  // Negative for an id outside the map. An `Entry` of void says that there is no map.
  template <class Entry, class Id>
  CK_DEVICE auto local(Id id) const {
    if constexpr (is_same<Entry, void>) {
      return id;
    } else {
      return id >= 0 && id < size ? static_cast<const Entry*>(entries)[id * stride] : Entry(-1);
    }
  }
};

}  // namespace ck_bquant::moe
