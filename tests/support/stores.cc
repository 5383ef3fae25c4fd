#include "tests/support/stores.h"

#include <sstream>

#include "convert/stages/resident.h"
#include "tests/support/tensors.h"

namespace kconv {

std::string StoreTest::k31() const {
  if (exists(path("k31"))) return path("k31");
  copy_of("kimi-k3", "k31");
  for (const std::string& name : list_tree(k3_ + "/k31-overlay")) {
    write_file(path("k31/" + name), read_file(k3_ + "/k31-overlay/" + name));
  }
  return path("k31");
}

std::string StoreTest::successor() const {
  if (exists(path("successor"))) return path("successor");
  move_path(k31(), path("successor"));
  edit_tensors(path("successor"), [](RawTensors& tensors) {
    for (auto& [name, tensor] : tensors) {
      if (name.ends_with("w2.weight_packed") || name.ends_with("o_proj.weight")) {
        tensor.bytes[tensor.bytes.size() / 2] ^= 8;
      }
    }
  });
  return path("successor");
}

Hashes StoreTest::reference(const std::string& folder) {
  Hashes hashes;
  std::istringstream lines(read_file(data_path("kimi-k3/SHA256SUMS")));
  for (std::string hash, name; lines >> hash >> name;) {
    if (name.starts_with(folder)) hashes[name.substr(folder.size())] = hash;
  }
  return hashes;
}

void StoreTest::write_unrecorded_store(const std::string& name) const {
  const Checkpoint checkpoint(system_files(), k3_);
  run_job(system_files(), plan_meta(StoreSource(checkpoint), path(name + "/meta")), {});
  extract_experts(k3_, {.placement = {{path(name + "/experts")}}});
  write_spine(k3_, path(name + "/k3-spine.gguf"), {.primary_folder = "experts"});
  for (const char* part : {"/meta", "/experts", "/k3-spine.gguf"}) {
    remove_path(path(name + part + ".kconv"));
  }
}

JobReport extract_experts(const std::string& source, const ExtractOptions& options,
                          const JobOptions& job, FileSystem& files) {
  const Checkpoint checkpoint(files, source);
  return run_job(files, plan_experts(files, StoreSource(checkpoint), options), job);
}

JobReport write_spine(const std::string& source, const std::string& out,
                      const SpineOptions& options, FileSystem& files) {
  const Checkpoint checkpoint(files, source);
  return run_job(files, plan_spine(StoreSource(checkpoint), out, options), {});
}

}  // namespace kconv
