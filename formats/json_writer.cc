#include "formats/json_writer.h"

#include <fmt/format.h>

#include <cmath>

namespace kconv {

JsonWriter JsonWriter::like_python(size_t indent) {
  JsonWriter writer(indent == 0 ? 0 : SIZE_MAX);
  writer.indent_ = indent;
  writer.is_like_python_ = true;
  return writer;
}

void JsonWriter::break_line(size_t level) {
  if (closers_.size() > indented_levels_) return;
  text_ += '\n';
  text_.append(indent_ * level, ' ');
}

void JsonWriter::separate() {
  if (!follows_key_ && !closers_.empty()) {
    if (!is_first_) text_ += is_like_python_ && indent_ == 0 ? ", " : ",";
    break_line(closers_.size());
  }
  follows_key_ = false;
  is_first_ = false;
}

JsonWriter& JsonWriter::token(std::string_view spelling) {
  separate();
  text_ += spelling;
  return *this;
}

JsonWriter& JsonWriter::real(double number) {
  return token(std::isfinite(number) ? fmt::format("{}", number) : "null");
}

JsonWriter& JsonWriter::begin(char opener, char closer) {
  token({&opener, 1});
  closers_ += closer;
  is_first_ = true;
  return *this;
}

JsonWriter& JsonWriter::end() {
  if (!is_first_) break_line(closers_.size() - 1);
  text_ += closers_.back();
  closers_.pop_back();
  is_first_ = false;
  return *this;
}

JsonWriter& JsonWriter::key(std::string_view name) {
  value(name);
  text_ += closers_.size() > indented_levels_ && !is_like_python_ ? ":" : ": ";
  follows_key_ = true;
  return *this;
}

void JsonWriter::add_character(std::string_view character) {
  constexpr std::string_view kEscaped = "\"\\\n\r\t\b\f";
  const auto lead = static_cast<uint8_t>(character.front());
  if (lead >= 0x20 && lead != '"' && lead != '\\' && (lead < 0x7F || !is_like_python_)) {
    text_ += character;
    return;
  }
  if (const size_t which = kEscaped.find(character.front()); which != std::string_view::npos) {
    text_ += {'\\', "\"\\nrtbf"[which]};
    return;
  }
  uint32_t code = character.size() == 1 ? lead : lead & (0x7FU >> character.size());
  for (const char next : character.substr(1)) code = code << 6 | (next & 0x3F);
  if (code > 0xFFFF) {
    text_ += fmt::format("\\u{:04x}", 0xD800 + ((code - 0x10000) >> 10));
    code = 0xDC00 + (code & 0x3FF);
  }
  text_ += fmt::format("\\u{:04x}", code);
}

JsonWriter& JsonWriter::value(std::string_view text) {
  // Paths and generated text need not be UTF-8, but the document must be.
  const bool is_valid = is_utf8(text);
  token("\"");
  for (size_t i = 0; i < text.size();) {
    const auto byte = static_cast<uint8_t>(text[i]);
    const size_t length = byte < 0xC0 ? 1 : 2 + size_t{byte >= 0xE0} + size_t{byte >= 0xF0};
    const std::string_view character = text.substr(i, length);
    if (byte >= 0x80 && !is_valid && !is_utf8(character)) {
      text_ += "\\ufffd";
      ++i;
      continue;
    }
    add_character(character);
    i += length;
  }
  text_ += '"';
  return *this;
}

JsonWriter& JsonWriter::value(std::span<const uint64_t> numbers) {
  begin_array();
  for (const uint64_t number : numbers) value(number);
  return end();
}

JsonWriter& JsonWriter::value(std::span<const std::string> texts) {
  begin_array();
  for (const std::string& text : texts) value(text);
  return end();
}

JsonWriter& JsonWriter::value(const Json& json) {
  if (json.is_null()) return token("null");
  if (json.is_string()) return value(json.text());
  if (!json.is_array() && !json.is_object()) return token(json.text());
  json.is_array() ? begin_array() : begin_object();
  for (size_t i = 0; i < json.items().size(); ++i) {
    if (json.is_object()) key(json.keys()[i]);
    value(json.items()[i]);
  }
  return end();
}

std::string JsonWriter::finish() {
  while (!closers_.empty()) end();
  return std::move(text_);
}

}  // namespace kconv
