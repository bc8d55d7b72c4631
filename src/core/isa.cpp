#include <cstdlib>
#include <string_view>

#include "core/backend.hpp"
#include "core/config.hpp"
#include "core/text.hpp"
#include "hotloop/core/error.hpp"

namespace hotloop {
namespace {

Isa widest_isa() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return avx512 ? Isa::avx512 : Isa::avx2;
  }
#endif
  return Isa::baseline;
}

Isa wanted_isa() {
  const Isa widest = widest_isa();
  const char* forced = std::getenv("HOTLOOP_ISA");
  if (forced == nullptr || *forced == '\0') {
    for (int isa = static_cast<int>(widest); isa > 0; --isa) {
      if (config::isas[isa]) return static_cast<Isa>(isa);
    }
    return Isa::baseline;
  }
  for (const Isa isa : {Isa::baseline, Isa::avx2, Isa::avx512}) {
    if (std::string_view(forced) != name_of(isa)) continue;
    if (isa <= widest) return isa;
    throw ValueError(
        text("HOTLOOP_ISA is ", forced, ", but this processor stops at ", name_of(widest)));
  }
  throw ValueError(text("HOTLOOP_ISA must be baseline, avx2 or avx512, got '", forced, "'"));
}

Isa choose_isa() {
  const Isa isa = wanted_isa();
  if (config::isas[static_cast<int>(isa)]) return isa;
  throw ValueError(text("this build has no ", name_of(isa),
                        " kernels: HOTLOOP_NATIVE kept it to the widest instruction set of the "
                        "machine that built it"));
}

}  // namespace

Isa chosen_isa() {
  static const Isa isa = choose_isa();
  return isa;
}

const char* name_of(Isa isa) {
  constexpr const char* names[] = {"baseline", "avx2", "avx512"};
  return names[static_cast<int>(isa)];
}

}  // namespace hotloop
