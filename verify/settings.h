// A GGUF's keys as an engine takes them, so that two spellings of one model are equal.
#pragma once

#include <map>

#include "formats/gguf_metadata.h"

namespace kconv {

// A key's value, whatever its width. A scalar is a list of one.
struct Setting {
  std::vector<double> numbers;
  std::vector<std::string_view> texts;

  size_t size() const { return numbers.size() + texts.size(); }
};

// By the key's whole name.
using Settings = std::map<std::string, Setting, std::less<>>;

// llama.cpp's defaults differ by architecture, and are known for those that kconv makes.
bool has_known_defaults(const GgufMetadata& metadata);

// Absent keys have llama.cpp's defaults where those are known, and keys that no engine acts on are
// left out. The result refers to `metadata`.
Settings settings_of(const GgufMetadata& metadata);
// The key as it is stored, in any type of number.
double number_in(const GgufMetadata& metadata, std::string_view key, double absent);

}  // namespace kconv
