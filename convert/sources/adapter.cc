#include "convert/sources/adapter.h"

#include <algorithm>
#include <array>
#include <optional>
#include <set>

#include "convert/graph/folded.h"
#include "convert/graph/leaves.h"
#include "convert/graph/transforms.h"
#include "convert/sources/adapter_tensors.h"
#include "convert/sources/conv1d.h"
#include "convert/sources/lora_config.h"
#include "convert/sources/peft_names.h"
#include "convert/sources/settings_keys.h"
#include "convert/sources/tied_head.h"
#include "convert/sources/trained_tokens.h"
#include "convert/text.h"
#include "formats/io/path.h"
#include "quant/error.h"

namespace kconv {
namespace {

// Their embedding ends in a norm, and peft adds to what comes out of that.
constexpr std::string_view kTypesWithNormedEmbeddings =
    "inkling2 inkling2_loop inkling2_loop_text inkling2_text inkling_mm_model inkling_text "
    "muse_glimmer muse_glimmer_text muse_spark muse_spark_text";

// transformers 5 holds a layer's experts in these parameters. Most checkpoints store them as
// numbered modules, in either of two spellings.
struct ExpertParameter {
  std::string_view name;
  size_t matrices_per_expert;
  std::array<std::array<std::string_view, 2>, 2> spellings;
};

// From the innermost of peft's wrappers to the outermost.
constexpr std::array kExpertParameters{
    ExpertParameter{"gate_up_proj", 2, {{{"gate_proj", "up_proj"}, {"w1", "w3"}}}},
    ExpertParameter{"down_proj", 1, {{{"down_proj"}, {"w2"}}}}};

// One of those in the base model.
struct ExpertStack {
  std::string name;
  std::vector<Weight*> weights;  // the stack itself, or else its matrices in order
  Shape shape;
};

// What an adapter adds to a matrix.
struct LowRankUpdate {
  LowRankUpdate(const TensorPtr& a, const TensorPtr& b, bool is_transposed)
      : left(is_transposed ? transpose(a) : b), right(is_transposed ? transpose(b) : a) {}

  TensorPtr left;
  TensorPtr right;
};

// Phi-4-multimodal, for one, has LoRA layers that its own code switches on and off.
bool has_lora_of_its_own(const Json& config) {
  return !config["auto_map"].is_null() &&
         std::ranges::any_of(config.keys(), [](const std::string& key) {
           return contains(key, "lora") && !contains(key, "_lora_rank");
         });
}

// The spellings of torchtune, MLX, kohya, DeepSpeed and NeMo.
bool is_of_other_trainers_lora(const std::string& name) {
  return std::ranges::any_of(
      std::array{".lora_a.", ".lora_down.", ".lora_left_weight.", ".adapter.linear_in."},
      [&](const char* part) { return contains(name + '.', part); });
}

void refuse_adapter_without_config(const Checkpoint& checkpoint, std::span<const Weight> weights) {
  const bool allows_lora = has_lora_of_its_own(checkpoint.config());
  for (const Weight& weight : weights) {
    const bool is_suspect =
        contains(weight.name, ".lora_") || contains(weight.name, ".base_layer.");
    if (!allows_lora && is_of_other_trainers_lora(weight.name)) {
      fail_input(
          "{} belongs to a LoRA adapter that is not in peft's form; merge it with the library that "
          "trained it",
          origin_of(weight.stored->name, weight.stored->data));
    }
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
    if (tensors_.modules.empty()) {
      fail_input(
          "{}: describes an adapter, but no LoRA tensors are there; download {}, or delete this "
          "file if the adapter is merged already",
          config_.origin(), kAdapterName);
    }
    if (adapter_names_.size() > 1) {
      fail_input("{}: holds the LoRA adapters \"{}\" and \"{}\"; save the model with only one",
                 checkpoint_.folder(), *adapter_names_.begin(), *adapter_names_.rbegin());
    }
    TiedHead tied_head(checkpoint_, config_, tensors_);
    tied_head.restore_embedding();
    if (checkpoint_.adapter() != nullptr) refuse_missing_copies(tied_head);
    if (const auto twin = tied_head.unsaved_twin()) replace(twin->first, twin->second);
    for (const bool is_own_copy : {false, true}) {
      if (is_own_copy) tied_head.untie();
      for (const auto& [name, weight] : tensors_.saved) {
        if (config_.saves(stem_of(name, ".weight")) == is_own_copy) replace(name, weight);
      }
    }
    refuse_old_vocabulary();
    merge_trained_tokens(config_, tied_head, tensors_);
    for (auto& [module, parts] : tensors_.modules) apply(module, parts);
    std::vector<Weight> merged;
    merged.reserve(tensors_.base.size());
    for (auto& [name, weight] : tensors_.base) {
      weight.name = name;
      merged.push_back(std::move(weight));
    }
    return merged;
  }

  size_t module_count() const { return tensors_.modules.size(); }

 private:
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
    if (contains(weight.name, ".lora_velora_embed")) {
      count_dropped(dropped_, "VeLoRA's projections, which only training uses");
      return;
    }
    if (name.marker == kTrainedTokens) {
      tensors_.tokens.emplace(name.plain, weight);
      return;
    }
    if (name.marker == "trainable_tokens_original") {
      count_dropped(dropped_, "copies in the adapter that peft does not use");
      return;
    }
    weight.is_adapted = is_trained || is_in_file;
    if (!name.adapter.empty()) adapter_names_.insert(name.adapter);
    WeightsByName& place = name.is_lora()             ? tensors_.modules[name.plain]
                           : is_trained || is_in_file ? tensors_.saved
                                                      : tensors_.base;
    const std::string key = name.is_lora()
                                ? name.nesting + name.marker + (name.is_lora_bias ? ".bias" : "")
                                : name.plain;
    if (!place.emplace(key, weight).second && adapter_names_.size() < 2) {
      refuse_adapter_part(weight, "is there under two names");
    }
  }

