#include "convert/models/config.h"

#include <cmath>
#include <limits>

#include "formats/json_writer.h"
#include "quant/error.h"

namespace kconv {

const Json& ModelConfig::operator[](std::string_view key) const {
  const Json& inner = json_["text_config"][key];
  return inner.is_null() ? json_[key] : inner;
}

uint64_t ModelConfig::count(std::string_view key, std::optional<uint64_t> fallback) const {
  if (fallback && !has(key)) return *fallback;
  const double value = (*this)[key].number().value_or(-1);
  if (value < 0 || value > INT32_MAX || value != std::floor(value)) refuse(key, "a whole number");
  return static_cast<uint64_t>(value);
}

uint64_t ModelConfig::size(std::string_view key, std::optional<uint64_t> fallback) const {
  const uint64_t value = count(key, fallback);
  if (value == 0) refuse(key, "a number above 0");
  return value;
}

double ModelConfig::real(std::string_view key, std::optional<double> fallback) const {
  if (fallback && !has(key)) return *fallback;
  const double value = (*this)[key].number().value_or(NAN);
  if (std::isnan(value) || std::abs(value) > std::numeric_limits<float>::max()) {
    refuse(key, "a finite number");
  }
  return value;
}

double ModelConfig::positive(std::string_view key, std::optional<double> fallback) const {
  const double value = real(key, fallback);
  if (value <= 0) refuse(key, "a number above 0");
  return value;
}

bool ModelConfig::flag(std::string_view key, bool fallback) const {
  const std::optional<bool> value = (*this)[key].boolean();
  if (!value && has(key)) refuse(key, "true or false");
  return value.value_or(fallback);
}

std::string_view ModelConfig::text(std::string_view key, std::string_view fallback) const {
  if (!has(key)) return fallback;
  if (!(*this)[key].is_string()) refuse(key, "a string");
  return (*this)[key].text();
}

void ModelConfig::allow_only(std::string_view key, std::string_view only) const {
  if (has(key) && (*this)[key].text() != only) refuse_unsupported(key);
}

void ModelConfig::refuse_unsupported(std::string_view key) const {
  fail_input(
      "{}: \"{}\" is {}, which is not supported; \"kconv dequant\" can still unpack this model",
      origin_, key, JsonWriter().value((*this)[key]).finish());
}

void ModelConfig::refuse(std::string_view key, std::string_view expected) const {
  fail_input("{}: \"{}\" is {}, expected {}; restore the model's own config", origin_, key,
             has(key) ? JsonWriter().value((*this)[key]).finish() : "missing", expected);
}

}  // namespace kconv
