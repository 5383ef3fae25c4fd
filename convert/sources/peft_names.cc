#include "convert/sources/peft_names.h"

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "convert/sources/settings_keys.h"
#include "convert/text.h"

namespace kconv {
namespace {

constexpr std::string_view kLoraParts =
    "lora_A lora_B lora_embedding_A lora_embedding_B lora_magnitude_vector";

// transformers 5 renames these as it loads, and an adapter has the names of the version that
// trained it.
constexpr auto kRenamedModules = std::to_array<std::pair<std::string_view, std::string_view>>({
    {".mlp.", ".block_sparse_moe."},
    {".block_sparse_moe.", ".mlp."},
    {"model.language_model.", "language_model.model."},
    {"language_model.model.", "model.language_model."},
    {"model.language_model.", "model."},
    {"model.", "model.language_model."},
    {"lm_head.", "embed_out."},
    {"embed_out.", "lm_head."},
    {"lm_head.", "head."},
});

// These come on top of any other change to a name.
constexpr auto kRenamedTowers = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"_tower.", "_tower.vision_model."},
    {"_tower.vision_model.", "_tower."},
});

void add_renamed(const std::string& name,
                 std::span<const std::pair<std::string_view, std::string_view>> renamings,
                 std::vector<std::string>& names) {
  for (const auto& [loaded, stored] : renamings) {
    if (const size_t at = name.find(loaded); at != std::string::npos) {
      names.push_back(std::string(name).replace(at, loaded.size(), stored));
    }
  }
}

}  // namespace

PeftName::PeftName(std::string_view name) {
  if (name.starts_with(kPeftWrapper)) name.remove_prefix(kPeftWrapper.size());
  for (size_t at = 0, end = 0; at < name.size(); at = end + 1) {
    end = std::min(name.find('.', at), name.size());
    take(name.substr(at, end - at), end == name.size());
  }
}

bool PeftName::is_lora() const { return is_among(marker, kLoraParts); }

void PeftName::take(std::string_view word, bool is_last) {
  if (word == "token_adapter" || marker.starts_with("trainable_tokens")) return;
  if (word == "base_layer") {
    is_wrapped = true;
    nesting += "base_layer.";
  } else if (is_among(word, kLoraParts) || is_among(word, "modules_to_save original_module") ||
             word.starts_with("trainable_tokens_")) {
    marker = word;
  } else if (is_lora() && is_last && is_among(word, "weight bias")) {
    is_lora_bias = word == "bias";
  } else if (adapter.empty() && (is_lora() || (marker == "modules_to_save" && !is_last))) {
    adapter = word;
  } else {
    plain += (plain.empty() ? "" : ".") + std::string(word);
    nesting.clear();
  }
}

std::vector<std::string> stored_names(const std::string& name) {
  // A checkpoint may lack the name that a model with a head gives its body, or may add it.
  std::vector<std::string> names{name, name.substr(name.find('.') + 1), "model." + name,
                                 "transformer." + name, "language_model." + name};
  for (const std::string& spelling : std::vector(names)) {
    add_renamed(spelling, kRenamedTowers, names);
  }
  add_renamed(name, kRenamedModules, names);
  // Nemotron-H's. Dory has a backbone too, whose layers transformers numbers anew.
  if (name.starts_with("model.") && (contains(name, ".mixer.") || !contains(name, ".layers."))) {
    names.push_back("backbone" + name.substr(name.find('.')));
  }
  return names;
}

}  // namespace kconv
