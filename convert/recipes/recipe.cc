#include "convert/recipes/recipe.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "convert/recipes/facts.h"
#include "convert/text.h"
#include "quant/error.h"

namespace kconv {
namespace {

class Chooser {
 public:
  Chooser(const Model& model, const TypeOptions& options, const Circumstances& circumstances)
      : model_(model),
        options_(options),
        mix_(*options.mix),
        architecture_(model.metadata.string("general.architecture")),
        is_from_gguf_(circumstances.is_from_gguf),
        is_tied_(model.find("output.weight") == nullptr),
        facts_(model, circumstances.layers, circumstances.is_calibrated),
        uses_(options.rules.size()) {}

  // Tensors must come in the order in which they are counted.
  TypeChoice choose(const NamedTensor& named) {
    const Role role = role_of(named.name);
    if (const Codec* fixed = fixed_type(named)) {
      match_rules(named, fixed);
      return {fixed, nullptr, TypeChoice::Source::kFixed};
    }
    const Codec* wanted = flagged_type(named, role);
    // This table follows the embedding's flag only where no rule names it.
    const bool is_flag_first = named.name != "per_layer_token_embd.weight";
    if (const TypeRule* rule = match_rules(named, is_flag_first ? wanted : nullptr, true)) {
      TypeChoice choice = fit(named, rule->type());
      if (rule->is_of_recipe()) choice.source = TypeChoice::Source::kRecipe;
      return choice;
    }
    const bool is_head = role == Role::kOutput || (role == Role::kEmbedding && is_tied_);
    if (wanted == nullptr && is_head && options_.output_type != nullptr) {
      wanted = options_.output_type;
      has_used_output_type_ = true;
    }
    if (wanted != nullptr) return fit(named, *wanted);
    if (options_.experts && is_routed_expert(named.name)) {
      return fit_within_native(named, options_.experts->routed);
    }
    TypeChoice choice = options_.experts && options_.experts->decides_rest
                            ? fit_within_native(named, &options_.experts->rest())
                            : choose_by_mix(named, role, is_head);
    choice.source = TypeChoice::Source::kMix;
    return choice;
  }

  // Refuses a rule that can have no effect, and notes what else has none.
  void account(std::vector<std::string>& notes) const {
    for (size_t i = 0; i < uses_.size(); ++i) {
      const TypeRule& rule = options_.rules[i];
      const Use& use = uses_[i];
      if (use.is_honoured) continue;
      if (use.is_outranked) {
        notes.push_back(fmt::format(
            "{}: \"{}\" has no effect, since an earlier rule or a flag decides all that it matches",
            rule.origin(), rule.text()));
      } else if (use.fixed_match.empty()) {
        fail_usage(
            "{}: \"{}\" matches no tensor; correct it, going by the names that --dry-run --tensors "
            "lists without it",
            rule.origin(), rule.text());
      } else {
        fail_usage(
            "{}: \"{}\" matches only tensors that are never quantized, such as {}; remove it",
            rule.origin(), rule.text(), use.fixed_match);
      }
    }
    if (kept_native_ != 0) {
      notes.push_back(
          fmt::format("{} tensor{} the source's type, which is no larger and loses nothing",
                      kept_native_, kept_native_ == 1 ? " keeps" : "s keep"));
    }
    const auto note_if = [&](bool is_idle, std::string_view flag, std::string_view tensor) {
      if (!is_idle) return;
      notes.push_back(fmt::format("{} has no effect, since the model has no {} for it to decide",
                                  flag, tensor));
    };
    note_if(options_.leaves_output && is_tied_, "--leave-output-tensor", "output.weight");
    note_if(options_.output_type != nullptr && !has_used_output_type_, "--output-tensor-type",
            "output.weight");
    note_if(options_.embedding_type != nullptr && !has_used_embedding_type_,
            "--token-embedding-type", "token_embd.weight");
  }

 private:
  struct Use {
    bool is_honoured = false;  // some tensor that it matches has its type
    bool is_outranked = false;
    std::string fixed_match;
  };

