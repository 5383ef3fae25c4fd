#pragma once

#include <string_view>
#include <vector>

namespace kconv {

// Kimi's tokenizer encodes a text in parts: it cuts after every 400,000 characters, and within
// each part after every 25,000 of a run that is all white space or has none.
std::vector<std::string_view> cut_long_runs(std::string_view text);

}  // namespace kconv
