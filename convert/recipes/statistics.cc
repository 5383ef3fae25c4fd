#include "convert/recipes/statistics.h"

#include <fmt/format.h>

#include <set>
#include "convert/text.h"

namespace kconv {

Statistics::Statistics(const Imatrix& imatrix, bool compensates, bool is_tied,
                       const Planning& planning)
    : imatrix_(imatrix), compensates_(compensates), is_tied_(is_tied), planning_(planning) {
  cache_->set_memory(planning.cache_bytes());
}

float Statistics::sensitivity(std::string_view name) const {
  const auto found = imatrix_.sensitivities.find(name);
  return found == imatrix_.sensitivities.end() ? 0 : found->second;
}

// A tied embedding is also looked up, and there all its columns count alike.
float Statistics::ridge_for(std::string_view name, const Tensor& tensor) const {
  if (!is_tied_ || name != "token_embd.weight" || sensitivity(name) == 0) return 0;
  const double ratio = double{sensitivity(kLookUpName)} / sensitivity(name);
  return static_cast<float>(std::min(ratio / static_cast<double>(tensor.columns()), 0x1p60));
}

void Statistics::attach(Section& section, std::string_view entry_name) {
  const auto found = imatrix_.entries.find(entry_name);
  if (found == imatrix_.entries.end() || !section.is_encoded() || section.codec->is_float()) return;
  const auto& [name, entry] = *found;
  const Tensor& tensor = *section.tensor;
  const float ridge = ridge_for(name, tensor);
  std::shared_ptr<const Importance>& importance = importances_[&entry];
  if (!importance) importance = std::make_shared<Importance>(name, entry, tensor, ridge);
  section.importance = importance;

  // Without a ridge, an embedding's errors would be pushed to where only the head ignores them. And
  // a piece must hold whole rows.
  if (!compensates_ || !entry.covariance || !section.codec->compensates() ||
      (name == "token_embd.weight" && ridge == 0) || tensor.columns() > kPieceWeights / 2) {
    return;
  }
  std::shared_ptr<Covariance>& covariance = covariances_[{entry.covariance->name, ridge}];
  if (!covariance) {
    covariance = std::make_shared<Covariance>(*entry.covariance, tensor.columns(), ridge, cache_);
  }
  covariance->check_fit(section.name, tensor);
  section.covariance = covariance;
}

void Statistics::examine(std::span<const Section> sections, std::vector<std::string>& notes) {
  std::set<const Covariance*> used;
  for (const Section& section : sections) used.insert(section.covariance.get());
  std::vector<Covariance*> all;
  for (const auto& [key, covariance] : covariances_) {
    if (used.contains(covariance.get())) all.push_back(covariance.get());
  }
  if (all.empty()) return;
  planning_.run("factoring", all.size(), [&](size_t i) { all[i]->examine(); });

  const auto note = [&](uint64_t Covariance::Survey::* bands, std::string_view outcome) {
    uint64_t count = 0;
    std::string_view example;
    for (const Covariance* covariance : all) {
      if (count == 0) example = covariance->name();
      count += covariance->survey().*bands;
    }
    if (count == 0) return;
    notes.push_back(fmt::format("{}: {} of covariance would not factor, the first in {}, {}",
                                imatrix_.input->path, count_of(count, "band"), example, outcome));
  };
  note(&Covariance::Survey::damped, "until damped further");
  note(&Covariance::Survey::dropped, "even when damped, so rounding is not compensated there");
}

}  // namespace kconv