  // Null unless no option can change the tensor's type.
  const Codec* fixed_type(const NamedTensor& named) const {
    if (!is_from_gguf_ && stays_f32(named)) return &kF32;
    if (is_quantizable(named, architecture_)) return nullptr;
    const bool is_cast = !is_from_gguf_ && mix_.base != nullptr && mix_.base->is_float();
    return is_cast ? mix_.base : &named.tensor->native_codec();
  }

  const Codec* flagged_type(const NamedTensor& named, Role role) {
    if (role == Role::kEmbedding) {
      has_used_embedding_type_ = true;
      return options_.embedding_type;
    }
    if (role != Role::kOutput) return nullptr;
    if (options_.leaves_output) return &named.tensor->native_codec();
    has_used_output_type_ = true;
    return options_.output_type;
  }

  // The first rule that matches, or null if none does or the type is `decided` already.
  const TypeRule* match_rules(const NamedTensor& named, const Codec* decided,
                              bool is_free = false) {
    const TypeRule* first = nullptr;
    for (size_t i = 0; i < uses_.size(); ++i) {
      const TypeRule& rule = options_.rules[i];
      Use& use = uses_[i];
      if ((decided != nullptr && use.is_honoured) || !rule.matches(named.name)) continue;
      if (decided == nullptr) {
        first = &rule;
        decided = &rule.type();
      }
      use.is_honoured = use.is_honoured || *decided == rule.type();
      use.is_outranked = use.is_outranked || is_free;
      if (!is_free && use.fixed_match.empty()) use.fixed_match = named.name;
    }
    return first;
  }

  TypeChoice choose_by_mix(const NamedTensor& named, Role role, bool is_head) {
    if (mix_.base == nullptr) return {&named.tensor->native_codec()};
    if (options_.is_pure || mix_.base->is_float()) return fit(named, *mix_.base);
    if (needs_q8_0(named.name, architecture_)) return fit_within_native(named, &kQ8_0);

    const Shape& shape = named.tensor->shape();
    uint32_t facts = facts_.next(named, role);
    if (options_.uses_mixes_of_0_1 && shape.size() > 2 && shape[shape.size() - 3] > 1) {
      facts |= kRouted;
    }
    const Codec& type = mix_.type_for(is_head ? Role::kOutput : role, facts);
    const bool is_ragged_head =
        is_head && type != kQ8_0 && named.tensor->columns() % mix_.base->block_weights != 0;
    const TypeChoice choice =
        is_ragged_head ? TypeChoice{fit(named, kQ8_0).type, &type} : fit(named, type);
    return options_.uses_mixes_of_0_1 ? choice : prefer_repack(named, choice);
  }

  TypeChoice fit_within_native(const NamedTensor& named, const Codec* wanted) {
    if (wanted == nullptr) return {&named.tensor->native_codec()};
    return prefer_repack(named, fit(named, *wanted));
  }

  // As many bits as the source has, or more, would only add error or bytes.
  TypeChoice prefer_repack(const NamedTensor& named, const TypeChoice& choice) {
    const Codec& native = named.tensor->native_codec();
    const uint64_t columns = named.tensor->columns();
    const auto fits = [&](const Codec& type) {
      return type.bytes_for(columns) <= choice.type->bytes_for(columns);
    };
    if (native.is_float()) return choice;
    const Codec* smaller = options_.uses_mixes_of_0_1 ? nullptr : named.tensor->smaller_repack();
    const Codec& repack = smaller != nullptr && !fits(native) ? *smaller : native;
    if (!fits(repack)) return choice;
    if (*choice.type != repack) ++kept_native_;
    return {&repack};
  }

  static TypeChoice fit(const NamedTensor& named, const Codec& wanted) {
    if (wanted.encoder == nullptr && !named.tensor->yields(wanted)) {
      fail_usage(
          "tensor \"{}\" would become {}, which kconv can copy but not make; choose another "
          "type",
          named.name, wanted.name);
    }
    const uint64_t columns = named.tensor->columns();
    if (columns % wanted.block_weights == 0) return {&wanted};
    return {&fallback_for(wanted, columns), &wanted};
  }