  // A checkpoint may hold parts that were not loaded for training, such as prediction layers or a
  // vision tower. So a tensor is missed only if the adapter has something of the same part.
  void refuse_missing_copies(TiedHead& tied_head) {
    const auto refuse = [&](std::string_view name) {
      fail_input(
          "{}: lacks \"{}\", which \"modules_to_save\" in its {} calls for; save the adapter "
          "again, or take that module off the list if it was not trained",
          checkpoint_.adapter()->path, name, kAdapterConfigName);
    };
    if (tied_head.lacks_copy_of_head()) refuse(kHeadWeight);
    std::set<std::string> present;
    const auto note = [&](const std::string& name) {
      const auto found = tensors_.find_base(name);
      present.insert(found != tensors_.base.end() ? found->first : name);
    };
    for (const auto& [name, weight] : tensors_.saved) {
      note(name);
      for (const ExpertParameter& parameter : kExpertParameters) {
        const auto experts =
            find_stack(stem_of(name, fmt::format(".{}", parameter.name)), parameter);
        if (!experts) continue;
        for (const Weight* matrix : experts->weights) note(PeftName(matrix->name).plain);
      }
    }
    for (const auto& [module, parts] : tensors_.modules) note(module + ".weight");
    const auto has_any_in = [&](const std::string& prefix) {
      const auto next = present.lower_bound(prefix);
      return next != present.end() && next->starts_with(prefix);
    };
    for (const auto& [name, weight] : tensors_.base) {
      // Other tensors may be buffers that are no longer loaded.
      const std::string module = name.substr(0, name.rfind('.'));
      const bool is_parameter =
          name.ends_with(".weight") ||
          (name.ends_with(".bias") && tensors_.base.contains(module + ".weight"));
      if (!is_parameter || present.contains(name) ||
          (is_head(name) && config_.flag("ensure_weight_tying"))) {
        continue;
      }
      if (const std::optional<std::string> part = part_with_copy(name); part && has_any_in(*part)) {
        refuse(name);
      }
    }
  }

  // If a module around the tensor has a copy of its own: that module's layer, or else its parent.
  std::optional<std::string> part_with_copy(const std::string& name) const {
    std::string part;
    bool is_layer = false;
    for (size_t at = 0, end = 0; (end = name.find('.', at)) != std::string::npos; at = end + 1) {
      if (config_.saves(name.substr(0, end))) return part;
      if (is_layer) continue;
      part = name.substr(0, end + 1);
      is_layer = name.find_first_not_of("0123456789", at) == end;
    }
    return std::nullopt;
  }

