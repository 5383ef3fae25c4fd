#include "convert/sources/adapter.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "convert/graph/folded.h"
#include "convert/graph/leaves.h"
#include "convert/graph/transforms.h"
#include "convert/sources/lora_config.h"
#include "convert/sources/settings_keys.h"
#include "convert/text.h"
#include "formats/io/path.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr std::string_view kPeftWrapper = "base_model.model.";
constexpr const char* kHeadWeight = "lm_head.weight";
constexpr std::string_view kLoraParts =
    "lora_A lora_B lora_embedding_A lora_embedding_B lora_magnitude_vector";

// What peft makes of a name, such as "base_model.model.MODULE.lora_A.default.weight".
struct PeftName {
  explicit PeftName(std::string_view name) {
    if (name.starts_with(kPeftWrapper)) name.remove_prefix(kPeftWrapper.size());
    for (size_t at = 0, end = 0; at < name.size(); at = end + 1) {
      end = std::min(name.find('.', at), name.size());
      take(name.substr(at, end - at), end == name.size());
    }
  }

  bool is_lora() const { return is_among(marker, kLoraParts); }

  std::string plain;    // without any of the rest: for a part of LoRA, the module
  std::string marker;   // a part of LoRA, "modules_to_save" or "original_module"
  std::string adapter;  // which an adapter's own file leaves out
  bool is_wrapped = false;
  bool is_lora_bias = false;

 private:
  void take(std::string_view word, bool is_last) {
    if (word == "base_layer") {
      is_wrapped = true;
    } else if (is_among(word, kLoraParts) || is_among(word, "modules_to_save original_module")) {
      marker = word;
    } else if (is_lora() && is_last && is_among(word, "weight bias")) {
      is_lora_bias = word == "bias";
    } else if (adapter.empty() && (is_lora() || (marker == "modules_to_save" && !is_last))) {
      adapter = word;
    } else {
      plain += (plain.empty() ? "" : ".") + std::string(word);
    }
  }
};

[[noreturn]] void refuse_adapter_part(const Weight& part, std::string_view cause) {
  fail_input("{} {}; use the base and the {} that belong to this LoRA adapter, or merge it in peft",
             origin_of(part.stored->name, part.stored->data), cause, kAdapterConfigName);
}

bool is_token_embedding(const std::string& name) {
  const std::string module = stem_of(name, ".weight");
  return is_among(module.substr(module.rfind('.') + 1), "embed_tokens wte word_embeddings");
}

// Phi-4-multimodal, for one, has LoRA layers that its own code switches on and off.
bool has_lora_of_its_own(const Json& config) {
  return !config["auto_map"].is_null() &&
         std::ranges::any_of(config.keys(), [](const std::string& key) {
           return contains(key, "lora") && !contains(key, "_lora_rank");
         });
}

void refuse_adapter_without_config(const Checkpoint& checkpoint, std::span<const Weight> weights) {
  const bool allows_lora = has_lora_of_its_own(checkpoint.config());
  for (const Weight& weight : weights) {
    const bool is_suspect =
        contains(weight.name, ".lora_") || contains(weight.name, ".base_layer.");
    if (weight.stored->data.input != checkpoint.adapter()) {
      if (!is_suspect || allows_lora) continue;
      if (const PeftName name(weight.name); !name.is_lora() && !name.is_wrapped) continue;
    }
    fail_input(
        "{} belongs to an adapter such as LoRA, which cannot be merged without its {}; put that "
        "file beside it, or remove an adapter that is merged already",
        origin_of(weight.stored->name, weight.stored->data), kAdapterConfigName);
  }
}

class AdapterMerger {
 public:
  AdapterMerger(const Checkpoint& checkpoint, std::vector<DroppedTensors>& dropped)
      : checkpoint_(checkpoint),
        config_(checkpoint.companion_json(kAdapterConfigName),
                checkpoint.companion(kAdapterConfigName)->path),
        dropped_(dropped) {}

  std::vector<Weight> merge(std::vector<Weight> stored) {
    for (Weight& weight : stored) sort_in(std::move(weight));
    if (modules_.empty()) {
      fail_input(
          "{}: describes an adapter, but no LoRA tensors are there; download {}, or delete this "
          "file if the adapter is merged already",
          config_.origin(), kAdapterName);
    }
    if (adapter_names_.size() > 1) {
      fail_input("{}: holds the LoRA adapters \"{}\" and \"{}\"; save the model with only one",
                 checkpoint_.folder(), *adapter_names_.begin(), *adapter_names_.rbegin());
    }
    for (const bool is_own_copy : {false, true}) {
      if (is_own_copy) untie_head();
      for (const auto& [name, weight] : saved_) {
        if (config_.saves(stem_of(name, ".weight")) == is_own_copy) replace(name, weight);
      }
    }
    for (auto& [module, parts] : modules_) apply(module, parts);
    std::vector<Weight> merged;
    merged.reserve(base_.size());
    for (auto& [name, weight] : base_) {
      weight.name = name;
      merged.push_back(std::move(weight));
    }
    return merged;
  }

