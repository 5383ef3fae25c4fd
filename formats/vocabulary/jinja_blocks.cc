#include "formats/vocabulary/jinja_blocks.h"

#include <algorithm>
#include <array>
#include <optional>

namespace kconv {
namespace {

// "generation" is transformers' own.
constexpr std::array<std::string_view, 11> kBlockStatements{
    "autoescape", "block", "call", "filter", "for", "generation",
    "if",         "macro", "raw",  "set",    "with"};

struct JinjaTag {
  size_t size = 0;       // up to and with its closing mark
  bool assigns = false;  // it has a "=" outside any brackets
};

// `text` follows the opening mark. Empty if it ends first.
std::optional<JinjaTag> scan_tag(std::string_view text, std::string_view closing_mark) {
  JinjaTag tag;
  char quote = 0;
  int depth = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (quote != 0) {
      if (c == '\\') ++at;
      if (c == quote) quote = 0;
    } else if (depth <= 0 && text.substr(at).starts_with(closing_mark)) {
      tag.size = at + closing_mark.size();
      return tag;
    } else if (c == '"' || c == '\'') {
      quote = c;
    } else if (c == '(' || c == '[' || c == '{') {
      ++depth;
    } else if (c == ')' || c == ']' || c == '}') {
      --depth;
    } else if (c == '=' && depth == 0) {
      tag.assigns = true;
    }
  }
  return std::nullopt;
}

std::string_view statement_name(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of("-+ \t\r\n"), text.size()));
  return text.substr(0, text.find_first_not_of("abcdefghijklmnopqrstuvwxyz"));
}

}  // namespace

bool ends_unclosed(std::string_view text) {
  int open_blocks = 0;
  bool is_raw = false;
  for (size_t at = 0; (at = text.find('{', at)) < text.size() - 1;) {
    const char kind = text[++at];
    const std::string_view rest = text.substr(at + 1);
    const std::string_view name = kind == '%' ? statement_name(rest) : "";
    if (is_raw && name != "endraw") continue;
    if (kind == '#') {
      at = text.find("#}", at + 1);
      if (at == std::string_view::npos) return true;
    } else if (kind == '{' || kind == '%') {
      const std::optional<JinjaTag> tag = scan_tag(rest, kind == '{' ? "}}" : "%}");
      if (!tag) return true;
      at += 1 + tag->size;
      is_raw = name == "raw";
      const bool is_end = name.starts_with("end");
      if (std::ranges::count(kBlockStatements, is_end ? name.substr(3) : name) != 0 &&
          !(name == "set" && tag->assigns)) {
        open_blocks += is_end ? -1 : 1;
      }
    }
  }
  return open_blocks > 0;
}

}  // namespace kconv
