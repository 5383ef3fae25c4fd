// Each stage from a path to finished output.
#pragma once

#include "convert/executor/job.h"
#include "convert/stages/dequant.h"
#include "convert/stages/extract.h"
#include "convert/stages/quantize.h"

namespace kconv {

inline JobReport dequant(const std::string& source, const std::string& out,
                         const DequantOptions& options = {}, const JobOptions& job = {},
                         FileSystem& files = system_files()) {
  const Checkpoint checkpoint(files, source);
  return run_job(files, plan_dequant(Weights(checkpoint), out, options), job);
}

inline JobReport quantize(const std::string& source, const std::string& out,
                          const QuantizeOptions& options = {}, const JobOptions& job = {},
                          FileSystem& files = system_files()) {
  const Checkpoint checkpoint(files, source);
  return run_job(files, plan_quantize(Weights(checkpoint), out, options), job);
}

inline JobReport extract(const std::string& source, const std::string& out,
                         const ExtractOptions& options = {}, const JobOptions& job = {},
                         FileSystem& files = system_files()) {
  const Checkpoint checkpoint(files, source);
  return run_job(files, plan_store(files, StoreSource(checkpoint), out, options), job);
}

}  // namespace kconv
