#include "formats/limits.h"

#include "formats/io/file_system.h"
#include "quant/error.h"

namespace kconv {

void Limit::refuse(std::string_view origin) const {
  fail_input(
      "{}: has more than {} {}, which is the limit; get it again if it is damaged, and "
      "otherwise report it",
      origin, most, counted);
}

std::string read_within(const Limit& limit, const File& file, std::string_view origin) {
  const uint64_t size_bytes = file.status().size_bytes;
  limit.check(size_bytes, origin);
  std::string text(size_bytes, '\0');
  file.read(0, writable_bytes(std::span(text)));
  return text;
}

}  // namespace kconv
