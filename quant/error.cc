#include "quant/error.h"

namespace kconv {

void fail(ErrorKind kind, fmt::string_view format, fmt::format_args args) {
  throw Error(kind, fmt::vformat(format, args));
}

void fail_internal(const char* file, int line) {
  throw Error(ErrorKind::kInternal,
              fmt::format("{}:{}: internal error; please report it with the command that you ran",
                          file, line));
}

}  // namespace kconv
