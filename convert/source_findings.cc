#include "convert/source_findings.h"

#include <algorithm>
#include <map>

namespace kconv {

void SourceFindings::add(const SourceFindings& other) {
  zeros.insert(zeros.end(), other.zeros.begin(), other.zeros.end());
  zeros = joined(std::move(zeros));
  checked.insert(other.checked.begin(), other.checked.end());
}

SourceFindings SourceFindings::carried_over(std::span<const SourceStamp> recorded,
                                            const PlanSource& source) const {
  const std::vector<const InputFile*> inputs = source.inputs();
  std::map<uint32_t, uint32_t> numbers;
  for (uint32_t i = 0; i < inputs.size(); ++i) {
    const auto same = std::ranges::find(recorded, SourceStamp::of(*inputs[i]));
    if (same != recorded.end()) numbers.emplace(same - recorded.begin(), i);
  }
  SourceFindings found;
  for (const SourceRange& range : zeros) {
    if (!numbers.contains(range.source)) continue;
    found.zeros.push_back({numbers.at(range.source), range.offset_bytes, range.size_bytes});
  }
  for (const uint32_t input : checked) {
    if (numbers.contains(input)) found.checked.insert(numbers.at(input));
  }
  return found;
}

}  // namespace kconv
