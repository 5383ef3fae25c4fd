#include "kconv/model_reader.h"

#include <map>

#include "convert/models/gguf_model.h"
#include "convert/sources/weights.h"
#include "convert/tensor_scales.h"
#include "formats/model_location.h"
#include "quant/error.h"

namespace kconv {

struct ModelReader::State {
  explicit State(const ModelLocation& location) : path(location.path) {
    location.is_gguf ? open_gguf() : open_checkpoint();
  }

  void open_checkpoint() {
    const Weights weights(checkpoint.emplace(system_files(), path));
    for (const Weight& weight : weights.all()) {
      if (weight.is_numeric()) add(weight.name, weight.encoding, weight.tensor);
    }
  }

  void open_gguf() {
    gguf = read_gguf(system_files(), path);
    Model model = model_of(gguf, Checks::kFloatsAndBlocks);
    fold_in_scales(model);
    for (const GgufTensor& stored : gguf.tensors) {
      const TensorPtr tensor = model.find(stored.name);
      if (tensor != nullptr && tensor->yields(kF32)) add(stored.name, stored.codec->name, tensor);
    }
  }

  void add(const std::string& name, std::string_view encoding, const TensorPtr& tensor) {
    places.emplace(name, infos.size());
    infos.push_back(
        {name, tensor->shape(), std::string(encoding), tensor->rows(), tensor->columns()});
    tensors.push_back(tensor);
  }

  size_t place_of(std::string_view name) const {
    const auto found = places.find(name);
    if (found != places.end()) return found->second;
    fail_usage("{}: has no weights called \"{}\"; \"kconv inspect --tensors\" lists them", path,
               name);
  }

  std::string path;
  std::optional<Checkpoint> checkpoint;
  GgufModel gguf;
  std::vector<TensorInfo> infos;
  std::vector<TensorPtr> tensors;
  std::map<std::string, size_t, std::less<>> places;
};

ModelReader::ModelReader(const std::string& model)
    : state_(std::make_unique<State>(locate_model(system_files(), model))) {}
ModelReader::ModelReader(ModelReader&& other) noexcept = default;
ModelReader& ModelReader::operator=(ModelReader&& other) noexcept = default;
ModelReader::~ModelReader() = default;

const std::vector<TensorInfo>& ModelReader::tensors() const { return state_->infos; }

const TensorInfo& ModelReader::tensor(std::string_view name) const {
  return state_->infos[state_->place_of(name)];
}

std::vector<float> ModelReader::read_rows(std::string_view name, uint64_t first_row,
                                          uint64_t row_count) const {
  constexpr uint64_t kTileWeights = kMiB;
  const Tensor& source = *state_->tensors[state_->place_of(name)];
  if (first_row > source.rows() || row_count > source.rows() - first_row) {
    fail_usage("{}: \"{}\" has {} rows, and so no {} from row {} on; ask for fewer", state_->path,
               name, source.rows(), row_count, first_row);
  }
  std::vector<float> values;
  if (row_count == 0) return values;
  values.reserve(row_count * source.columns());
  for (const Tile& tile : cut_tile(source.whole().with_rows(first_row, row_count), kTileWeights)) {
    const std::vector<float> part = fetch_values(source, tile);
    values.insert(values.end(), part.begin(), part.end());
  }
  return values;
}

}  // namespace kconv
