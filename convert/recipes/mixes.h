// llama-quantize's named choices of a type for each tensor, as a table.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "convert/recipes/roles.h"

namespace kconv {

// What a mix can ask about a tensor and its model. A tensor is number i of n of its role: see Facts
// in facts.h for how they are counted.
enum Fact : uint16_t {
  kFirstTwo = 1 << 0,        // i < 2
  kFirstFour = 1 << 1,       // i < 4
  kFirstSixteenth = 1 << 2,  // i < n / 16
  kFirstEighth = 1 << 3,     // i < n / 8
  kLastEighth = 1 << 4,      // i >= 7 n / 8
  kSensitive = 1 << 5,       // in either eighth, or every third between
  kFirstFew = 1 << 6,        // in the first eighth, with routed and shared tensors each counted
  kRouted = 1 << 7,          // it holds routed experts
  kGroupedQuery = 1 << 8,    // four or more query heads share each key and value
  kFourExperts = 1 << 9,     // or more
  kEightExperts = 1 << 10,   // exactly
  kCalibrated = 1 << 11,     // there is an imatrix
  kFalcon = 1 << 12,
  k70B = 1 << 13,
};

struct MixRule {
  Role role;
  const Codec* type;
  uint32_t all_of = 0;  // facts
  uint32_t none_of = 0;
};

struct Mix {
  enum class Family : uint8_t {
    kOrdinary,     // the keys and values of models with 8 experts or of 70B are widened further
    kLowBit,       // its own rules say all
    kExpertsOnly,  // the base type is for routed experts, and all else is Q8_0
  };

  std::string_view name;
  uint32_t file_type;          // the value of general.file_type
  const Codec* base;           // null to keep each tensor's own values
  std::vector<MixRule> rules;  // the first that holds gives the type, and otherwise the base
  Family family = Family::kOrdinary;

  // Before any fallback. The mix must be of blocks.
  const Codec& type_for(Role role, uint32_t facts) const;
  // Whether llama-quantize refuses to make a tensor of this type without an importance.
  bool needs_importance(Role role, const Codec& type) const;
};

std::span<const Mix> all_mixes();
// Ignores case, and knows Q4_K for Q4_K_M, and the file types' numbers. Null if unknown.
const Mix* find_mix(std::string_view name);
// The same, but an unknown name is a usage error.
const Mix& mix_named(std::string_view name);
// Of those that can be written.
std::string mix_names();

// Ignores case. An unknown name is a usage error.
const Codec& type_named(std::string_view name);

// For rows that do not divide into the wanted type's blocks.
const Codec& fallback_for(const Codec& wanted, uint64_t columns);

}  // namespace kconv
