#include "formats/indexer_file.h"

#include <algorithm>
#include <cctype>

#include "formats/gguf_metadata.h"
#include "formats/limits.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr uint32_t kIndexerVersion = 1;
constexpr std::array<std::string_view, 2> kDtypeNames{"F32", "BF16"};

bool starts_layer(std::span<const IndexerTensor> tensors, size_t index) {
  return index == 0 || tensors[index].layer != tensors[index - 1].layer;
}

void add_attention_settings(const Json& object, const std::string& prefix, JsonWriter& json) {
  static constexpr std::array<std::string_view, 9> kWords{"dsa",    "index",       "topk",
                                                          "sparse", "layer_types", "full_attn",
                                                          "kda",    "mla_layer",   "attn_layer"};
  for (size_t i = 0; i < object.keys().size(); ++i) {
    const std::string path = prefix + object.keys()[i];
    std::string lower = object.keys()[i];
    for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<uint8_t>(c)));
    const auto is_within = [&](std::string_view word) {
      return lower.find(word) != std::string::npos;
    };
    if (std::ranges::any_of(kWords, is_within)) json.member(path, object.items()[i]);
    add_attention_settings(object.items()[i], path + '.', json);
  }
}

class Parser {
 public:
  explicit Parser(const InputFile& input) : input_(input), file_(input.file->map()) {}

  std::vector<IndexerTensor> parse() {
    expect(text_of(take(kIndexerMagic.size())) == kIndexerMagic &&
           scalar<uint32_t>() == kIndexerVersion);
    std::vector<IndexerTensor> tensors;
    for (auto layers = count_within(kLayerLimit); layers > 0; --layers) {
      const auto layer = scalar<uint32_t>();
      for (auto count = scalar<uint32_t>(); count > 0; --count) {
        kTensorLimit.check(tensors.size() + count, input_.path);
        tensors.push_back({layer, tensor()});
      }
    }
    expect(at_ == file_.size() && !tensors.empty());
    return tensors;
  }

 private:
  void expect(bool holds) const {
    if (holds) return;
    fail_input("{}: is truncated or is not an indexer file, from byte {}; extract it again",
               input_.path, at_);
  }
  Bytes take(uint64_t size) {
    expect(size <= file_.size() - at_);
    at_ += size;
    return file_.subspan(at_ - size, size);
  }
  template <class T>
  T scalar() {
    return load<T>(take(sizeof(T)).data());
  }
  uint32_t count_within(const Limit& limit) {
    const auto count = scalar<uint32_t>();
    limit.check(count, input_.path);
    return count;
  }

  StoredTensor tensor() {
    StoredTensor tensor{.name = std::string(text_of(take(count_within(kNameLimit))))};
    const auto dtype = scalar<uint32_t>();
    expect(dtype < kDtypeNames.size());
    tensor.dtype = find_dtype(kDtypeNames[dtype]);
    for (auto rank = count_within(kRankLimit); rank > 0; --rank) {
      tensor.shape.push_back(scalar<uint64_t>());
    }
    const auto size = scalar<uint64_t>();
    expect(size != 0 &&
           size == checked_element_count(tensor.shape).value_or(0) * tensor.dtype->bits / 8);
    tensor.data = {&input_, at_, size};
    take(size);
    return tensor;
  }

  const InputFile& input_;
  Bytes file_;
  uint64_t at_ = 0;
};

}  // namespace

std::string indexer_bytes_before(std::span<const IndexerTensor> tensors, size_t index) {
  const auto& [layer, tensor] = tensors[index];
  std::string bytes;
  const auto add_u32 = [&](auto value) { append_scalar(bytes, static_cast<uint32_t>(value)); };
  if (index == 0) {
    size_t layers = 0;
    for (size_t i = 0; i < tensors.size(); ++i) layers += starts_layer(tensors, i) ? 1 : 0;
    bytes = kIndexerMagic;
    add_u32(kIndexerVersion);
    add_u32(layers);
  }
  if (starts_layer(tensors, index)) {
    add_u32(layer);
    add_u32(std::ranges::count(tensors, layer, &IndexerTensor::layer));
  }
  const auto* dtype = std::ranges::find(kDtypeNames, tensor.dtype->name);
  if (dtype == kDtypeNames.end()) {
    fail_input(
        "{}: indexer tensor \"{}\" of layer {} is {}, expected F32 or BF16; use the model's own "
        "release",
        tensor.data.input->path, tensor.name, layer, tensor.dtype->name);
  }
  add_u32(tensor.name.size());
  bytes += tensor.name;
  add_u32(dtype - kDtypeNames.begin());
  add_u32(tensor.shape.size());
  for (const uint64_t size : tensor.shape) append_scalar(bytes, size);
  append_scalar(bytes, tensor.data.size_bytes);
  return bytes;
}

std::vector<std::string> indexer_description(std::span<const IndexerTensor> tensors,
                                             const Json& config) {
  JsonWriter json = JsonWriter::like_python(1);
  json.begin_object().key("config_dsa").begin_object();
  add_attention_settings(config, "", json);
  json.end().key("layers").begin_object();
  std::vector<std::string> parts{""};
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto& [layer, tensor] = tensors[i];
    if (starts_layer(tensors, i) && i > 0) json.end();
    if (starts_layer(tensors, i)) json.key(std::to_string(layer)).begin_object();
    json.key(tensor.name).begin_object().member("dtype", tensor.dtype->name);
    parts.back() += json.member("shape", tensor.shape).member("sha256", "").take();
    parts.back().pop_back();
    parts.emplace_back("\"");
    json.end();
  }
  parts.back() += json.finish();
  return parts;
}

std::vector<IndexerTensor> read_indexer(const InputFile& input) { return Parser(input).parse(); }

uint64_t read_indexer_top_k(const InputFile& input) {
  const Json description = read_json(kConfigLimit, input);
  const Json& settings = description["config_dsa"];
  for (size_t i = 0; i < settings.keys().size(); ++i) {
    const uint64_t count = settings.items()[i].count().value_or(0);
    if (settings.keys()[i].ends_with("index_topk") && count != 0 && count <= INT32_MAX) {
      return count;
    }
  }
  fail_input("{}: does not give index_topk; extract the indexer again", input.path);
}

std::string listed_sha256(const Json& description, const IndexerTensor& tensor) {
  return description["layers"][std::to_string(tensor.layer)][tensor.stored.name]["sha256"].text();
}

}  // namespace kconv
