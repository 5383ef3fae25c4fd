#include "convert/sources/conv1d.h"

#include "convert/sources/settings_keys.h"
#include "quant/error.h"

namespace kconv {

bool has_conv1d_name(std::string_view module) {
  return is_among(module.substr(module.rfind('.') + 1), "c_attn c_fc c_fc2 c_proj kv_attn q_attn");
}

bool uses_conv1d(const Json& config) {
  return is_among(config["model_type"].text(),
                  "btlm decision_transformer gpt-sw3 gpt2 imagegpt jais openai-gpt");
}

bool is_packed_conv1d(const Json& config, std::string_view module, const std::string& origin) {
  if (!has_conv1d_name(module)) return false;
  if (uses_conv1d(config)) return true;
  if (!is_among(config["model_type"].text(), "exaone gpt_bigcode gpt_neo qwen starcoder2")) {
    fail_input(
        "{} may be a Conv1D or a linear layer, which are packed alike; for the conversion, set "
        "model_type to \"gpt2\" if the model's code has a Conv1D there, or else to \"gpt_neo\"",
        origin);
  }
  return false;
}

}  // namespace kconv
