#include "convert/recipes/forecaster.h"

#include <algorithm>

#include "convert/recipes/head_importance.h"
#include "convert/recipes/roles.h"
#include "convert/recipes/stakes.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr double kShrinkageCost = 100;  // fitted to measurements of heads

uint64_t stored_bytes(const Tensor& tensor, const Codec& type) {
  return round_up(type.bytes_for(element_count(tensor.shape())), kGgufAlignment);
}

// The tensor's own type, and those that are smaller. The ternary types and MXFP4 only suit weights
// that were trained for them.
std::vector<const Codec*> candidates_for(const Tensor& tensor) {
  const Codec& native = tensor.native_codec();
  std::vector<const Codec*> types{&native};
  const Codec* repack = tensor.smaller_repack();
  if (repack != nullptr) types.push_back(repack);
  for (const Codec& type : kCodecs) {
    if ((type.compensates() || type == kQ8_0 || type.is_float()) &&
        (repack == nullptr || type != *repack) && tensor.columns() % type.block_weights == 0 &&
        type.bytes_for(tensor.columns()) < native.bytes_for(tensor.columns())) {
      types.push_back(&type);
    }
  }
  return types;
}

// llama-quantize aborts on a recipe that gives these to an embedding or a head without an entry.
bool always_wants_entry(const Codec* type) {
  return *type == kIQ1_S || *type == kIQ2_XXS || *type == kIQ2_XS;
}

// The mean square of the factors that an engine multiplies the tensor's matrices by.
double square_scale(const Model& model, const std::string& name) {
  const TensorPtr scales = model.find(name.substr(0, name.rfind('.')) + ".scale");
  if (scales == nullptr || !scales->yields(kF32) || scales->rows() != 1) return 1;
  double sum = 0;
  for (const double scale : fetch_values(*scales, scales->whole())) sum += scale * scale;
  return sum / static_cast<double>(scales->columns());
}

}  // namespace

const Trial* Forecaster::Member::find(const Codec& type) const {
  const auto found =
      std::ranges::find_if(trials, [&](const Trial& trial) { return *trial.type == type; });
  return found == trials.end() ? nullptr : &*found;
}

// A likely token's row of the head points the way of the input, so there rounding does not average
// out as a probe's noise does: it shrinks the row, by its plain squared error.
double Forecaster::Member::loss(const Trial& trial) const {
  const double shrinkage =
      is_head ? trial.distortion.relative_rms() * trial.distortion.relative_rms() : 0;
  return std::min(stake * trial.relative_error() * (1 + kShrinkageCost * shrinkage), 1e200);
}

Forecaster::Forecaster(const Inputs& inputs, const Planning& planning)
    : sections_(inputs.sections.begin(), inputs.sections.end()) {
  const std::string_view architecture = inputs.model.metadata.string("general.architecture");
  const std::string_view head =
      inputs.model.find("output.weight") != nullptr ? "output.weight" : "token_embd.weight";
  for (size_t i = 0; i < sections_.size(); ++i) {
    const NamedTensor& named = inputs.model.tensors[i];
    const bool can_lose =
        is_quantizable(named, architecture) && (inputs.is_free[i] || !stays_f32(named));
    if (can_lose && element_count(named.tensor->shape()) != 0) {
      members_.push_back({i, named.name == head});
    }
  }
  run_trials(inputs, planning);
  form_groups();
}

void Forecaster::run_trials(const Inputs& inputs, const Planning& planning) {
  // Sections get statistics only for a type that has a use for them.
  std::vector<Section> searched = sections_;
  for (const Member& member : members_) {
    Section& section = searched[member.section];
    if (section.tensor->columns() % kColumnStep != 0) continue;
    section.codec = section.tensor->yields(kQ5_1) ? &kQ5_0 : &kQ5_1;
    planning.supervision.check();
    if (inputs.statistics != nullptr) {
      inputs.statistics->attach(section, inputs.entry_names[member.section]);
    }
  }
  if (!inputs.has_flat_head) estimate_head_importance(searched);

  planning.run("sampling", members_.size(), [&](size_t i) {
    const size_t place = members_[i].section;
    std::vector<const Codec*> types;
    if (inputs.is_free[place]) types = candidates_for(*searched[place].tensor);
    const Role role = role_of(sections_[place].name);
    if ((role == Role::kEmbedding || role == Role::kOutput) &&
        (inputs.statistics == nullptr ||
         !inputs.statistics->imatrix().entries.contains(inputs.entry_names[place]))) {
      std::erase_if(types, always_wants_entry);
    }
    if (std::ranges::none_of(types,
                             [&](const Codec* type) { return *type == *sections_[place].codec; })) {
      types.push_back(sections_[place].codec);
    }
    members_[i].trials = try_types(searched[place], types);
  });
  // A type that was asked for and cannot hold the weights is refused when they are encoded.
  std::erase_if(members_, [](const Member& member) { return member.trials.empty(); });

  std::vector<Exposure> exposures;
  for (const Member& member : members_) {
    const Section& section = searched[member.section];
    const Distortion& row = member.trials.front().distortion;
    const double scale = square_scale(inputs.model, section.name);
    exposures.push_back(
        {&section,
         inputs.entry_names[member.section],
         {.energy = row.energy * scale, .weighted_energy = row.weighted_energy * scale}});
  }
  const Stakes stakes = stakes_of(exposures, inputs.statistics);
  for (size_t i = 0; i < members_.size(); ++i) members_[i].stake = stakes.values[i];
  if (inputs.statistics == nullptr) return;
  basis_ = stakes.measured != 0 ? Forecast::Basis::kProbes : Forecast::Basis::kImportance;
}