  // With a tensor that was trained whole, or saved because the vocabulary grew.
  void replace(const std::string& name, const Weight& saved) {
    const auto base = tensors_.find_base(name);
    if (base == tensors_.base.end()) {
      if (replace_experts(name, saved)) return;
      if (contains('.' + name, ".v_head.") || contains('.' + name, ".value_head.")) {
        tensors_.base.emplace(name, saved);  // as it would be in a merged checkpoint
        return;
      }
      // A tied head is saved along with its embedding.
      if (!names_main_head(name) || has_untied_head(checkpoint_.config())) {
        refuse_adapter_part(saved, "replaces no tensor of the base model");
      }
      tensors_.base.emplace(kHeadWeight, saved);
      return;
    }
    const Shape& shape = saved.shape();
    const ModelConfig config(checkpoint_.config(), checkpoint_.folder());
    if (shape != base->second.shape() &&
        (shape.empty() || config["vocab_size"].count() != shape[0])) {
      fail_input(
          "{} has the shape {}, but the base's has {}; if training added tokens, write their new "
          "count as \"vocab_size\" in a copy of the base's {} beside the adapter, or else use this "
          "adapter's own base",
          origin_of(saved.stored->name, saved.stored->data), to_string(shape),
          to_string(base->second.shape()), kConfigName);
    }
    if (shape != base->second.shape() && has_floats(base->second, 2)) {
      old_token_count_ = base->second.shape()[0];
    }
    count_dropped(dropped_, "tensors that the adapter replaces");
    base->second = saved;
  }

  // peft never saves BART's bias for the logits, and may save an embedding without its head.
  void refuse_old_vocabulary() const {
    for (const auto& [name, weight] : tensors_.base) {
      const Shape& shape = weight.shape();
      if (!has_floats(weight, 2) || weight.is_adapted) continue;
      const bool has_token_rows = is_head(name) || is_token_embedding(name);
      if ((has_token_rows && shape[0] == old_token_count_) ||
          (name == "final_logits_bias" && shape[1] == old_token_count_)) {
        refuse_adapter_part(weight, "is for the vocabulary that the adapter has resized");
      }
    }
  }

  // False unless this is a stack of experts whose matrices the base stores one by one.
  bool replace_experts(const std::string& name, const Weight& saved) {
    for (const ExpertParameter& parameter : kExpertParameters) {
      const std::string module = stem_of(name, fmt::format(".{}", parameter.name));
      const std::optional<ExpertStack> experts = find_stack(module, parameter);
      if (!experts || !has_floats(saved, 3) || experts->shape != saved.shape()) continue;
      const uint64_t rows = experts->weights[0]->shape()[0];
      for (size_t i = 0; i < experts->weights.size(); ++i) {
        Weight& weight = *experts->weights[i];
        weight.tensor = slice_rows(saved.tensor, i * rows, rows);
        weight.scales = nullptr;
      }
      count_dropped(dropped_, "tensors that the adapter replaces", experts->weights.size());
      return true;
    }
    return false;
  }

  // peft goes by the layer's class, whatever the flag says.
  bool is_conv1d(const std::string& module) const {
    return has_conv1d_name(module) &&
           (config_.flag("fan_in_fan_out") || uses_conv1d(checkpoint_.config(), module));
  }

  static Weight take_part(WeightsByName& parts, const std::string& key, const Shape& shape,
                          const Weight& sibling) {
    auto node = parts.extract(key);
    if (node.empty()) refuse_adapter_part(sibling, "has no " + key);
    if (!has_floats(node.mapped(), shape.size()) || node.mapped().shape() != shape) {
      refuse_adapter_part(node.mapped(),
                          fmt::format("is {} {}, expected floats of {}", node.mapped().encoding,
                                      to_string(node.mapped().shape()), to_string(shape)));
    }
    return std::move(node.mapped());
  }

  void apply(const std::string& module, WeightsByName& parts) {
    const Weight first = parts.begin()->second;
    std::vector<ExpertStack> stacks;
    for (const ExpertParameter& parameter : kExpertParameters) {
      if (!config_.targets_parameter(fmt::format("{}.{}", module, parameter.name))) continue;
      if (std::optional<ExpertStack> experts = find_stack(module, parameter)) {
        stacks.push_back(std::move(*experts));
      }
    }
    if (stacks.empty()) {
      apply_to_matrix(module, parts, first);
    } else {
      apply_to_stacks(stacks, parts, first);
    }
    if (!parts.empty()) {
      refuse_adapter_part(parts.begin()->second, "is not called for by its config");
    }
  }

