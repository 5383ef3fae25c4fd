// For tensor names and messages.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace kconv {

bool contains(std::string_view name, std::string_view part);
// `name` without `ending`, or empty if it has another.
std::string stem_of(const std::string& name, std::string_view ending);
// "1 tensor", "2 tensors".
std::string count_of(uint64_t count, std::string_view noun);

}  // namespace kconv
