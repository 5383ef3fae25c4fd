#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "formats/json.h"

namespace kconv {

// Typed access to a model's config.json. A key that is null counts as absent. One that is absent
// with no fallback, or that has another type, is an input error.
class ModelConfig {
 public:
  // The keys of a "text_config" are laid over the others. `json` must outlive this.
  ModelConfig(const Json& json, std::string origin) : json_(json), origin_(std::move(origin)) {}

  const Json& json() const { return json_; }
  const std::string& origin() const { return origin_; }
  const Json& operator[](std::string_view key) const;
  bool has(std::string_view key) const { return !(*this)[key].is_null(); }
  ModelConfig section(std::string_view key) const { return {(*this)[key], origin_}; }

  // May be 0. Always fits 31 bits.
  uint64_t count(std::string_view key, std::optional<uint64_t> fallback = {}) const;
  // The same, but not 0.
  uint64_t size(std::string_view key, std::optional<uint64_t> fallback = {}) const;
  double real(std::string_view key, std::optional<double> fallback = {}) const;
  double positive(std::string_view key, std::optional<double> fallback = {}) const;
  bool flag(std::string_view key, bool fallback) const;
  std::string_view text(std::string_view key, std::string_view fallback) const;

  // Refuses the key if it is present and not spelled `only`.
  void allow_only(std::string_view key, std::string_view only) const;
  [[noreturn]] void refuse_unsupported(std::string_view key) const;
  [[noreturn]] void refuse(std::string_view key, std::string_view expected) const;

 private:
  const Json& json_;
  std::string origin_;
};

}  // namespace kconv