  size_t module_count() const { return modules_.size(); }

 private:
  using ByName = std::map<std::string, Weight>;

  void sort_in(Weight weight) {
    const PeftName name(weight.name);
    const bool is_in_file = weight.stored->data.input == checkpoint_.adapter();
    const bool is_trained = name.is_lora() || name.marker == "modules_to_save";
    if (is_trained && !is_in_file && checkpoint_.adapter() != nullptr) {
      count_dropped(dropped_, "an adapter that the adapter's own file replaces");
      return;
    }
    // Older versions of peft saved a trained embedding or head with both halves of its wrapper too.
    if (is_in_file && !name.is_lora() && !name.marker.empty() &&
        checkpoint_.find(std::string(kPeftWrapper) + name.plain) != nullptr) {
      count_dropped(dropped_, "copies in the adapter that peft does not use");
      return;
    }
    if (!name.adapter.empty()) adapter_names_.insert(name.adapter);
    ByName& place = name.is_lora()             ? modules_[name.plain]
                    : is_trained || is_in_file ? saved_
                                               : base_;
    const std::string key =
        name.is_lora() ? name.marker + (name.is_lora_bias ? ".bias" : "") : name.plain;
    if (!place.emplace(key, weight).second && adapter_names_.size() < 2) {
      refuse_adapter_part(weight, "is there under two names");
    }
  }

  // A checkpoint may lack the name that a model with a head gives its body, or may add it.
  ByName::iterator find_base(const std::string& name) {
    for (const std::string& spelling :
         {name, name.substr(name.find('.') + 1), "model." + name, "transformer." + name}) {
      if (const auto found = base_.find(spelling); found != base_.end()) return found;
    }
    return base_.end();
  }

  bool changes(const std::string& weight_name) {
    const auto target = base_.find(weight_name);
    const auto is_target = [&](const std::string& name) {
      return name == weight_name || (target != base_.end() && find_base(name) == target);
    };
    return std::ranges::any_of(
               modules_, [&](const auto& entry) { return is_target(entry.first + ".weight"); }) ||
           std::ranges::any_of(saved_, [&](const auto& entry) {
             return config_.saves(stem_of(entry.first, ".weight")) && is_target(entry.first);
           });
  }

  // An adapter on the embedding does not act on a head that is tied to it, nor the other way round.
  void untie_head() {
    const auto embedding =
        std::ranges::find_if(base_, is_token_embedding, &ByName::value_type::first);
    const Json& config = checkpoint_.config();
    if (!config["tie_word_embeddings"].boolean().value_or(true)) return;
    const bool changes_head = changes(kHeadWeight);
    if (embedding == base_.end()) {
      if (!changes_head || !base_.contains(kHeadWeight)) return;
      refuse_adapter_part(base_.at(kHeadWeight),
                          "is adapted, and may also stand for the embedding");
    }
    const bool changes_embedding = changes(embedding->first);
    if (changes_head != changes_embedding && config_.flag("ensure_weight_tying")) {
      // The head then follows the embedding, which a stale copy of it would not.
      if (changes_embedding && (saved_.contains(kHeadWeight) || !base_.contains(kHeadWeight))) {
        return;
      }
      config_.refuse("ensure_weight_tying");
    }
    const Json& classes = config["architectures"];
    const auto has_class = [&](std::string_view ending) {
      return std::ranges::any_of(classes.items(),
                                 [&](const Json& name) { return name.text().ends_with(ending); });
    };
    const bool stores_head = std::ranges::any_of(
        base_, [](const auto& entry) { return entry.first.ends_with(kHeadWeight); });
    if (stores_head || (!changes_head && !changes_embedding)) return;
    if (has_class("ForConditionalGeneration") || has_class("ForMaskedLM")) {
      refuse_adapter_part(embedding->second, "is tied to a head, which the adapter would undo");
    }
    // The base may have been saved from a class without a head, and trained in one that has it.
    if (changes_head || has_class("ForCausalLM") || has_class("LMHeadModel") ||
        config_.is_for_language_model()) {
      base_.emplace(kHeadWeight, embedding->second);
    }
  }

  // With a tensor that was trained whole, or saved because the vocabulary grew.
  void replace(const std::string& name, const Weight& saved) {
    const auto base = find_base(name);
    if (base == base_.end()) {
      // A tied head is saved along with its embedding.
      if (name != kHeadWeight) refuse_adapter_part(saved, "replaces no tensor of the base model");
      base_.emplace(name, saved);
      return;
    }
    count_dropped(dropped_, "tensors that the adapter replaces");
    base->second = saved;
  }

