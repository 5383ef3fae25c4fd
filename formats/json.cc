#include "formats/json.h"

#include <simdjson.h>

#include <algorithm>
#include <utility>

#include "formats/io/input_file.h"
#include "formats/limits.h"
#include "formats/parse_number.h"
#include "formats/text_decoder.h"
#include "quant/error.h"

namespace kconv {
namespace {

namespace ondemand = simdjson::ondemand;

// Comes before simdjson, whose index takes four bytes for each value and each mark between them.
void check_value_count(std::string_view text, const Limit& limit, const std::string& origin) {
  if (text.size() <= limit.most) return;
  uint64_t values = 0;
  uint64_t marks = 0;
  bool is_in_scalar = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const bool was_in_scalar = std::exchange(is_in_scalar, false);
    const char c = text[at];
    if (c == '"') {
      for (++at; at < text.size() && text[at] != '"'; ++at) at += text[at] == '\\' ? 1 : 0;
      ++values;
    } else if (c == '{' || c == '[') {
      ++values;
    } else if (c == '}' || c == ']' || c == ',' || c == ':') {
      ++marks;
    } else if (static_cast<uint8_t>(c) > ' ') {
      is_in_scalar = true;
      values += was_in_scalar ? 0 : 1;
    }
  }
  limit.check(std::max(values, marks / 2), origin);
}

// Builds one tree, of at most as many values as the limit allows.
class TreeBuilder {
 public:
  TreeBuilder(const Limit& limit, const std::string& origin) : limit_(limit), origin_(origin) {}

  // Scalars are taken from their raw tokens: simdjson's own reading refuses Python's extensions.
  Json convert(ondemand::value value, uint64_t depth) {
    kJsonDepthLimit.check(depth, origin_);
    limit_.check(++count_, origin_);
    std::string_view token = value.raw_json_token();
    token = token.substr(0, token.find_last_not_of(" \t\r\n") + 1);
    kStringLimit.check(token.size(), origin_);
    if (token.starts_with('{')) {
      Json object(Json::Kind::kObject, "");
      for (ondemand::field field : value.get_object()) {
        const std::string_view key = field.unescaped_key();
        object.append(key, convert(field.value(), depth + 1));
      }
      return object;
    }
    if (token.starts_with('[')) {
      Json array(Json::Kind::kArray, "");
      for (const ondemand::value item : value.get_array()) array.append(convert(item, depth + 1));
      return array;
    }
    if (token.starts_with('"')) {
      return {Json::Kind::kString, std::string(value.get_string().value())};
    }
    if (token == "null") return {};
    if (token == "true" || token == "false") return {Json::Kind::kBool, std::string(token)};
    if (!parse_number<double>(token)) throw simdjson::simdjson_error(simdjson::TAPE_ERROR);
    return {Json::Kind::kNumber, std::string(token)};
  }

 private:
  const Limit& limit_;
  const std::string& origin_;
  uint64_t count_ = 0;
};

// simdjson gives no place for a fault in a string. No string spans lines, so each is tried alone.
const char* find_broken_string(std::string_view text) {
  ondemand::parser parser;
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find('\n'));
    const simdjson::error_code error =
        parser.iterate(line.data(), line.size(), line.size() + simdjson::SIMDJSON_PADDING).error();
    if (error == simdjson::UNCLOSED_STRING || error == simdjson::UNESCAPED_CHARS) break;
    text.remove_prefix(std::min(line.size() + 1, text.size()));
  }
  return text.data();
}

// Calls `read` on the document in a file's `bytes`, which must be an object or an array.
template <class Read>
void read_document(std::string_view bytes, Json::Kind kind, const Limit& limit,
                   const std::string& origin, Read read) {
  const bool is_array = kind == Json::Kind::kArray;
  const std::string complaint = origin + ": is not a valid JSON " + (is_array ? "array" : "object");
  std::string text;
  text.reserve(bytes.size() + simdjson::SIMDJSON_PADDING);
  TextDecoder(complaint).decode(bytes, true, text);
  text.reserve(text.size() + simdjson::SIMDJSON_PADDING);
  check_value_count(text, limit, origin);

  const char* end = text.data() + (text.find_last_not_of(" \t\n") + 1);
  const auto refuse = [&](const char* place, std::string_view cause) {
    fail_input("{}: line {}: {}; correct it or download it again", complaint,
               1 + std::count(text.c_str(), std::min(place, end), '\n'),
               cause.substr(0, cause.find_last_not_of('.') + 1));
  };
  ondemand::parser parser;
  ondemand::document document;
  if (const simdjson::error_code error = parser.iterate(text, text.capacity()).get(document)) {
    if (error == simdjson::MEMALLOC) throw std::bad_alloc();
    refuse(find_broken_string(text), simdjson::error_message(error));
  }
  const auto place = [&] {
    const simdjson::simdjson_result<const char*> location = document.current_location();
    return location.error() == simdjson::SUCCESS ? location.value_unsafe() : end;
  };
  try {
    read(document);
  } catch (const simdjson::simdjson_error& error) {
    if (error.error() == simdjson::INCORRECT_TYPE) {
      refuse(place(), is_array ? "\"[\" was expected" : "\"{\" was expected");
    }
    refuse(error.error() == simdjson::INCOMPLETE_ARRAY_OR_OBJECT ? end : place(), error.what());
  }
  if (place() != end) refuse(place(), "text follows its end");
}

