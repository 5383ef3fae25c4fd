#pragma once

#include <string_view>

namespace kconv {

// Prose, dialogue, arithmetic, code and a few languages, written for this project. Users' figures
// and saved bases depend on every byte of it.
extern const std::string_view kBundledText;

}  // namespace kconv
