#include "convert/sources/conv1d.h"

#include "convert/sources/settings_keys.h"

namespace kconv {

bool has_conv1d_name(std::string_view module) {
  return is_among(module.substr(module.rfind('.') + 1), "c_attn c_fc c_fc2 c_proj kv_attn q_attn");
}

bool uses_conv1d(const Json& config) {
  return is_among(config["model_type"].text(),
                  "btlm decision_transformer gpt-sw3 gpt2 imagegpt jais openai-gpt");
}

}  // namespace kconv