// Calls `use` on each field of the object that they must hold.
template <class Use>
void for_each_field(std::string_view bytes, const Limit& limit, const std::string& origin,
                    Use use) {
  read_document(bytes, Json::Kind::kObject, limit, origin, [&](ondemand::document& document) {
    for (ondemand::field field : document.get_object()) {
      const std::string_view key = field.unescaped_key();
      use(key, field.value());
    }
  });
}

}  // namespace

Json Json::parse(std::string_view text, const std::string& origin) {
  Json object(Kind::kObject, "");
  TreeBuilder builder(kJsonTreeLimit, origin);
  for_each_field(text, kJsonTreeLimit, origin, [&](std::string_view key, ondemand::value value) {
    object.append(key, builder.convert(value, 1));
  });
  return object;
}

void Json::parse_members(std::string_view text, const std::string& origin, std::string_view within,
                         const Visitor& visit) {
  const auto visit_entry = [&](std::string_view key, ondemand::value value, uint64_t depth) {
    kNameLimit.check(key.size(), origin);
    visit(key, TreeBuilder(kJsonEntryLimit, origin).convert(value, depth));
  };
  for_each_field(text, kJsonTableLimit, origin, [&](std::string_view key, ondemand::value value) {
    if (within.empty()) {
      visit_entry(key, value, 1);
    } else if (key == within) {
      for (ondemand::field field : value.get_object()) {
        const std::string_view inner_key = field.unescaped_key();
        visit_entry(inner_key, field.value(), 2);
      }
    }
  });
}

std::optional<bool> Json::boolean() const {
  return kind_ == Kind::kBool ? std::optional(text_ == "true") : std::nullopt;
}

std::optional<uint64_t> Json::count() const {
  return kind_ == Kind::kNumber ? parse_number<uint64_t>(text_) : std::nullopt;
}

std::optional<double> Json::number() const {
  return kind_ == Kind::kNumber ? parse_number<double>(text_) : std::nullopt;
}

const Json& Json::operator[](std::string_view key) const {
  static const Json null;
  for (size_t i = keys_.size(); i-- > 0;) {
    if (keys_[i] == key) return items_[i];
  }
  return null;
}

void Json::append(Json item) { items_.push_back(std::move(item)); }

void Json::append(std::string_view key, Json value) {
  keys_.emplace_back(key);
  append(std::move(value));
}

Json* Json::find(std::string_view key) {
  for (size_t i = keys_.size(); i-- > 0;) {
    if (keys_[i] == key) return &items_[i];
  }
  return nullptr;
}

void Json::erase(std::string_view key) {
  for (auto i = std::ssize(keys_); i-- > 0;) {
    if (keys_[i] != key) continue;
    keys_.erase(keys_.begin() + i);
    items_.erase(items_.begin() + i);
  }
}

Json read_json(const Limit& limit, const InputFile& input) {
  return Json::parse(read_within(limit, *input.file, input.path), input.path);
}

void expect_json_object(const Limit& limit, const InputFile& input) {
  for_each_field(read_within(limit, *input.file, input.path), kJsonTableLimit, input.path,
                 [](std::string_view, ondemand::value) {});
}

Json read_json_list(const Limit& limit, const InputFile& input) {
  Json list(Json::Kind::kArray, "");
  TreeBuilder builder(kJsonTreeLimit, input.path);
  read_document(read_within(limit, *input.file, input.path), Json::Kind::kArray, kJsonTreeLimit,
                input.path, [&](ondemand::document& document) {
                  for (const ondemand::value item : document.get_array()) {
                    list.append(builder.convert(item, 1));
                  }
                });
  return list;
}

bool is_utf8(std::string_view text) { return simdjson::validate_utf8(text.data(), text.size()); }

}  // namespace kconv
