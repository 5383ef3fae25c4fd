#include "convert/sources/trained_tokens.h"

#include <algorithm>

#include "convert/graph/folded.h"
#include "convert/sources/settings_keys.h"
#include "quant/error.h"

namespace kconv {
namespace {

void replace_rows(Weight& matrix, const std::vector<uint64_t>& tokens, const Weight& rows) {
  if (!has_floats(matrix, 2) || !has_floats(rows, 2) ||
      rows.shape() != Shape{tokens.size(), matrix.shape()[1]} ||
      std::ranges::max(tokens) >= matrix.shape()[0]) {
    refuse_adapter_part(rows, "does not fit \"trainable_token_indices\" and the base's vocabulary");
  }
  matrix.tensor = with_rows_replaced(matrix.tensor, tokens, rows.tensor);
  matrix.scales = nullptr;
  matrix.adapter_bytes += rows.stored_bytes;
}

}  // namespace

void merge_trained_tokens(const LoraConfig& lora, TiedHead& tied_head, AdapterTensors& tensors) {
  if (lora.trains_tokens() && tensors.tokens.empty()) {
    fail_input("{}: has \"trainable_token_indices\", but no such rows are there; save it again",
               lora.origin());
  }
  const bool is_tied = tied_head.is_tied();
  const bool has_embedding = std::ranges::any_of(tensors.tokens, [](const auto& entry) {
    return is_token_embedding(entry.first + ".weight");
  });
  for (const auto& [module, rows] : tensors.tokens) {
    const std::string name = module + ".weight";
    // What peft computes for these depends on the order of its wrappers.
    if (tied_head.changes(name) ||
        (is_tied && (tied_head.changes(kHeadWeight) || !has_embedding))) {
      lora.refuse("trainable_token_indices");
    }
    if (is_tied && is_head(name)) continue;
    const auto matrix = tensors.find_base(name);
    if (matrix == tensors.base.end()) {
      refuse_adapter_part(rows, "adapts no matrix of the base model");
    }
    const std::vector<uint64_t> tokens = lora.tokens_of(module);
    replace_rows(matrix->second, tokens, rows);
    if (!is_tied) continue;
    const std::vector<uint64_t> of_head = lora.tokens_of("lm_head");
    if (!of_head.empty() && of_head != tokens) lora.refuse("trainable_token_indices");
    if (const auto head = tensors.find_base(kHeadWeight); head != tensors.base.end()) {
      replace_rows(head->second, tokens, rows);
    }
  }
}

}  // namespace kconv
