// Jobs that delete their source, and are stopped on the way.
#pragma once

#include "convert/consumption.h"
#include "tests/support/files.h"
#include "tests/support/jobs.h"
#include "tests/support/watched_files.h"

namespace kconv {

using Planner = std::function<Plan(const Checkpoint&)>;

inline JobReport consume(FileSystem& files, const std::string& source, const std::string& out,
                         const Planner& plan_from) {
  ConsumableFiles consumable(files, remains_folder_for(files, out, ""));
  const Checkpoint checkpoint(consumable, source);
  const Plan plan = plan_from(checkpoint);
  const Consumption consumption(files, consumable, plan);
  return run_job(files, plan, {.consumption = &consumption, .most_batch_pieces = 1});
}

// Once that shard is deleted, the job does no more than give up its locks.
inline void consume_until_gone(const std::string& source, const std::string& out,
                               const Planner& plan_from, const std::string& shard) {
  WatchedFiles files;
  files.before = [&](std::string_view, const std::string& where) {
    if (!exists(shard) && !where.ends_with(".lock")) fail_resource("killed");
  };
  EXPECT_EQ(failure_of(ErrorKind::kResource, [&] { consume(files, source, out, plan_from); }),
            "killed");
}

inline void dequant_until_gone(const std::string& source, const std::string& out,
                               const DequantOptions& options, const std::string& shard) {
  consume_until_gone(
      source, out,
      [&](const Checkpoint& from) { return plan_dequant(Weights(from), out, options); }, shard);
}

}  // namespace kconv
