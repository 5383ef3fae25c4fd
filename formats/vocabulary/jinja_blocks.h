#pragma once

#include <string_view>

namespace kconv {

// Whether a Jinja template ends inside a tag, a comment or a block such as "for". Jinja refuses
// such a text, and a template that was cut short nearly always is one.
bool ends_unclosed(std::string_view text);

}  // namespace kconv
