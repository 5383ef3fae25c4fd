// Which tensors an importance matrix serves, and which cannot do without one.
#pragma once

#include "convert/plan.h"
#include "convert/recipes/mixes.h"

namespace kconv {

// Leaves the entries whose names contain one of `parts`, or with `excludes` none of them. A part
// that no name contains is a usage error.
void select_entries(Imatrix& imatrix, std::span<const std::string> parts, bool excludes);

// Gives each section that is encoded as blocks its importance, from the entry with its name in
// `entry_names`. Refuses a missing entry that the mix needs, and tells the plan of other gaps.
void calibrate(std::span<Section> sections, std::span<const std::string> entry_names,
               const Imatrix& imatrix, const Mix& mix, Plan& plan);

// Without any imatrix: what is wrong with that, or empty if nothing is.
std::string want_of_imatrix(std::span<const Section> sections, const Mix& mix);

// Of routed experts, each counted once however many of its matrices were not reached.
uint64_t count_unreached_experts(std::span<const Section> sections);

// The quantize.imatrix keys, as llama-quantize writes them, but without any folder.
void describe_imatrix(const Imatrix& imatrix, GgufMetadata& metadata);

}  // namespace kconv
