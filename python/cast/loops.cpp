#include "loops.hpp"

#include "ck_bquant/numeric/cast.hpp"

namespace ck_bquant::cpu {
namespace {

template <class From>
void widen_run(const void* from, i64 first, int count, float* to) {
  for (int i = 0; i < count; ++i) to[i] = float_for_cast(static_cast<const From*>(from)[first + i]);
}

template <class To, CastRule rule>
void narrow_run(const float* from, i64 first, int count, void* to) {
  for (int i = 0; i < count; ++i) static_cast<To*>(to)[first + i] = cast<To, rule>(from[i]);
}

template <class To>
Narrow narrow_by(std::string_view rule) {
  if constexpr (is_same<To, e8m0>) {
    if (rule == "up") return narrow_run<To, CastRule::up>;
    if (rule == "zero") return narrow_run<To, CastRule::zero>;
  } else {
    if (rule == "nearest") return narrow_run<To, CastRule::nearest>;
    if constexpr (sizeof(To) == 1) {
      if (rule == "saturating") return narrow_run<To, CastRule::saturating>;
    }
  }
  return nullptr;
}

template <class Loop, class Pick>
Loop with_type(std::string_view type, Pick pick) {
  if (type == "fp64") return pick(fp64{});
  if (type == "fp32") return pick(fp32{});
  if (type == "bf16") return pick(bf16{});
  if (type == "fp16") return pick(fp16{});
  if (type == "e4m3") return pick(e4m3{});
  if (type == "e5m2") return pick(e5m2{});
  if (type == "e4m3fnuz") return pick(e4m3fnuz{});
  if (type == "e5m2fnuz") return pick(e5m2fnuz{});
  if (type == "e8m0") return pick(e8m0{});
  return nullptr;
}

}  // namespace

Widen find_widen(std::string_view type) {
  return with_type<Widen>(type, []<class From>(From) -> Widen { return widen_run<From>; });
}

Narrow find_narrow(std::string_view type, std::string_view rule) {
  return with_type<Narrow>(type, [&]<class To>(To) { return narrow_by<To>(rule); });
}

}  // namespace ck_bquant::cpu
