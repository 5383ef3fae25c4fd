// Deletes each source shard once everything that is made from it is safe.
#pragma once

#include "convert/consumption.h"
#include "convert/executor/output_set.h"

namespace kconv {

class Consumer {
 public:
  // The job has a consumption. Both must outlive this.
  Consumer(const JobContext& job, JobState& state);

  // Checks the whole source while nothing is gone, and saves what a later run needs in its place.
  // It may decide to keep the source.
  void prepare();
  // No piece may be under way. `outputs` is null once the job has its manifest.
  void delete_finished_shards(OutputSet* outputs);
  void add_to(JobReport& report) const;

 private:
  using Shard = Consumption::Shard;

  std::vector<const Shard*> finished_shards();
  void lock_shards() const;
  void expect_in_place(const InputFile& input) const;
  void save_remains() const;
  bool delete_shard(const Shard& shard);
  void read_back(std::span<const uint32_t> wanted, OutputSet* outputs);

  const JobContext& job_;
  JobState& state_;
  const Consumption& consumption_;
  std::vector<const Shard*> waiting_;
  std::vector<uint32_t> other_pieces_;  // headers and small files
  std::vector<bool> is_read_back_;      // by piece
  std::vector<std::string> deleted_;
  std::vector<std::string> warnings_;
};

}  // namespace kconv
