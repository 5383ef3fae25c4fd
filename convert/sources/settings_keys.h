// A key that nothing here reads could change what the weights mean, so each must be accounted for.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "convert/sources/model_config.h"

namespace kconv {

// In both, `words` has spaces between its words.
bool is_among(std::string_view word, std::string_view words);
// The first key that is not among them and asks for something: it is not null, false or empty.
std::optional<std::string> find_unknown_key(const Json& settings, std::string_view words);

// Refuses a key of a quantization that is neither among `applied` nor known to be harmless.
void expect_known_keys(const ModelConfig& settings, std::string_view applied);
// Refuses the setting unless it is absent or, in lower case, among `values`.
void expect_setting(const ModelConfig& settings, std::string_view key, std::string_view values);
[[noreturn]] void refuse_setting(const ModelConfig& settings, std::string_view key);

// For a switch of a quantization that is usually on. Here null stands for the usual.
bool is_on_unless_false(const ModelConfig& settings, std::string_view key);

// "set to VALUE", or just "set" if the value is long.
std::string describe_setting(const Json& value);

}  // namespace kconv