  void apply_to_matrix(const std::string& module, WeightsByName& parts, const Weight& first) {
    const std::string name = module + ".weight";
    const auto found = tensors_.find_base(name);
    if (found == tensors_.base.end() || !has_floats(found->second, 2)) {
      refuse_adapter_part(first, "adapts no matrix of the base model");
    }
    const bool is_parameter = config_.targets_parameter(name);
    if (!is_parameter && !config_.targets(module)) {
      refuse_adapter_part(first, "is for a module that is no target");
    }
    Weight& base = found->second;
    for (const auto& [key, part] : parts) base.adapter_bytes += part.stored_bytes;
    const bool is_embedding = parts.contains("lora_embedding_A");
    if (is_embedding && is_token_embedding(name) &&
        is_among(checkpoint_.config()["model_type"].text(), kTypesWithNormedEmbeddings)) {
      fail_input(
          "{} acts after the embedding's norm, so no merged matrix computes the same; run the "
          "adapter unmerged, in peft",
          origin_of(first.stored->name, first.stored->data));
    }
    const bool is_transposed = is_embedding || (is_conv1d(module) && !is_parameter);
    const uint64_t outputs = base.shape()[is_transposed ? 1 : 0];
    const uint64_t inputs = base.shape()[is_transposed ? 0 : 1];
    const uint64_t rank = config_.rank_of(is_parameter ? name : module);
    const float scale = config_.scale_of(is_parameter ? name : module);
    const std::string stem = is_embedding ? "lora_embedding_" : "lora_";
    const Weight a = take_part(parts, stem + "A", {rank, inputs}, first);
    const Weight b = take_part(parts, stem + "B", {outputs, rank}, first);
    const LowRankUpdate update(a.tensor, b.tensor, is_transposed);
    base.tensor = plus_low_rank(base.tensor, update.left, update.right, scale);
    base.scales = nullptr;
    base.is_adapted = true;
    if (config_.flag("use_dora")) {
      // Each of an embedding's norms is over the whole vocabulary.
      if (is_embedding) config_.refuse("use_dora");
      const Weight norms = take_part(parts, "lora_magnitude_vector", {outputs}, first);
      const auto turned = [&](const TensorPtr& t) { return is_transposed ? transpose(t) : t; };
      base.tensor = turned(with_row_norms(turned(base.tensor), as_column(norms.tensor)));
    }
    if (config_.flag("lora_bias")) {
      add_bias(module, take_part(parts, "lora_B.bias", {outputs}, first).tensor, scale);
    }
  }

  std::optional<ExpertStack> find_stack(const std::string& module,
                                        const ExpertParameter& parameter) {
    const std::string name = fmt::format("{}.{}", module, parameter.name);
    if (const auto found = tensors_.find_base(name);
        found != tensors_.base.end() && has_floats(found->second, 3)) {
      return ExpertStack{name, {&found->second}, found->second.shape()};
    }
    const size_t step = parameter.matrices_per_expert;
    for (const auto& spelling : parameter.spellings) {
      std::vector<Weight*> weights;
      for (size_t i = 0;; ++i) {
        const auto found = tensors_.find_base(
            fmt::format("{}.{}.{}.weight", module, i / step, spelling.at(i % step)));
        if (found == tensors_.base.end() || !has_floats(found->second, 2) ||
            (i != 0 && found->second.shape() != weights[0]->shape())) {
          break;
        }
        weights.push_back(&found->second);
      }
      if (weights.empty() || weights.size() % step != 0) continue;
      const Shape& matrix = weights[0]->shape();
      return ExpertStack{name, weights, {weights.size() / step, step * matrix[0], matrix[1]}};
    }
    return std::nullopt;
  }

  void apply_to_stacks(std::span<const ExpertStack> stacks, WeightsByName& parts,
                       const Weight& first) {
    const auto nesting = [&](const ExpertStack& experts) -> std::string {
      return &experts == &stacks.back() ? "" : "base_layer.";
    };
    // Which way round the product goes depends on the experts' class and on the version of peft.
    // It is the same for all of a module's stacks, and any that is not square shows it.
    const auto oblong = std::ranges::find_if(
        stacks, [](const ExpertStack& experts) { return experts.shape[1] != experts.shape[2]; });
    if (oblong == stacks.end()) config_.refuse("target_parameters");
    const auto a = parts.find(nesting(*oblong) + "lora_A");
    const bool is_transposed = a != parts.end() && a->second.tensor->columns() == oblong->shape[1];
    for (const ExpertStack& experts : stacks) {
      const uint64_t ranks = experts.shape[0] * config_.rank_of(experts.name);
      const Shape a_shape{ranks, experts.shape[is_transposed ? 1 : 2]};
      const Shape b_shape{experts.shape[is_transposed ? 2 : 1], ranks};
      const Weight all_a = take_part(parts, nesting(experts) + "lora_A", a_shape, first);
      const Weight all_b = take_part(parts, nesting(experts) + "lora_B", b_shape, first);
      apply_to_stack(experts, all_a, all_b, is_transposed);
    }
  }

