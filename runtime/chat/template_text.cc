#include "runtime/chat/template_text.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "formats/vocabulary/plain_text.h"
#include "runtime/chat/conversation.h"
#include "runtime/tokenizer/pattern.h"

namespace kconv {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

// Those for which str.isspace() holds.
constexpr std::array<std::string_view, 29> kSpaces{
    "\t",     "\n",     "\v",     "\f",     "\r",     "\x1C",   "\x1D",   "\x1E",
    "\x1F",   " ",      "\u0085", "\u00A0", "\u1680", "\u2000", "\u2001", "\u2002",
    "\u2003", "\u2004", "\u2005", "\u2006", "\u2007", "\u2008", "\u2009", "\u200A",
    "\u2028", "\u2029", "\u202F", "\u205F", "\u3000"};

// Takes the escape that `code` starts with, and gives its character. Jinja's are Python's.
std::string take_escape(std::string_view& code) {
  constexpr std::string_view kLetters = "\\'\"abfnrtv";
  constexpr std::string_view kCharacters = "\\'\"\a\b\f\n\r\t\v";
  const char letter = code.size() > 1 ? code[1] : ' ';
  if (const size_t known = kLetters.find(letter); known != kNowhere) {
    code.remove_prefix(2);
    return {kCharacters[known]};
  }
  const size_t place = std::string_view("xuU").find(letter);
  const std::string_view digits = place == kNowhere ? "" : code.substr(2, size_t{2} << place);
  uint32_t point = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), point, 16);
  if (letter == '\n' || error != std::errc() || end != digits.end()) {
    code.remove_prefix(letter == '\n' ? 2 : 1);
    return letter == '\n' ? "" : "\\";
  }
  code.remove_prefix(2 + digits.size());
  std::array<utf8proc_uint8_t, 4> bytes{};
  const auto size = utf8proc_encode_char(static_cast<utf8proc_int32_t>(point), bytes.data());
  return {bytes.begin(), bytes.begin() + size};
}

std::string unescape(std::string_view code) {
  std::string text;
  for (size_t at = 0; (at = code.find('\\')) != kNowhere;) {
    text += code.substr(0, at);
    code.remove_prefix(at);
    text += take_escape(code);
  }
  return text.append(code);
}

// Whether it has a tag, or a quote next to an operator that joins strings.
bool has_code(std::string_view text) {
  for (size_t at = 0; (at = text.find_first_of("+~", at)) != kNowhere; ++at) {
    const std::string_view before = trim(text.substr(0, at));
    if (before.ends_with('\'') || before.ends_with('"')) return true;
  }
  return std::ranges::any_of(std::array{"{{", "}}", "{%", "%}"},
                             [&](const char* tag) { return text.find(tag) != kNowhere; });
}

bool names_option(std::string_view code) {
  return std::ranges::any_of(std::array{"tool", "effort", "response_format"},
                             [&](const char* name) { return code.find(name) != kNowhere; });
}

// The comments, statements and expressions, and the text between them.
std::vector<std::string_view> tags_and_text(std::string_view source) {
  std::vector<std::string_view> parts;
  Pattern(R"((?s)\{#.*?#\}|\{%.*?%\}|\{\{.*?\}\})").split(source, parts);
  return parts;
}

}  // namespace

std::vector<std::string> find_prose(std::string_view source) {
  const Pattern keyword(R"(^\{%[-+]?\s*\K\w+)");
  const Pattern literal(R"re((?s)"(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+')re");
  // Three words or, since many scripts have no spaces, four letters beyond ASCII.
  const Pattern words(R"(\p{L}++(?:,? \p{L}++){2}|(?:[^\P{L}A-Za-z]\p{M}*+){4})");
  std::vector<std::string> found;
  std::vector<bool> needs_option{false};  // for each open block
  for (const std::string_view part : tags_and_text(source)) {
    const std::vector<std::string_view> keywords = keyword.matches(part);
    const std::string_view statement = keywords.empty() ? "" : keywords.front();
    if (needs_option.size() > 1 && has_word("elif else endif endfor endmacro", statement)) {
      needs_option.pop_back();
    }
    if (has_word("elif else if for macro", statement)) {
      needs_option.push_back(needs_option.back() || names_option(part));
    }
    const bool sets_text = statement == "set" && !names_option(part.substr(0, part.find('=')));
    if (needs_option.back() || (!statement.empty() && !sets_text) || part.starts_with("{#") ||
        part.find("raise_exception") != kNowhere) {
      continue;
    }
    const bool is_code = sets_text || part.starts_with("{{");
    for (const std::string_view written : is_code ? literal.matches(part) : std::vector{part}) {
      const std::string text = is_code ? unescape(written) : std::string(written);
      const std::vector<std::string_view> runs = words.matches(text);
      if (!runs.empty()) found.emplace_back(runs.front());
    }
  }
  return found;
}

std::optional<std::string> find_literal(std::string_view source, std::string_view start,
                                        std::string_view end) {
  // Outside the tags, a backslash is itself. Jinja reads CRLF as a line break everywhere.
  const std::string lines = with_plain_line_ends(source);
  std::string text;
  for (const std::string_view part : tags_and_text(lines)) {
    text += part.starts_with("{{") || part.starts_with("{%") ? unescape(part) : std::string(part);
  }
  for (size_t at = 0; (at = text.find(start, at)) != kNowhere;) {
    at += start.size();
    const size_t stop = text.find(end, at);
    if (stop == kNowhere) break;
    std::string literal = text.substr(at, stop - at);
    if (!has_code(literal)) return literal;
  }
  return std::nullopt;
}

std::string bos_in(std::string_view source, std::string_view usual) {
  return find_literal(source, "{% set bos_token = \"", "\" %}").value_or(std::string(usual));
}

std::string_view trim(std::string_view text) {
  for (size_t size = kNowhere; size != text.size();) {
    size = text.size();
    for (const std::string_view space : kSpaces) {
      if (text.starts_with(space)) text.remove_prefix(space.size());
      if (text.ends_with(space)) text.remove_suffix(space.size());
    }
  }
  return text;
}

std::string_view without_reasoning(std::string_view reply) {
  const size_t end = reply.rfind(kThinkEnd);
  return end == kNowhere ? reply : reply.substr(end + kThinkEnd.size());
}

}  // namespace kconv
