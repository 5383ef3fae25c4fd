// The tiny Kimi K3, its relatives, and stores made of them.
#pragma once

#include "convert/stages/spine.h"
#include "tests/support/files.h"
#include "tests/support/jobs.h"

namespace kconv {

class StoreTest : public ScratchTest {
 protected:
  const std::string k3_ = data_path("kimi-k3");

  std::string k31() const;
  // K3.1 with other weights in every expert and every attention.
  std::string successor() const;
  // What the reference tools wrote in this folder, by name within it.
  static Hashes reference(const std::string& folder);
  // A store as those tools leave it: experts/, meta/ and k3-spine.gguf, and no manifests.
  void write_unrecorded_store(const std::string& name) const;
};

JobReport extract_experts(const std::string& source, const ExtractOptions& options,
                          const JobOptions& job = {}, FileSystem& files = system_files());
JobReport write_spine(const std::string& source, const std::string& out,
                      const SpineOptions& options, FileSystem& files = system_files());

}  // namespace kconv
