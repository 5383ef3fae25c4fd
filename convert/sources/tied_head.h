// An adapter on an embedding does not act on a head that is tied to it, nor the other way round. So
// the merged model stores both, and is no longer tied.
#pragma once

#include "convert/sources/adapter_tensors.h"
#include "convert/sources/lora_config.h"

namespace kconv {

// The arguments must outlive this.
class TiedHead {
 public:
  TiedHead(const Checkpoint& checkpoint, const LoraConfig& lora, AdapterTensors& tensors)
      : checkpoint_(checkpoint), lora_(lora), tensors_(tensors) {}

  // A checkpoint may store a tied pair as its head alone.
  void restore_embedding();
  // peft may save the matrix that the pair shares under one of its names. This gives the other.
  std::optional<std::pair<std::string, Weight>> unsaved_twin();
  // Whether the adapter should have a copy of a head that the base only ties, and has none.
  bool lacks_copy_of_head();
  // Gives the base a head of its own, if the adapter changes either of the pair.
  void untie();
  bool is_tied() const;
  // Whether the adapter has LoRA tensors for that matrix, or a copy of its own.
  bool changes(const std::string& weight_name);

 private:
  bool saves_head() const;
  bool keeps_tie(const std::string& embedding);
  bool runs_without_head() const;
  void refuse_change_to_tied_matrix();

  const Checkpoint& checkpoint_;
  const LoraConfig& lora_;
  AdapterTensors& tensors_;
};

// Whether a merge has changed a head or an embedding and left both, so that they may differ.
bool is_untied_by_adapter(const Weights& weights);
// An input error if it has done so in a tied model that is not known to stay the same otherwise.
void refuse_unknown_untying(const Json& config, const std::vector<Weight>& merged);

// transformers ties a pair that is stored twice only if this holds.
bool has_same_values(const Tensor& a, const Tensor& b);

// As an adapter has it. transformers 4 held a multimodal model's head inside its text model.
bool names_main_head(const std::string& name);
// The base then stores one, under whatever name.
bool has_untied_head(const Json& config);
// transformers then ties a multimodal model's head, whatever the outer config says.
bool ties_text_model(const Json& config);

}  // namespace kconv
