#include "convert/sources/adapter_tensors.h"

#include "convert/sources/peft_names.h"
#include "convert/sources/settings_keys.h"
#include "convert/text.h"
#include "quant/error.h"

namespace kconv {

WeightsByName::iterator AdapterTensors::find_base(const std::string& name) {
  for (const std::string& spelling : stored_names(name)) {
    if (const auto found = base.find(spelling); found != base.end()) return found;
  }
  return base.end();
}

bool has_floats(const Weight& weight, size_t dimensions) {
  return weight.is_numeric() && weight.shape().size() == dimensions &&
         element_count(weight.shape()) != 0;
}

bool is_head(const std::string& name) { return name.ends_with(kHeadWeight); }

bool is_token_embedding(const std::string& name) {
  const std::string module = stem_of(name, ".weight");
  return is_among(module.substr(module.rfind('.') + 1), "embed_tokens wte word_embeddings");
}

void refuse_adapter_part(const Weight& part, std::string_view cause) {
  fail_input("{} {}; use the base and the {} that belong to this LoRA adapter, or merge it in peft",
             origin_of(part.stored->name, part.stored->data), cause, kAdapterConfigName);
}

}  // namespace kconv
