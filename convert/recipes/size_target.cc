#include "convert/recipes/size_target.h"

#include <algorithm>
#include <cmath>

#include "convert/recipes/recipe_file.h"
#include "quant/error.h"

namespace kconv {
namespace {

double weights_in(const Model& model) {
  double weights = 0;
  for (const NamedTensor& named : model.tensors) {
    weights += static_cast<double>(element_count(named.tensor->shape()));
  }
  return weights;
}

}  // namespace

uint64_t SizeTarget::bytes_for(const Model& model) const {
  if (size_bytes != 0) return size_bytes;
  return static_cast<uint64_t>(bits_per_weight * weights_in(model) / 8);
}

std::vector<TypeRule> fit_to_target(const SizeTarget& target, const Model& model,
                                    const Recipe& recipe, const Forecaster& forecaster,
                                    const Forecaster::Sizer& size_of, Plan& plan) {
  const uint64_t target_bytes = target.bytes_for(model);
  if (const uint64_t least = forecaster.smallest_bytes(size_of); target_bytes < least) {
    const bool has_pins = std::ranges::any_of(recipe.choices, [](const TypeChoice& choice) {
      return choice.source == TypeChoice::Source::kUser ||
             choice.source == TypeChoice::Source::kRecipe;
    });
    fail_usage(
        "{}: {} cannot be made smaller than {} bytes, or {:.3f} bits per weight; ask for that or "
        "more{}",
        target.flag(), plan.artifact, least,
        std::ceil(8000 * static_cast<double>(least) / weights_in(model)) / 1000,
        has_pins ? ", or fix fewer tensors' types" : "");
  }

  const std::vector<Section> sections = forecaster.fit(target_bytes, size_of);
  std::vector<const Section*> chosen;
  for (size_t i = 0; i < sections.size(); ++i) {
    if (recipe.choices[i].source == TypeChoice::Source::kMix) chosen.push_back(&sections[i]);
  }
  if (size_of(sections) < target_bytes - target_bytes / 100) {
    const bool is_native = std::ranges::all_of(chosen, [](const Section* section) {
      return *section->codec == section->tensor->native_codec();
    });
    plan.notes.push_back(fmt::format("{}: the output is over 1% smaller, since {}", target.flag(),
                                     is_native ? "more bytes would hold nothing more of the source"
                                               : "no wider types that fit would improve it"));
  }
  std::vector<TypeRule> rules;
  for (std::string& rule : rules_for(chosen)) {
    rules.emplace_back(std::move(rule), std::string(target.flag()), true);
  }
  return rules;
}

}  // namespace kconv
