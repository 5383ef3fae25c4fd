// A LoRA adapter's adapter_config.json, as peft reads it.
#pragma once

#include <string>

#include "convert/sources/model_config.h"

namespace kconv {

// Modules are named as in the model that the adapter was trained on.
class LoraConfig {
 public:
  // Refuses, by name, another kind of adapter and any setting that a merge would not honour.
  LoraConfig(Json json, std::string origin);
  LoraConfig(const LoraConfig&) = delete;
  LoraConfig& operator=(const LoraConfig&) = delete;

  const std::string& origin() const { return config_.origin(); }
  bool flag(std::string_view key) const { return config_.flag(key, false); }
  bool is_for_language_model() const { return json_["task_type"].text() == "CAUSAL_LM"; }
  // peft names the class that it was trained in, if it has no task_type.
  std::string_view base_class() const { return json_["auto_mapping"]["base_model_class"].text(); }
  bool targets(const std::string& module) const;
  // peft adapts what is no linear layer, such as a router or a stack of experts, by this name. Its
  // rank and scale go by that name too.
  bool targets_parameter(const std::string& name) const { return lists("target_parameters", name); }
  // Whether training gave the module a copy of its own, in place of one that it may have shared.
  bool saves(const std::string& module) const;
  bool trains_tokens() const { return config_.has("trainable_token_indices"); }
  // Which rows of the module were trained. One list for all modules is the embedding's.
  std::vector<uint64_t> tokens_of(const std::string& module) const;
  uint64_t rank_of(const std::string& module) const;
  float scale_of(const std::string& module) const;
  [[noreturn]] void refuse(std::string_view key) const;

 private:
  bool matches(std::string_view key, const std::string& pattern, const std::string& module) const;
  bool lists(std::string_view key, const std::string& module) const;
  // The key of a rank_pattern or alpha_pattern that applies. Empty if none does.
  std::string pattern_for(std::string_view key, const std::string& module) const;

  Json json_;
  ModelConfig config_;
};

}  // namespace kconv
