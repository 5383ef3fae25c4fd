#include "convert/executor/job_state.h"

namespace kconv {

std::vector<SourceStamp> source_stamps(const Plan& plan) {
  std::vector<SourceStamp> stamps;
  for (const InputFile* input : plan.source.inputs()) stamps.push_back(SourceStamp::of(*input));
  return stamps;
}

uint64_t selected_bytes(const Plan& plan) {
  uint64_t total = 0;
  for (const PlannedFile& file : plan.files) total += file.is_selected ? file.size_bytes : 0;
  return total;
}

uint64_t finished_bytes(const Plan& plan, const JobState& state) {
  uint64_t total = 0;
  for (const PlannedFile& file : plan.files) {
    for (uint32_t i = file.first_piece; i < file.end_piece && file.is_selected; ++i) {
      if (state.digests[i]) total += plan.pieces[i].size_bytes;
    }
  }
  return total;
}

}  // namespace kconv