  // A is [experts, rank, inputs], and B [outputs, rank, experts].
  void apply_to_stack(const ExpertStack& experts, const Weight& a, const Weight& b,
                      bool is_transposed) {
    if (b.is_packed) refuse_adapter_part(b, "is quantized");
    const uint64_t count = experts.shape[0];
    const uint64_t outputs = b.shape()[0];
    const uint64_t rank = b.shape()[1] / count;
    const float scale = config_.scale_of(experts.name);
    const StoredTensor& by_expert =
        checkpoint_.transposer().transposed(*b.stored, {outputs * rank, count});
    const TensorPtr all_b = stored_tensor(by_expert.name, *by_expert.dtype->codec,
                                          {count * outputs, rank}, by_expert.data);
    const bool is_fused = experts.weights[0]->shape().size() == 3;
    const uint64_t rows = experts.weights[0]->shape()[is_fused ? 1 : 0];
    std::vector<TensorPtr> merged;
    for (uint64_t expert = 0; expert < count; ++expert) {
      const LowRankUpdate update(slice_rows(a.tensor, expert * rank, rank),
                                 slice_rows(all_b, expert * outputs, outputs), is_transposed);
      for (uint64_t row = 0; row < experts.shape[1]; row += rows) {
        const TensorPtr base = is_fused
                                   ? slice_rows(experts.weights[0]->tensor, expert * rows, rows)
                                   : experts.weights[merged.size()]->tensor;
        merged.push_back(
            plus_low_rank(base, slice_rows(update.left, row, rows), update.right, scale));
      }
    }
    if (is_fused) merged = {stack(merged)};
    for (size_t i = 0; i < merged.size(); ++i) {
      experts.weights[i]->tensor = merged[i];
      experts.weights[i]->scales = nullptr;
    }
    experts.weights[0]->adapter_bytes += a.stored_bytes + b.stored_bytes;
  }

  void add_bias(const std::string& module, const TensorPtr& addend, float scale) {
    const auto found = tensors_.find_base(module + ".bias");
    if (found == tensors_.base.end()) {
      fail_input(
          "{}: \"lora_bias\" adds a bias to {}, which has none; give the base a bias of zeros "
          "there, "
          "or run the adapter unmerged, in peft",
          config_.origin(), module);
    }
    if (found->second.tensor->shape() != addend->shape() || !found->second.is_numeric() ||
        config_.flag("use_dora")) {
      config_.refuse("lora_bias");
    }
    TensorPtr& bias = found->second.tensor;
    bias = plus_low_rank(bias, literal_floats(std::array{1.0F}), addend, scale);
  }

  const Checkpoint& checkpoint_;
  LoraConfig config_;
  std::vector<DroppedTensors>& dropped_;
  AdapterTensors tensors_;
  std::set<std::string> adapter_names_;
  uint64_t old_token_count_ = 0;  // 0 unless the adapter has resized the vocabulary
};

bool has_adapter(const Checkpoint& checkpoint) {
  return checkpoint.companion(kAdapterConfigName) != nullptr;
}

}  // namespace

void merge_adapter(const Checkpoint& checkpoint, std::vector<Weight>& weights,
                   std::vector<DroppedTensors>& dropped, std::vector<std::string>& notes) {
  if (!has_adapter(checkpoint)) {
    refuse_adapter_without_config(checkpoint, weights);
    return;
  }
  AdapterMerger merger(checkpoint, dropped);
  weights = merger.merge(std::move(weights));
  refuse_unknown_untying(checkpoint.config(), weights);
  notes.push_back(fmt::format("the LoRA adapter of {} is merged into {}",
                              checkpoint.companion(kAdapterConfigName)->path,
                              count_of(merger.module_count(), "module")));
  if (checkpoint.has_base_elsewhere()) notes.back() += " of " + checkpoint.folder();
}

}  // namespace kconv
