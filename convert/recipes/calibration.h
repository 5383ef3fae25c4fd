// Which tensors an importance matrix serves, and which cannot do without one.
#pragma once

#include <set>

#include "convert/recipes/recipe.h"
#include "convert/recipes/statistics.h"

namespace kconv {

// Leaves the entries whose names contain one of `parts`, or with `excludes` none of them. A part
// that no name contains is a usage error.
void select_entries(Imatrix& imatrix, std::span<const std::string> parts, bool excludes);

// The sections whose types do badly without an importance matrix.
struct ImportanceNeeds {
  ImportanceNeeds(std::span<const Section> sections, const Recipe& recipe, const Mix& mix);

  // Without any imatrix: what is wrong with that, or empty if nothing is.
  std::string complaint(std::span<const Section> sections) const;

  std::set<size_t> firm;
  std::set<size_t> excused;  // by a rule of a recipe
};

// Gives each section that is encoded as blocks its statistics, from the entry with its name in
// `entry_names`. Refuses a missing entry for a firm need, and tells the plan of other gaps.
void calibrate(std::span<Section> sections, std::span<const std::string> entry_names,
               Statistics& statistics, const ImportanceNeeds& needs, Plan& plan);

// Refuses an imatrix that has none of these entries.
void check_same_model(const Imatrix& imatrix, std::span<const std::string> entry_names);

// Of routed experts, each counted once however many of its matrices were not reached.
uint64_t count_unreached_experts(std::span<const Section> sections);

// The quantize.imatrix keys, as llama-quantize writes them, but without any folder.
void describe_imatrix(const Imatrix& imatrix, GgufMetadata& metadata);

}  // namespace kconv
