#include "convert/executor/job_state.h"

#include "formats/json_writer.h"

namespace kconv {

std::vector<SourceStamp> source_stamps(const Plan& plan) {
  std::vector<SourceStamp> stamps;
  for (const InputFile* input : plan.source.inputs()) stamps.push_back(SourceStamp::of(*input));
  return stamps;
}

Hash config_hash(const PlanSource& source) {
  std::string text;
  if (const Checkpoint* checkpoint = source.checkpoint) {
    text = JsonWriter().value(checkpoint->config()).finish();
    const Json adapter = checkpoint->companion_json(kAdapterConfigName);
    if (!adapter.is_null()) text += JsonWriter().value(adapter).finish();
  }
  return hash_of(bytes_of(text));
}

uint64_t share_bytes(const JobContext& job) {
  uint64_t total = 0;
  for (size_t i = 0; i < job.share.size(); ++i) {
    total += job.share[i] ? job.plan.files[i].size_bytes : 0;
  }
  return total;
}

uint64_t finished_bytes(const JobContext& job, const JobState& state) {
  uint64_t total = 0;
  for (size_t index = 0; index < job.share.size(); ++index) {
    const PlannedFile& file = job.plan.files[index];
    for (uint32_t i = file.first_piece; i < file.end_piece && job.share[index]; ++i) {
      if (state.digests[i]) total += job.plan.pieces[i].size_bytes;
    }
  }
  return total;
}

}  // namespace kconv
