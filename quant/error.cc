#include "quant/error.h"

namespace kconv {

void fail(ErrorKind kind, std::string_view text) {
  // A name from a file may hold a NUL, where what() would end.
  std::string message;
  for (const char c : text) {
    message += c == '\0' ? std::string_view("\\x00") : std::string_view(&c, 1);
  }
  throw Error(kind, message);
}

void fail_internal(const char* file, int line) {
  throw Error(ErrorKind::kInternal,
              fmt::format("{}:{}: internal error; please report it with the command that you ran",
                          file, line));
}

}  // namespace kconv
