#include "convert/models/tensor_map.h"

#include <algorithm>

#include "convert/graph/leaves.h"
#include "convert/models/architecture.h"
#include "convert/sources/quantization.h"
#include "quant/error.h"

namespace kconv {
namespace {

std::string origin_of(const Weight& weight) {
  return kconv::origin_of(weight.stored->name, weight.stored->data);
}

bool is_further_head(std::string_view module) {
  return module == "score" || module == "classifier" || module == "mtp" ||
         module.ends_with("_heads") || (module.ends_with("_head") && module != "lm_head");
}

}  // namespace

TensorMap::TensorMap(const Weights& weights, const ModelConfig& config)
    : weights_(weights),
      config_(config),
      fates_(weights.all().size()),
      dropped_(weights.dropped()) {}

TensorPtr TensorMap::take(const std::string& source_name) {
  const Weight* weight = weights_.find(source_name);
  if (weight == nullptr) {
    fail_input(
        "{}: lacks tensor \"{}\", which its config calls for; download the whole model again, or "
        "save it again with that tensor",
        weights_.checkpoint().folder(), source_name);
  }
  if (!weight->is_numeric()) {
    fail_input("{} is {}, expected F32, F16 or BF16; use the model's own release",
               origin_of(*weight), weight->encoding);
  }
  fates_[index_of(*weight)] = Fate::kTaken;
  return weight->tensor;
}

TensorPtr TensorMap::take(const std::string& source_name, const Shape& shape) {
  TensorPtr tensor = take(source_name);
  if (tensor->shape() != shape) {
    fail_input(
        "{} has the shape {}, but the config calls for {}; use the config that came with these "
        "weights",
        origin_of(*weights_.find(source_name)), to_string(tensor->shape()), to_string(shape));
  }
  return tensor;
}

void TensorMap::put(std::string name, TensorPtr tensor) {
  tensors_.push_back({std::move(name), std::move(tensor)});
}

void TensorMap::rename(const std::string& source_module, const std::string& module,
                       const Shape& shape) {
  put(module + ".weight", take(source_module + ".weight", shape));
}

void TensorMap::rename_bias(const std::string& source_module, const std::string& module,
                            uint64_t size) {
  put(module + ".bias", take(source_module + ".bias", {size}));
}

TensorPtr TensorMap::take_optional_bias(const std::string& source_module, uint64_t size) {
  const std::string name = source_module + ".bias";
  const std::string ending = name.substr(source_module.rfind('.'));
  const auto is_alike = [&](const Weight& weight) { return weight.name.ends_with(ending); };
  if (has(name) || std::ranges::any_of(weights_.all(), is_alike)) return take(name, {size});
  return literal_floats(std::vector<float>(size));
}

void TensorMap::drop(std::string_view rule, const std::function<bool(std::string_view)>& matches) {
  for (size_t i = 0; i < fates_.size(); ++i) {
    if (fates_[i] != Fate::kUnknown || !matches(weights_.all()[i].name)) continue;
    fates_[i] = Fate::kDropped;
    count_dropped(dropped_, rule);
  }
}

bool TensorMap::is_readable(std::string_view source_name) const {
  const Weight* weight = weights_.find(source_name);
  return weight != nullptr && weight->is_numeric() &&
         weights_.checkpoint().has_data(weight->stored->data);
}

bool TensorMap::is_idle_bias(std::string_view name) const {
  if (!name.ends_with(".bias") || !is_readable(name)) return false;
  const Weight* matrix = weights_.find(fmt::format("{}.weight", name.substr(0, name.rfind('.'))));
  const Tensor& bias = *weights_.find(name)->tensor;
  if (matrix == nullptr || !is_taken(*matrix) || bias.shape() != Shape{matrix->tensor->rows()}) {
    return false;
  }
  return std::ranges::all_of(fetch_values(bias, bias.whole()), [](float x) { return x == 0; });
}

void TensorMap::refuse_unknown() {
  // In a class of another name, such a head may be what the model is for.
  const bool is_language_model = find_architecture(config_) != nullptr;
  drop("heads that the language model does not use", [&](std::string_view name) {
    const std::string_view module = name.substr(0, name.find('.'));
    return module == "v_head" || (is_language_model && is_further_head(module));
  });
  drop("activation quantization", [](std::string_view name) {
    return is_for_activations(name) || name.ends_with("._extra_state");
  });
  if (const InputFile* rotation = weights_.checkpoint().companion(kHadamardName)) {
    fail_input(
        "{}: says that the weights need rotated inputs, which is not supported; convert this "
        "checkpoint with llama.cpp's converter, and give kconv that GGUF",
        rotation->path);
  }
  drop("positions, which are computed",
       [](std::string_view name) { return name.substr(name.rfind('.') + 1) == "position_ids"; });
  drop("biases that are all zero", [&](std::string_view name) { return is_idle_bias(name); });
  const auto first = std::find(fates_.begin(), fates_.end(), Fate::kUnknown);
  if (first == fates_.end()) return;
  if (const Weight& head = weights_.all()[first - fates_.begin()];
      is_further_head(head.name.substr(0, head.name.find('.')))) {
    fail_input(
        "{} is a head of the class \"{}\", and only language models are supported; \"kconv "
        "dequant\" can still unpack this model",
        origin_of(head), class_name_of(config_));
  }
  fail_input(
      "{} has no place in this architecture ({} such in all); check that the config belongs to "
      "these weights",
      origin_of(weights_.all()[first - fates_.begin()]),
      std::count(first, fates_.end(), Fate::kUnknown));
}

}  // namespace kconv
