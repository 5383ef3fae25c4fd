// Tries types on each tensor, to choose them for a size or to say what a choice will cost.
#pragma once

#include "convert/models/architecture.h"
#include "convert/recipes/forecast.h"
#include "convert/recipes/statistics.h"
#include "convert/recipes/trials.h"

namespace kconv {

class Forecaster {
 public:
  struct Inputs {
    const Model& model;
    std::span<const Section> sections;  // one for each of its tensors, without statistics
    std::span<const std::string> entry_names;
    std::vector<bool> is_free;  // whether other types than a section's own are to be tried
    Statistics* statistics;     // may be null
    bool has_flat_head;
  };
  // The bytes of all the files that these sections would make.
  using Sizer = std::function<uint64_t(std::span<const Section>)>;

  Forecaster(const Inputs& inputs, const Planning& planning);

  uint64_t smallest_bytes(const Sizer& size_of) const;
  // The sections with their best types, for a target that is at least that.
  std::vector<Section> fit(uint64_t target_bytes, const Sizer& size_of) const;
  // Each section has the type that it came with, or one that fit() gave it.
  Forecast forecast(std::span<const Section> sections, const Sizer& size_of) const;

 private:
  struct Member {
    size_t section;
    bool is_head;
    std::vector<Trial> trials;
    double stake = 0;

    // Null if the type was not tried.
    const Trial* find(const Codec& type) const;
    double loss(const Trial& trial) const;
  };
  // Tensors that must have one type.
  struct Group {
    std::vector<size_t> members;
    std::vector<const Codec*> types;
  };

  void run_trials(const Inputs& inputs, const Planning& planning);
  void form_groups();
  bool add_group(std::vector<size_t> members);
  std::vector<Section> sections_for(std::span<const size_t> choices) const;
  std::vector<size_t> smallest_choices() const;
  uint64_t bytes_besides_members(std::span<const Section> sections, const Sizer& size_of) const;

  std::vector<Section> sections_;
  std::vector<Member> members_;
  std::vector<Group> groups_;
  std::vector<CostOptions> costs_;  // of each group's types
  Forecast::Basis basis_ = Forecast::Basis::kWeights;
};

}  // namespace kconv
