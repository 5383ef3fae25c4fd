// A fixture for tests of what verify makes of an artifact.
#pragma once

#include "tests/support/ggufs.h"
#include "tests/support/stores.h"
#include "verify/verify.h"

namespace kconv {

class FalsePass : public StoreTest {
 protected:
  // A writable copy of the one model of a case in tests/data/checkpoints.
  std::string case_model(const std::string& name) const {
    for (const std::string& file : list_tree(data_path("checkpoints/" + name))) {
      const size_t slash = file.find('/');
      if (slash == std::string::npos) continue;
      return copy_of("checkpoints/" + name + "/" + file.substr(0, slash), name);
    }
    return "";
  }

  Verdict verdict(const std::string& name, const VerifyOptions& options) const {
    return verify_artifact(system_files(), path(name), options);
  }
  // Each as its kind, and its key or tensor.
  std::vector<std::string> problems(const std::string& name, const VerifyOptions& options) const {
    std::vector<std::string> found;
    for (const Problem& problem : verdict(name, options).problems) {
      found.push_back(fmt::format("{} {}{}", name_of(problem.kind), problem.key, problem.tensor));
    }
    return found;
  }

  uint64_t middle_of(const std::string& gguf, std::string_view name) const {
    const GgufModel model = read_gguf(system_files(), path(gguf));
    const Extent& data = std::ranges::find(model.tensors, name, &GgufTensor::name)->data;
    return data.offset_bytes + data.size_bytes / 2;
  }
};

}  // namespace kconv
