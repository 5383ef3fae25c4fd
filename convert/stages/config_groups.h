// The quantization_config of a compressed-tensors checkpoint that kconv writes.
#pragma once

#include <map>
#include <optional>
#include <set>

#include "formats/json.h"
#include "quant/group_codes.h"

namespace kconv {

// Symmetric integers with a scale for each group of a row.
struct GroupType {
  unsigned bits;
  unsigned group_weights;
  bool is_packed = true;  // if not, it has 8 bits, and is a weight of I8

  // In any letter case. Empty unless the name starts with "int"; a usage error if it goes on badly.
  static std::optional<GroupType> parse(std::string_view name);
  std::string name() const;
  CodeForm form() const;
  auto operator<=>(const GroupType&) const = default;
};

// By module, with no type for a matrix that stays as floats.
using ModuleTypes = std::map<std::string, std::optional<GroupType>>;

// Linear layers have the `usual` type unless the result says otherwise. The `embeddings` among the
// modules are not linear layers, so they are named whatever their type.
Json describe_groups(const GroupType& usual, const ModuleTypes& modules,
                     const std::set<std::string>& embeddings, std::string_view also_ignored);

}  // namespace kconv
