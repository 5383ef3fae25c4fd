#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "quant/bytes.h"

namespace kconv {

enum class GgufType : uint8_t {
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kFloat32,
  kBool,
  kString,
  kArray,
  kU64,
  kI64,
  kFloat64
};

// 0 for strings and arrays.
size_t gguf_scalar_bytes(GgufType type);

// Append a value in GGUF's encoding.
template <class T>
void append_scalar(std::string& out, T value) {
  out.append(reinterpret_cast<const char*>(&value), sizeof value);
}
void append_string(std::string& out, std::string_view text);

// A GGUF's keys, in order. Values stay in their encoded form, which keeps vocabularies compact.
class GgufMetadata {
 public:
  struct Entry {
    std::string key;
    GgufType type;
    std::string encoded;
  };

  // `origin` names the model in errors.
  explicit GgufMetadata(std::string origin = "") : origin_(std::move(origin)) {}
  const std::string& origin() const { return origin_; }
  const std::vector<Entry>& entries() const { return entries_; }
  bool has(std::string_view key) const { return find(key) != nullptr; }

  // Loaders insist on exact types, so each has its own setter. `entry` must be well formed.
  void set(Entry entry);
  void set_u16(std::string_view key, uint16_t value) { set_scalar(key, GgufType::kU16, value); }
  void set_u32(std::string_view key, uint32_t value) { set_scalar(key, GgufType::kU32, value); }
  void set_u64(std::string_view key, uint64_t value) { set_scalar(key, GgufType::kU64, value); }
  void set_i32(std::string_view key, int32_t value) { set_scalar(key, GgufType::kI32, value); }
  void set_f32(std::string_view key, float value) { set_scalar(key, GgufType::kFloat32, value); }
  void set_bool(std::string_view key, bool value) { set_scalar(key, GgufType::kBool, value); }
  void set_string(std::string_view key, std::string_view value);
  void set_strings(std::string_view key, std::span<const std::string> values);
  void set_i32s(std::string_view key, std::span<const int32_t> values) {
    set_array(key, GgufType::kI32, values);
  }
  void set_u32s(std::string_view key, std::span<const uint32_t> values) {
    set_array(key, GgufType::kU32, values);
  }
  void set_f32s(std::string_view key, std::span<const float> values) {
    set_array(key, GgufType::kFloat32, values);
  }
  void set_bools(std::string_view key, const std::vector<bool>& values) {
    set_array<uint8_t>(key, GgufType::kBool, std::vector<uint8_t>(values.begin(), values.end()));
  }

  void remove_if(const std::function<bool(std::string_view key)>& is_unwanted);
  // Leaves some of an array's elements.
  void filter_array(std::string_view key, const std::function<bool(uint64_t index)>& is_kept);

  // A key that is absent with no fallback, or that has another type, is an input error.
  uint64_t count(std::string_view key, std::optional<uint64_t> fallback = {}) const;
  // The same, or the first of an array of counts, as some models have one for each layer.
  uint64_t first_count(std::string_view key, uint64_t fallback) const;
  float real(std::string_view key, std::optional<float> fallback = {}) const;
  bool flag(std::string_view key, std::optional<bool> fallback = {}) const;
  std::string_view string(std::string_view key,
                          std::optional<std::string_view> fallback = {}) const;
  uint64_t array_size(std::string_view key) const;
  std::vector<std::string_view> strings(std::string_view key) const;
  std::vector<int32_t> i32s(std::string_view key) const;

  // What an encoded array starts with.
  static std::string array_head(GgufType type, uint64_t count);

 private:
  template <class T>
  void set_scalar(std::string_view key, GgufType type, T value) {
    std::string encoded;
    append_scalar(encoded, value);
    set({std::string(key), type, std::move(encoded)});
  }
  template <class T>
  void set_array(std::string_view key, GgufType type, std::span<const T> values) {
    std::string encoded = array_head(type, values.size());
    for (const T value : values) append_scalar(encoded, value);
    set({std::string(key), GgufType::kArray, std::move(encoded)});
  }
  const Entry* find(std::string_view key) const;
  std::string_view encoded(std::string_view key, GgufType type, std::string_view kind) const;
  std::string_view elements(std::string_view key, GgufType type, std::string_view kind) const;
  [[noreturn]] void refuse(std::string_view key, std::string_view kind) const;

  std::string origin_;
  std::vector<Entry> entries_;
};

}  // namespace kconv
