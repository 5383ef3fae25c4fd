// The tensors of a base model and of its LoRA adapter, while they are being merged.
#pragma once

#include <map>

#include "convert/sources/weights.h"

namespace kconv {

inline constexpr const char* kHeadWeight = "lm_head.weight";

using WeightsByName = std::map<std::string, Weight>;

struct AdapterTensors {
  // By the name that the loaded model has for it.
  WeightsByName::iterator find_base(const std::string& name);

  WeightsByName base;
  WeightsByName saved;                           // whole tensors that the adapter brings
  std::map<std::string, WeightsByName> modules;  // each with its parts of LoRA
  WeightsByName tokens;                          // by module, the rows that were trained whole
};

bool has_floats(const Weight& weight, size_t dimensions);
bool is_head(const std::string& name);
bool is_token_embedding(const std::string& name);

[[noreturn]] void refuse_adapter_part(const Weight& part, std::string_view cause);

}  // namespace kconv
