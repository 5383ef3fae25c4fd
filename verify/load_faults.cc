#include "verify/load_faults.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "convert/models/activations.h"
#include "formats/gguf_key_types.h"
#include "verify/settings.h"

namespace kconv {
namespace {

using LoadFaults = std::map<std::string, std::string>;

void add_expert_faults(const GgufMetadata& metadata, const std::string& prefix,
                       LoadFaults& faults) {
  const auto number = [&](const char* name) { return number_in(metadata, prefix + name, 0); };
  const auto refuse_if = [&](bool is_wrong, const char* name) {
    if (is_wrong) faults[prefix + name] = "has a value that llama.cpp refuses beside the others";
  };
  const double experts = number("expert_count");
  const double groups = number("expert_group_count");
  const double used_groups = number("expert_group_used_count");
  refuse_if(number("expert_used_count") > experts, "expert_used_count");
  refuse_if(groups > 0 && (groups >= experts || std::fmod(experts, groups) != 0),
            "expert_group_count");
  refuse_if(groups > 1 && (used_groups == 0 || used_groups >= groups), "expert_group_used_count");
}

// Those that llama.cpp has no default for, though a comparison assumes one.
void add_absent_keys(const GgufMetadata& metadata, const std::string& prefix, LoadFaults& faults) {
  std::vector<std::string> required;
  if (prefix == "kimi-k3.") required = {"expert_shared_count", "expert_gating_func"};
  if (prefix == "deepseek2.") {
    required = {"expert_shared_count"};
    // It knows DeepSeek V2 Lite and its relatives by their depth.
    const double layers = number_in(metadata, prefix + "block_count", 0) -
                          number_in(metadata, prefix + "nextn_predict_layers", 0);
    const bool is_lite = layers == 26 || layers == 27 ||
                         (layers == 48 && number_in(metadata, prefix + "vocab_size", 0) == 128256);
    if (!is_lite) required.emplace_back("attention.q_lora_rank");
  }
  for (const std::string& name : required) {
    if (!metadata.has(prefix + name)) faults[prefix + name] = "is absent, and llama.cpp needs it";
  }
}

void add_vocabulary_faults(const GgufMetadata& metadata, LoadFaults& faults) {
  const Settings settings = settings_of(metadata);
  const auto listed = settings.find("tokenizer.ggml.tokens");
  if (listed == settings.end()) return;
  std::vector<std::string_view> tokens = listed->second.texts;
  const size_t count = tokens.size();
  std::erase(tokens, "");
  std::ranges::sort(tokens);
  if (const auto twice = std::ranges::adjacent_find(tokens); twice != tokens.end()) {
    faults[listed->first] = fmt::format("has \"{}\" twice, and llama.cpp aborts on that", *twice);
  }
  for (const GgufMetadata::Entry& entry : metadata.entries()) {
    if (entry.key != "tokenizer.ggml.scores" && entry.key != "tokenizer.ggml.token_type") continue;
    if (entry.type == GgufType::kArray && metadata.array_size(entry.key) >= count) continue;
    faults[entry.key] = "lacks a value for some tokens, which llama.cpp refuses";
  }
}

}  // namespace

LoadFaults load_faults(const GgufMetadata& metadata) {
  const std::string prefix = fmt::format("{}.", metadata.string("general.architecture", ""));
  LoadFaults faults;
  if (!metadata.has(prefix + "context_length")) {
    faults[prefix + "context_length"] = "is absent, and no engine loads a model without it";
  }
  for (const GgufMetadata::Entry& entry : metadata.entries()) {
    if (has_loadable_type(metadata, entry)) continue;
    faults[entry.key] = "has a type that llama.cpp refuses for it";
  }
  if (!has_flag_for_each_tensor(metadata)) {
    faults[std::string(kWideInputsKey)] = "lacks a flag for some tensors, which llama.cpp refuses";
  }
  add_absent_keys(metadata, prefix, faults);
  add_expert_faults(metadata, prefix, faults);
  add_vocabulary_faults(metadata, faults);
  return faults;
}

}  // namespace kconv
