#include "convert/sources/model_config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "formats/json_writer.h"
#include "formats/limits.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr std::array<std::pair<std::string_view, const Limit*>, 6> kLimitedKeys{
    {{"num_hidden_layers", &kLayerLimit},
     {"n_layer", &kLayerLimit},
     {"n_routed_experts", &kExpertLimit},
     {"num_experts", &kExpertLimit},
     {"num_local_experts", &kExpertLimit},
     {"vocab_size", &kTokenLimit}}};

}  // namespace

ModelConfig ModelConfig::with_defaults(std::string_view defaults) const {
  ModelConfig config = *this;
  config.defaults_ = std::make_shared<const Json>(Json::parse(defaults, origin_));
  return config;
}

const Json& ModelConfig::operator[](std::string_view key) const {
  if (defaults_ != nullptr) {
    const std::string& other_name = (*defaults_)["attribute_map"][key].text();
    if (!other_name.empty() && has(other_name)) return (*this)[other_name];
  }
  const Json& inner = json_["text_config"];
  const Json& value = inner[key].is_null() ? json_[key] : inner[key];
  if (!value.is_null() || defaults_ == nullptr) return value;
  return is_listed(key) ? value : (*defaults_)[key];
}

bool ModelConfig::is_listed(std::string_view key) const {
  return std::ranges::count(json_.keys(), key) != 0 ||
         std::ranges::count(json_["text_config"].keys(), key) != 0;
}

const Json& ModelConfig::value_or_default(std::string_view key) const {
  return has(key) || defaults_ == nullptr ? (*this)[key] : (*defaults_)[key];
}

uint64_t ModelConfig::count(std::string_view key, std::optional<uint64_t> fallback) const {
  if (fallback && !has(key)) return *fallback;
  const double value = value_or_default(key).number().value_or(-1);
  for (const auto& [limited, limit] : kLimitedKeys) {
    if (key == limited && value > static_cast<double>(limit->most)) limit->refuse(origin_);
  }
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
  const double value = value_or_default(key).number().value_or(NAN);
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
  return value.value_or(fallback && !is_null(key));
}

std::string_view ModelConfig::text(std::string_view key, std::string_view fallback) const {
  if (!has(key)) return fallback;
  if (!(*this)[key].is_string()) refuse(key, "a string");
  return (*this)[key].text();
}

void ModelConfig::allow_only(std::string_view key, std::string_view only) const {
  if (only == "true" && is_null(key)) refuse_unsupported(key);
  if (!has(key)) return;
  const std::optional<double> number = (*this)[key].number();
  if ((number ? fmt::format("{}", *number) : (*this)[key].text()) != only) refuse_unsupported(key);
}

void ModelConfig::allow_any_of(std::string_view key,
                               std::initializer_list<std::string_view> names) const {
  if (std::ranges::count(names, text(key, *names.begin())) == 0) refuse_unsupported(key);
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
