// Numbers as people type and read them. Text that does not parse is a usage error.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace kconv {

uint64_t parse_count(std::string_view text, uint64_t largest = UINT64_MAX);
// -1 and 0 both give 0, which stands for every core.
size_t parse_threads(std::string_view text);
// Finite and not negative.
double parse_real(std::string_view text);
// Plain bytes, or K, M, G or T: powers of 1000 alone or with "B", and of 1024 with "iB".
uint64_t parse_size(std::string_view text);

// "1.53 GB"
std::string format_size(uint64_t bytes);
// "1,026,408"
std::string format_count(uint64_t count);
// "3 files"
std::string format_plural(uint64_t count, std::string_view noun);
// "4.2 s", "3 min 05 s", "2 h 10 min"
std::string format_duration(double seconds);

}  // namespace kconv
