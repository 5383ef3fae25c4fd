#include "convert/sources/conv1d.h"

#include "convert/sources/settings_keys.h"
#include "convert/text.h"
#include "quant/error.h"

namespace kconv {
namespace {

// A model that is made of others has a config for each, named as its module or for its text.
const std::string& type_around(const Json& config, std::string_view module) {
  for (const std::string& key : config.keys()) {
    const std::string& type = config[key]["model_type"].text();
    if (!type.empty() && contains(fmt::format(".{}", module), '.' + key + '.')) return type;
  }
  const std::string& text_type = config["text_config"]["model_type"].text();
  return text_type.empty() ? config["model_type"].text() : text_type;
}

}  // namespace

bool has_conv1d_name(std::string_view module) {
  return is_among(module.substr(module.rfind('.') + 1), "c_attn c_fc c_fc2 c_proj kv_attn q_attn");
}

bool uses_conv1d(const Json& config, std::string_view module) {
  return is_among(type_around(config, module),
                  "btlm decision_transformer gpt-sw3 gpt2 imagegpt jais openai-gpt");
}

bool is_packed_conv1d(const Json& config, std::string_view module, const std::string& origin) {
  if (!has_conv1d_name(module)) return false;
  if (uses_conv1d(config, module)) return true;
  if (!is_among(type_around(config, module), "exaone gpt_bigcode gpt_neo qwen starcoder2")) {
    fail_input(
        "{} may be a Conv1D or a linear layer, which are packed alike; for the conversion, set "
        "model_type to \"gpt2\" if the model's code has a Conv1D there, or else to \"gpt_neo\"",
        origin);
  }
  return false;
}

}  // namespace kconv