// Fused kernels expect a gate and its up projection to have one type. Where the source has two
// already, only a type below both could be theirs.
void Forecaster::form_groups() {
  std::map<std::pair<std::string, uint32_t>, std::vector<size_t>> by_name;
  for (size_t i = 0; i < members_.size(); ++i) {
    const Section& section = sections_[members_[i].section];
    std::string name = section.name;
    if (const size_t at = name.find("ffn_up"); at != std::string::npos) {
      name.replace(at, 6, "ffn_gate");
    }
    by_name[{name, section.tensor->native_codec().gguf_id}].push_back(i);
  }
  for (const auto& [name, members] : by_name) {
    if (add_group(members)) continue;
    for (const size_t member : members) add_group({member});
  }
}

// False if they have no type in common.
bool Forecaster::add_group(std::vector<size_t> members) {
  Group group{std::move(members)};
  CostOptions costs;
  for (const Trial& first : members_[group.members.front()].trials) {
    Cost cost{0, 0};
    size_t count = 0;
    for (const size_t place : group.members) {
      const Member& member = members_[place];
      const Trial* trial = member.find(*first.type);
      if (trial == nullptr) break;
      cost.size_bytes += stored_bytes(*sections_[member.section].tensor, *first.type);
      cost.loss += member.loss(*trial);
      ++count;
    }
    if (count != group.members.size()) continue;
    group.types.push_back(first.type);
    costs.push_back(cost);
  }
  if (costs.empty()) return false;
  groups_.push_back(std::move(group));
  costs_.push_back(std::move(costs));
  return true;
}

std::vector<Section> Forecaster::sections_for(std::span<const size_t> choices) const {
  std::vector<Section> sections = sections_;
  for (size_t i = 0; i < groups_.size(); ++i) {
    for (const size_t member : groups_[i].members) {
      sections[members_[member].section].codec = groups_[i].types[choices[i]];
    }
  }
  return sections;
}

std::vector<size_t> Forecaster::smallest_choices() const {
  return allocate(costs_, frontier_of(costs_).front().size_bytes);
}

uint64_t Forecaster::bytes_besides_members(std::span<const Section> sections,
                                           const Sizer& size_of) const {
  uint64_t bytes = size_of(sections);
  for (const Member& member : members_) {
    bytes -= stored_bytes(*sections[member.section].tensor, *sections[member.section].codec);
  }
  return bytes;
}

uint64_t Forecaster::smallest_bytes(const Sizer& size_of) const {
  return size_of(sections_for(smallest_choices()));
}

std::vector<Section> Forecaster::fit(uint64_t target_bytes, const Sizer& size_of) const {
  const uint64_t least = frontier_of(costs_).front().size_bytes;
  require(target_bytes >= smallest_bytes(size_of));
  uint64_t room = least + target_bytes - smallest_bytes(size_of);
  // Larger tensors may need more splits, and each has a header.
  while (true) {
    std::vector<Section> sections =
        sections_for(allocate(costs_, room, room - std::min(room, target_bytes / 100)));
    const uint64_t size_bytes = size_of(sections);
    if (size_bytes <= target_bytes) return sections;
    const uint64_t besides = bytes_besides_members(sections, size_of);
    room = std::max(least, target_bytes - std::min(target_bytes, besides));
  }
}

Forecast Forecaster::forecast(std::span<const Section> sections, const Sizer& size_of) const {
  Forecast forecast{.basis = basis_, .frontier = frontier_of(costs_)};
  for (const Member& member : members_) {
    const Section& section = sections[member.section];
    const Trial* trial = member.find(*section.codec);
    if (trial == nullptr) continue;
    forecast.tensors[section.name] = {member.loss(*trial), member.stake, trial->distortion};
    forecast.loss += member.loss(*trial);
  }
  const uint64_t besides = bytes_besides_members(sections, size_of);
  for (Cost& point : forecast.frontier) point.size_bytes += besides;
  return forecast;
}

}  // namespace kconv
