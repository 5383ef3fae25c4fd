#pragma once

#include <string>
#include <string_view>

namespace kconv {

// Quoted, if a shell would not take it for one plain word.
std::string shell_word(std::string_view text);

}  // namespace kconv
