// The config_groups of compressed-tensors: how weights are quantized, and which modules by which.
#pragma once

#include <optional>
#include <vector>

#include "convert/regex.h"
#include "convert/sources/model_config.h"

namespace kconv {

struct Scheme {
  unsigned bits = 8;
  bool is_float = false;
  bool is_symmetric = true;
  bool is_reordered = false;
  // The weights that share a scale, with 0 for all the rows or all the columns.
  uint64_t block_rows = 0;
  uint64_t block_columns = 0;

  bool is_by_group() const { return block_rows == 1 && block_columns != 0; }
  bool operator==(const Scheme&) const = default;
};

class Schemes {
 public:
  // Refuses settings that change what the weights mean in a way that is not supported.
  explicit Schemes(const ModelConfig& settings);

  // No two are alike.
  const std::vector<Scheme>& all() const { return all_; }
  // The one that targets the module by name or pattern. Failing that, those that may: what class a
  // module has is known only to the model's code.
  std::vector<Scheme> candidates(const std::string& module) const;
  // The one that targets the module by the name that transformers gives it on loading.
  std::optional<Scheme> of_loaded_name(const std::string& module) const;

 private:
  std::optional<Scheme> naming(const std::string& module) const;

  struct Target {
    std::string text;
    Regex pattern;  // if the text starts with "re:"
    Scheme scheme;
  };

  std::string origin_;
  std::vector<Scheme> all_;
  std::vector<Target> targets_;  // in the order in which they are tried
};

}  // namespace kconv
