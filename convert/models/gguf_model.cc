#include "convert/models/gguf_model.h"

#include "convert/graph/transforms.h"
#include "convert/tensor_scales.h"
#include "convert/text.h"
#include "quant/error.h"

namespace kconv {
namespace {

// Empty unless the tensor is a layer's queries, keys and values, in the sizes that the keys give.
std::vector<NamedTensor> attention_parts(const Model& model, const NamedTensor& named) {
  constexpr std::string_view kFused = "attn_qkv";
  const size_t at = named.name.find(fmt::format(".{}.", kFused));
  if (at == std::string::npos || model.metadata.string("general.architecture") == "gpt2") return {};
  const uint64_t heads = model.metadata.first_count(model.key("attention.head_count"), 0);
  const uint64_t key_heads =
      model.metadata.first_count(model.key("attention.head_count_kv"), heads);
  const bool is_bias = named.tensor->shape().size() == 1;
  const TensorPtr fused = is_bias ? as_column(named.tensor) : named.tensor;
  if (heads == 0 || key_heads == 0 || key_heads > heads || heads > fused->rows() ||
      fused->rows() % (heads + 2 * key_heads) != 0) {
    return {};
  }
  const uint64_t head = fused->rows() / (heads + 2 * key_heads);
  std::vector<NamedTensor> parts;
  uint64_t first = 0;
  for (const char* role : {"attn_q", "attn_k", "attn_v"}) {
    const uint64_t rows = head * (parts.empty() ? heads : key_heads);
    const TensorPtr part = reshape(slice_groups(fused, 1, first, rows), {rows, fused->columns()});
    parts.push_back({std::string(named.name).replace(at + 1, kFused.size(), role),
                     is_bias ? as_row(part) : part});
    first += rows;
  }
  return parts;
}

// Empty unless the tensor has each expert's gate and then its up rows.
std::vector<NamedTensor> expert_parts(const NamedTensor& named) {
  const std::string block = stem_of(named.name, "ffn_gate_up_exps.weight");
  const Shape& shape = named.tensor->shape();
  if (block.empty() || shape.size() != 3 || named.tensor->rows() == 0 || shape[1] % 2 != 0) {
    return {};
  }
  const uint64_t width = shape[1] / 2;
  return {{block + "ffn_gate_exps.weight", slice_groups(named.tensor, shape[0], 0, width)},
          {block + "ffn_up_exps.weight", slice_groups(named.tensor, shape[0], width, width)}};
}

}  // namespace

Model model_of(const GgufModel& source, Checks checks) {
  if (is_spine(source.metadata)) {
    fail_input(
        "{}: is a spine, whose experts are in files of their own; convert the model's checkpoint "
        "instead",
        source.metadata.origin());
  }
  Model model{source.metadata};
  remove_layout_keys(model.metadata);
  for (const GgufTensor& tensor : source.tensors) {
    model.tensors.push_back({tensor.name, stored_tensor(tensor.name, *tensor.codec, tensor.shape,
                                                        tensor.data, checks)});
  }
  return model;
}

void normalize_tensors(Model& model) {
  fold_in_scales(model);
  std::vector<NamedTensor> tensors;
  for (const NamedTensor& named : model.tensors) {
    std::vector<NamedTensor> parts = attention_parts(model, named);
    if (parts.empty()) parts = expert_parts(named);
    if (parts.empty()) parts = {named};
    tensors.insert(tensors.end(), parts.begin(), parts.end());
  }
  model.tensors = std::move(tensors);
}

}  // namespace kconv