  const Model& model_;
  const TypeOptions& options_;
  const Mix& mix_;
  std::string_view architecture_;
  bool is_from_gguf_;
  bool is_tied_;
  Facts facts_;
  std::vector<Use> uses_;  // for each rule
  uint64_t kept_native_ = 0;
  bool has_used_output_type_ = false;
  bool has_used_embedding_type_ = false;
};

// The label of the type that most weights have.
uint32_t commonest_file_type(const Model& model, std::span<const TypeChoice> choices) {
  constexpr uint32_t kNvfp4FileType = 39;  // no mix has these
  constexpr uint32_t kF8FileType = 42;
  std::map<uint32_t, uint64_t> weights{{0, 0}};
  for (size_t i = 0; i < choices.size(); ++i) {
    const uint64_t count = element_count(model.tensors[i].tensor->shape());
    if (*choices[i].type == kNVFP4) weights[kNvfp4FileType] += count;
    if (*choices[i].type == kF8_E4M3) weights[kF8FileType] += count;
    const auto mix = std::ranges::find_if(all_mixes(), [&](const Mix& row) {
      return row.base != nullptr && *row.base == *choices[i].type;
    });
    if (mix == all_mixes().end()) continue;
    weights[mix->file_type] += count;
  }
  return std::ranges::max_element(weights, {}, [](const auto& entry) { return entry.second; })
      ->first;
}

void note_fallbacks(Recipe& recipe) {
  std::map<std::pair<std::string_view, std::string_view>, uint64_t> counts;
  for (const auto [type, fallback_from, source] : recipe.choices) {
    if (fallback_from != nullptr) ++counts[{fallback_from->name, type->name}];
  }
  for (const auto& [change, count] : counts) {
    recipe.notes.push_back(fmt::format("{} is used for {} whose rows do not divide into {} blocks",
                                       change.second, count_of(count, "tensor"), change.first));
  }
}

void note_rounding(const Model& model, Recipe& recipe) {
  std::map<std::string_view, uint64_t> counts;
  for (size_t i = 0; i < recipe.choices.size(); ++i) {
    const Tensor& tensor = *model.tensors[i].tensor;
    const Codec& type = *recipe.choices[i].type;
    if (type == tensor.native_codec() && type != tensor.exact_codec()) ++counts[type.name];
  }
  for (const auto& [type, count] : counts) {
    recipe.notes.push_back(
        fmt::format("{} is used for {} that no block type holds; any rounding is listed as "
                    "error, and --type F32 avoids it",
                    type, count_of(count, "packed tensor")));
  }
}

}  // namespace

const Codec& ExpertTypes::rest() const {
  return routed != nullptr && routed->block_bytes * 2 < routed->block_weights ? kQ6_K : kQ8_0;
}

Recipe choose_types(const Model& model, const TypeOptions& options,
                    const Circumstances& circumstances) {
  if (options.experts &&
      std::ranges::none_of(model.tensors, is_routed_expert, &NamedTensor::name)) {
    fail_usage("--experts: {} has no routed experts; use --type or --target-size",
               model.metadata.origin());
  }
  std::vector<size_t> order(model.tensors.size());
  std::iota(order.begin(), order.end(), 0);
  if (!circumstances.counts_in_file_order) {
    std::ranges::sort(order, {}, [&](size_t i) {
      const LayerName name(model.tensors[i].name);
      return std::pair(name.layer, name.rest);
    });
  }
  Chooser chooser(model, options, circumstances);
  Recipe recipe{.choices = std::vector<TypeChoice>(order.size()),
                .file_type = options.mix->file_type};
  for (const size_t i : order) recipe.choices[i] = chooser.choose(model.tensors[i]);
  chooser.account(recipe.notes);
  note_fallbacks(recipe);
  if (options.mix->base != nullptr) return recipe;
  note_rounding(model, recipe);
  recipe.file_type = commonest_file_type(model, recipe.choices);
  std::vector<TypeChoice> own;
  for (const NamedTensor& named : model.tensors) own.push_back({&named.tensor->native_codec()});
  recipe.changes_commonest_type = recipe.file_type != commonest_file_type(model, own);
  return recipe;
}

}  // namespace kconv
