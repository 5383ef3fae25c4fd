#include "convert/recipes/recipe_file.h"

#include <fmt/format.h>

#include <cctype>
#include <map>
#include <set>

#include "convert/recipes/roles.h"

namespace kconv {
namespace {

// For PCRE2 and ECMAScript alike, and with no space or "=".
std::string as_pattern(std::string_view text) {
  std::string pattern;
  for (const char c : text) {
    const auto byte = static_cast<uint8_t>(c);
    if (std::isalnum(byte) != 0 || c == '_' || byte >= 0x80) {
      pattern += c;
    } else {
      pattern += c == '.' ? "\\." : fmt::format("\\x{:02x}", byte);
    }
  }
  return pattern;
}

std::string any_of_layers(const std::set<uint64_t>& layers) {
  std::string list;
  for (const uint64_t layer : layers) list += fmt::format("{}{}", list.empty() ? "" : "|", layer);
  return layers.size() == 1 ? list : "(" + list + ")";
}

}  // namespace

std::vector<std::string> rules_for(std::span<const Section* const> sections) {
  std::vector<std::string> rules;
  std::map<std::pair<std::string_view, std::string_view>, std::set<uint64_t>> layers;
  for (const Section* section : sections) {
    const LayerName name(section->name);
    if (name.layer && section->name == fmt::format("blk.{}.{}", *name.layer, name.rest)) {
      layers[{name.rest, section->codec->name}].insert(*name.layer);
    } else {
      rules.push_back(fmt::format("^{}$={}", as_pattern(section->name), section->codec->name));
    }
  }
  for (const auto& [key, numbers] : layers) {
    rules.push_back(fmt::format("^blk\\.{}\\.{}$={}", any_of_layers(numbers), as_pattern(key.first),
                                key.second));
  }
  return rules;
}

std::string recipe_text(const Plan& plan) {
  std::vector<const Section*> sections;
  for (const Section& section : plan.sections) {
    if (section.has_choice) sections.push_back(&section);
  }
  std::string text;
  for (const std::string& rule : rules_for(sections)) text += rule + '\n';
  return text;
}

}  // namespace kconv
