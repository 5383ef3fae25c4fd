#pragma once

#include <string>

namespace kconv {

// The UTF-8 text of a file or a pipe, without any byte-order mark. Anything else is an input error.
std::string read_text_file(const std::string& path);

}  // namespace kconv
