// How the tensors of an adapter are named, and how that relates to the names in its base.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kconv {

inline constexpr std::string_view kPeftWrapper = "base_model.model.";
inline constexpr std::string_view kTrainedTokens = "trainable_tokens_delta";

// What peft makes of a name, such as "base_model.model.MODULE.lora_A.default.weight".
struct PeftName {
  explicit PeftName(std::string_view name);

  bool is_lora() const;

  std::string plain;    // without any of the rest: for a part of LoRA, the module
  std::string marker;   // such as a part of LoRA, "modules_to_save" or kTrainedTokens
  std::string adapter;  // which an adapter's own file leaves out
  std::string nesting;  // a "base_layer." for each adapter that wraps this one, on the same module
  bool is_wrapped = false;
  bool is_lora_bias = false;

 private:
  void take(std::string_view word, bool is_last);
};

// The names that a checkpoint may have for a tensor of the loaded model, starting with its own.
std::vector<std::string> stored_names(const std::string& name);

}  // namespace kconv
