#pragma once

#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "formats/json.h"

namespace kconv {

// Typed access to a model's config.json. A key that is left out has its class's default. One that
// is null, or has no default, takes the caller's fallback, since null often means "none"; without a
// fallback, null takes the default too. No value at all, or another type, is an input error.
class ModelConfig {
 public:
  // The keys of a "text_config" are laid over the others. `json` must outlive this.
  ModelConfig(const Json& json, std::string origin) : json_(json), origin_(std::move(origin)) {}
  // `defaults` is a JSON object. Its "attribute_map" gives a key another name, which counts first.
  ModelConfig with_defaults(std::string_view defaults) const;

  const Json& json() const { return json_; }
  const std::string& origin() const { return origin_; }
  const Json& operator[](std::string_view key) const;
  bool has(std::string_view key) const { return !(*this)[key].is_null(); }
  // Whether the config has the key, with null for its value.
  bool is_null(std::string_view key) const { return !has(key) && is_listed(key); }
  ModelConfig section(std::string_view key) const { return {(*this)[key], origin_}; }

  // May be 0. Always fits 31 bits, and the limit on layers, experts or tokens if it counts those.
  uint64_t count(std::string_view key, std::optional<uint64_t> fallback = {}) const;
  // The same, but not 0.
  uint64_t size(std::string_view key, std::optional<uint64_t> fallback = {}) const;
  double real(std::string_view key, std::optional<double> fallback = {}) const;
  double positive(std::string_view key, std::optional<double> fallback = {}) const;
  // Null is false, as it is to transformers.
  bool flag(std::string_view key, bool fallback) const;
  std::string_view text(std::string_view key, std::string_view fallback) const;

  // Refuses the key if it is present and not spelled `only`. For a flag, null is "false".
  void allow_only(std::string_view key, std::string_view only) const;
  void allow_any_of(std::string_view key, std::initializer_list<std::string_view> names) const;
  [[noreturn]] void refuse_unsupported(std::string_view key) const;
  [[noreturn]] void refuse(std::string_view key, std::string_view expected) const;

 private:
  bool is_listed(std::string_view key) const;
  const Json& value_or_default(std::string_view key) const;

  const Json& json_;
  std::shared_ptr<const Json> defaults_;
  std::string origin_;
};

}  // namespace kconv
