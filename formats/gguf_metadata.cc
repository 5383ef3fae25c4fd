#include "formats/gguf_metadata.h"

#include <algorithm>
#include <array>

#include "quant/error.h"

namespace kconv {
namespace {

constexpr size_t kArrayHeadBytes = 4 + 8;

GgufType element_type(std::string_view array) {
  return static_cast<GgufType>(load<uint32_t>(array.data()));
}

}  // namespace

std::string GgufMetadata::array_head(GgufType type, uint64_t count) {
  std::string head;
  append_scalar(head, static_cast<uint32_t>(type));
  append_scalar(head, count);
  return head;
}

size_t gguf_scalar_bytes(GgufType type) {
  static constexpr std::array<size_t, 13> kBytes{1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
  return kBytes.at(static_cast<size_t>(type));
}

void append_string(std::string& out, std::string_view text) {
  append_scalar(out, uint64_t{text.size()});
  out += text;
}

void GgufMetadata::set(Entry entry) {
  for (Entry& old : entries_) {
    if (old.key != entry.key) continue;
    old = std::move(entry);
    return;
  }
  entries_.push_back(std::move(entry));
}

void GgufMetadata::set_string(std::string_view key, std::string_view value) {
  std::string encoded;
  append_string(encoded, value);
  set({std::string(key), GgufType::kString, std::move(encoded)});
}

void GgufMetadata::set_strings(std::string_view key, std::span<const std::string> values) {
  std::string encoded = array_head(GgufType::kString, values.size());
  for (const std::string& value : values) append_string(encoded, value);
  set({std::string(key), GgufType::kArray, std::move(encoded)});
}

void GgufMetadata::remove_if(const std::function<bool(std::string_view)>& is_unwanted) {
  std::erase_if(entries_, [&](const Entry& entry) { return is_unwanted(entry.key); });
}

void GgufMetadata::filter_array(std::string_view key,
                                const std::function<bool(uint64_t)>& is_kept) {
  std::string_view rest = encoded(key, GgufType::kArray, "an array");
  const GgufType type = element_type(rest);
  rest.remove_prefix(kArrayHeadBytes);
  std::string kept;
  uint64_t count = 0;
  for (uint64_t index = 0; !rest.empty(); ++index) {
    const size_t size =
        type == GgufType::kString ? 8 + load<uint64_t>(rest.data()) : gguf_scalar_bytes(type);
    if (is_kept(index)) {
      kept += rest.substr(0, size);
      ++count;
    }
    rest.remove_prefix(size);
  }
  set({std::string(key), GgufType::kArray, array_head(type, count) + kept});
}

const GgufMetadata::Entry* GgufMetadata::find(std::string_view key) const {
  for (const Entry& entry : entries_) {
    if (entry.key == key) return &entry;
  }
  return nullptr;
}

void GgufMetadata::refuse(std::string_view key, std::string_view kind) const {
  fail_input("{}: key \"{}\" is {}; convert the model again", origin_, key,
             has(key) ? "not " + std::string(kind) : "missing");
}

std::string_view GgufMetadata::encoded(std::string_view key, GgufType type,
                                       std::string_view kind) const {
  const Entry* entry = find(key);
  if (entry == nullptr || entry->type != type) refuse(key, kind);
  return entry->encoded;
}

std::string_view GgufMetadata::elements(std::string_view key, GgufType type,
                                        std::string_view kind) const {
  const std::string_view array = encoded(key, GgufType::kArray, kind);
  if (element_type(array) != type) refuse(key, kind);
  return array.substr(kArrayHeadBytes);
}

uint64_t GgufMetadata::count(std::string_view key, std::optional<uint64_t> fallback) const {
  using enum GgufType;
  const Entry* entry = find(key);
  if (entry == nullptr && fallback) return *fallback;
  const GgufType type = entry == nullptr ? kArray : entry->type;
  const bool is_signed = type == kI8 || type == kI16 || type == kI32 || type == kI64;
  const bool is_unsigned = type == kU8 || type == kU16 || type == kU32 || type == kU64;
  if (!is_unsigned && (!is_signed || (entry->encoded.back() & 0x80) != 0)) refuse(key, "a count");
  uint64_t value = 0;
  std::memcpy(&value, entry->encoded.data(), entry->encoded.size());
  return value;
}

uint64_t GgufMetadata::first_count(std::string_view key, uint64_t fallback) const {
  const Entry* entry = find(key);
  if (entry == nullptr || entry->type != GgufType::kArray) return count(key, fallback);
  if (entry->encoded.size() == kArrayHeadBytes) return fallback;
  const GgufType type = element_type(entry->encoded);
  GgufMetadata first(origin_);
  first.set({entry->key, type, entry->encoded.substr(kArrayHeadBytes, gguf_scalar_bytes(type))});
  return first.count(key);
}

float GgufMetadata::real(std::string_view key, std::optional<float> fallback) const {
  if (fallback && !has(key)) return *fallback;
  return load<float>(encoded(key, GgufType::kFloat32, "an f32").data());
}

bool GgufMetadata::flag(std::string_view key, std::optional<bool> fallback) const {
  if (fallback && !has(key)) return *fallback;
  return encoded(key, GgufType::kBool, "a bool").front() != 0;
}

std::string_view GgufMetadata::string(std::string_view key,
                                      std::optional<std::string_view> fallback) const {
  if (fallback && !has(key)) return *fallback;
  return encoded(key, GgufType::kString, "a string").substr(8);
}

uint64_t GgufMetadata::array_size(std::string_view key) const {
  return load<uint64_t>(&encoded(key, GgufType::kArray, "an array")[4]);
}

std::vector<std::string_view> GgufMetadata::strings(std::string_view key) const {
  std::vector<std::string_view> values;
  for (std::string_view rest = elements(key, GgufType::kString, "an array of strings");
       !rest.empty();) {
    values.push_back(rest.substr(8, load<uint64_t>(rest.data())));
    rest.remove_prefix(8 + values.back().size());
  }
  return values;
}

std::vector<int32_t> GgufMetadata::i32s(std::string_view key) const {
  const std::string_view data = elements(key, GgufType::kI32, "an array of i32");
  std::vector<int32_t> values(data.size() / 4);
  for (size_t i = 0; i < values.size(); ++i) values[i] = load<int32_t>(&data[4 * i]);
  return values;
}

}  // namespace kconv
