// Compares the kernels' four fp8 formats with AMD's own conversions: all 256 values, and the floats around each tie.
#include <hip/hip_runtime.h>
// It needs the runtime's header first.
#include <hip/hip_fp8.h>

#include <cmath>
#include <cstdio>

#include "formats.h"

template <class Ours, class Theirs>
bool agree(const char* name) {
  auto widen = [](unsigned bits) {
    float lanes[8];
    return Ours::widen(bits, lanes), lanes[0];
  };
  bool ok = true;
  for (unsigned bits = 0; bits < 256; bits++) {
    Theirs theirs;
    theirs.__x = bits;
    float value = widen(bits), expected = float(theirs);
    bool is_same = value == expected && std::signbit(value) == std::signbit(expected);
    if (!is_same && !(std::isnan(value) && std::isnan(expected))) {
      ok = false, printf("%s: %#x is %a, not %a\n", name, bits, value, expected);
    }
    float tie = (value + widen((bits + 1) % 256)) / 2;
    for (float input : {value, tie, std::nextafter(tie, 0.f), std::nextafter(tie, 2 * tie), 4 * value, value / 64}) {
      // oxccl has its own rule for these: one NaN, and infinities saturate.
      if (!std::isfinite(input)) continue;
      float lanes[8] = {input};
      unsigned narrowed = Ours::narrow(lanes) & 0xff, wanted = Theirs(input).__x;
      if (narrowed != wanted) ok = false, printf("%s: %a gives %#x, not %#x\n", name, input, narrowed, wanted);
    }
  }
  return ok;
}

int main() {
  using oxccl::SmallFloat;
  int agreeing = agree<SmallFloat<4, 3>, __hip_fp8_e4m3>("e4m3") + agree<SmallFloat<5, 2>, __hip_fp8_e5m2>("e5m2") +
                 agree<SmallFloat<4, 3, true>, __hip_fp8_e4m3_fnuz>("e4m3fnuz") +
                 agree<SmallFloat<5, 2, true>, __hip_fp8_e5m2_fnuz>("e5m2fnuz");
  printf("%d formats agree\n", agreeing);
}