  // GPT-2's Conv1D stores [inputs, outputs]. peft goes by the layer's class, whatever the flag
  // says.
  bool is_conv1d(const std::string& module) const {
    return is_among(module.substr(module.rfind('.') + 1), "c_attn c_proj c_fc q_attn") &&
           (config_.flag("fan_in_fan_out") || checkpoint_.config()["model_type"].text() == "gpt2");
  }

  static TensorPtr take_part(ByName& parts, const std::string& key, const Shape& shape,
                             const Weight& sibling) {
    const auto node = parts.extract(key);
    if (node.empty()) refuse_adapter_part(sibling, "has no " + key);
    if (!node.mapped().is_numeric() || node.mapped().shape() != shape) {
      refuse_adapter_part(node.mapped(),
                          fmt::format("is {} {}, expected floats of {}", node.mapped().encoding,
                                      to_string(node.mapped().shape()), to_string(shape)));
    }
    return node.mapped().tensor;
  }

  void apply(const std::string& module, ByName& parts) {
    const Weight first = parts.begin()->second;
    if (!config_.targets(module)) refuse_adapter_part(first, "is for a module that is no target");
    const auto found = find_base(module + ".weight");
    if (found == base_.end() || !found->second.is_numeric() || found->second.shape().size() != 2 ||
        element_count(found->second.shape()) == 0) {
      refuse_adapter_part(first, "adapts no matrix of the base model");
    }
    Weight& base = found->second;
    for (const auto& [key, part] : parts) base.stored_bytes += part.stored_bytes;
    const bool is_embedding = parts.contains("lora_embedding_A");
    const bool is_transposed = is_embedding || is_conv1d(module);
    const uint64_t outputs = base.shape()[is_transposed ? 1 : 0];
    const uint64_t inputs = base.shape()[is_transposed ? 0 : 1];
    const uint64_t rank = config_.rank_of(module);
    const float scale = config_.scale_of(module);
    const std::string stem = is_embedding ? "lora_embedding_" : "lora_";
    const TensorPtr a = take_part(parts, stem + "A", {rank, inputs}, first);
    const TensorPtr b = take_part(parts, stem + "B", {outputs, rank}, first);
    base.tensor = is_transposed ? plus_low_rank(base.tensor, transpose(a), transpose(b), scale)
                                : plus_low_rank(base.tensor, b, a, scale);
    base.scales = nullptr;
    if (config_.flag("use_dora")) {
      if (is_transposed) config_.refuse("use_dora");
      base.tensor = with_row_norms(
          base.tensor, as_column(take_part(parts, "lora_magnitude_vector", {outputs}, first)));
    }
    if (config_.flag("lora_bias")) {
      add_bias(module, take_part(parts, "lora_B.bias", {outputs}, first), scale);
    }
    if (!parts.empty()) {
      refuse_adapter_part(parts.begin()->second, "is not called for by its config");
    }
  }

  void add_bias(const std::string& module, const TensorPtr& addend, float scale) {
    const auto found = find_base(module + ".bias");
    if (found == base_.end() || found->second.tensor->shape() != addend->shape() ||
        !found->second.is_numeric() || config_.flag("use_dora")) {
      config_.refuse("lora_bias");
    }
    TensorPtr& bias = found->second.tensor;
    bias = plus_low_rank(bias, literal_floats(std::array{1.0F}), addend, scale);
  }

  const Checkpoint& checkpoint_;
  LoraConfig config_;
  std::vector<DroppedTensors>& dropped_;
  ByName base_;
  ByName saved_;
  std::map<std::string, ByName> modules_;  // each with its parts of LoRA
  std::set<std::string> adapter_names_;
};

bool has_adapter(const Checkpoint& checkpoint) {
  return checkpoint.companion(kAdapterConfigName) != nullptr;
}

}  // namespace

bool is_untied_by_adapter(const Weights& weights) {
  return has_adapter(weights.checkpoint()) && weights.find(kHeadWeight) != nullptr &&
         std::ranges::any_of(weights.all(), is_token_embedding, &Weight::name);
}

void merge_adapter(const Checkpoint& checkpoint, std::vector<Weight>& weights,
                   std::vector<DroppedTensors>& dropped, std::vector<std::string>& notes) {
  if (!has_adapter(checkpoint)) {
    refuse_adapter_without_config(checkpoint, weights);
    return;
  }
  AdapterMerger merger(checkpoint, dropped);
  weights = merger.merge(std::move(weights));
  notes.push_back(fmt::format("the LoRA adapter of {} is merged into {}",
                              join_path(checkpoint.folder(), kAdapterConfigName),
                              count_of(merger.module_count(), "module")));
}

}  // namespace kconv
