// libFuzzer's way into the target that KCONV_FUZZ_TARGET names.
#include <algorithm>
#include <cstdlib>

#include "quant/bytes.h"
#include "quant/error.h"
#include "tests/fuzz/targets.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace kconv;
  static const FuzzTarget& target =
      *std::ranges::find(fuzz_targets(), KCONV_FUZZ_TARGET, &FuzzTarget::name);
  static const char* const folder = std::getenv("KCONV_FUZZ_SCRATCH");
  if (folder == nullptr) fail_usage("KCONV_FUZZ_SCRATCH: is not set; use tests/fuzz/run");
  target.run(text_of({data, size}), folder);
  return 0;
}
