#include "formats/imatrix.h"

#include <algorithm>
#include <cmath>

#include "formats/io/path.h"
#include "formats/limits.h"
#include "quant/compensation.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr std::string_view kSumsEnding = ".in_sum2";
constexpr std::string_view kCountsEnding = ".counts";
constexpr std::string_view kProductsEnding = ".covariance";
constexpr std::string_view kTokensEnding = ".covariance_tokens";
constexpr std::string_view kWeightsKey = "imatrix.covariance.weights";
constexpr std::string_view kInputsKey = "imatrix.covariance.inputs";
constexpr std::string_view kBandsKey = "imatrix.covariance.band_columns";
constexpr std::string_view kProbedKey = "imatrix.sensitivity.names";
constexpr std::string_view kSensitivitiesName = "sensitivities";
constexpr uint64_t kLongestPathBytes = 4096;

[[noreturn]] void refuse(const InputFile& input, const std::string& cause) {
  fail_input("{}: {}; download it again, or make one with \"krun imatrix\"", input.path, cause);
}

std::vector<float> read_counts(std::string_view name, const GgufTensor& sums,
                               const GgufTensor& counts) {
  const InputFile& input = *counts.data.input;
  const uint64_t size = element_count(counts.shape);
  if (*sums.codec != kF32 || *counts.codec != kF32 || size == 0 || size > kExpertLimit.most ||
      element_count(sums.shape) % size != 0) {
    refuse(input, fmt::format("entry \"{}\" has {} sums {} and {} counts {}, which do not fit",
                              name, sums.codec->name, to_string(sums.shape), counts.codec->name,
                              to_string(counts.shape)));
  }
  std::vector<float> values(size);
  input.file->read(counts.data.offset_bytes, writable_bytes(std::span(values)));
  for (const float count : values) {
    if (std::isfinite(count) && count >= 0) continue;
    refuse(input, fmt::format("entry \"{}\" has a count of {}", name, count));
  }
  return values;
}

// What krun adds to llama-imatrix's format.
class ExtensionReader {
 public:
  ExtensionReader(const GgufMetadata& metadata, std::span<const GgufTensor> tensors,
                  Imatrix& imatrix)
      : metadata_(metadata), imatrix_(imatrix), input_(*imatrix.input) {
    for (const GgufTensor& tensor : tensors) tensors_.emplace(tensor.name, &tensor);
  }

  void read_covariances() {
    const std::vector<std::string_view> weights = metadata_.strings(kWeightsKey);
    const std::vector<std::string_view> inputs = metadata_.strings(kInputsKey);
    const std::vector<int32_t> bands = metadata_.i32s(kBandsKey);
    if (inputs.size() != weights.size() || bands.size() != weights.size()) {
      refuse(input_, "has lists of covariances that differ in length");
    }
    std::map<std::string_view, std::shared_ptr<const CovarianceEntry>> known;
    for (size_t i = 0; i < weights.size(); ++i) {
      std::shared_ptr<const CovarianceEntry>& covariance = known[inputs[i]];
      if (!covariance) covariance = read_covariance(std::string(inputs[i]), bands[i]);
      const auto entry = imatrix_.entries.find(weights[i]);
      if (entry == imatrix_.entries.end()) {
        refuse(input_, fmt::format("has a covariance for \"{}\", but no entry", weights[i]));
      }
      entry->second.covariance = covariance;
    }
  }

  void read_sensitivities() {
    const std::vector<std::string_view> names = metadata_.strings(kProbedKey);
    const GgufTensor& stored = tensor(kSensitivitiesName);
    if (*stored.codec != kF32 || stored.shape != Shape{names.size()}) {
      refuse(input_, fmt::format("lacks one F32 sensitivity for each of {} names", names.size()));
    }
    std::vector<float> values(names.size());
    input_.file->read(stored.data.offset_bytes, writable_bytes(std::span(values)));
    for (size_t i = 0; i < names.size(); ++i) {
      if (!std::isfinite(values[i]) || values[i] < 0) {
        refuse(input_, fmt::format("gives \"{}\" a sensitivity of {}", names[i], values[i]));
      }
      if (values[i] > 0) imatrix_.sensitivities.emplace(names[i], values[i]);
    }
  }

 private:
  const GgufTensor& tensor(std::string_view name) const {
    const auto found = tensors_.find(name);
    if (found == tensors_.end()) refuse(input_, fmt::format("lacks tensor \"{}\"", name));
    return *found->second;
  }

  std::shared_ptr<const CovarianceEntry> read_covariance(const std::string& name, int64_t band) {
    if (band <= 0 || band > int64_t{kMostBandColumns} || band % kPanelColumns != 0) {
      refuse(input_, fmt::format("covariance \"{}\" has bands of {} columns", name, band));
    }
    const GgufTensor& sums = tensor(name + std::string(kProductsEnding));
    const GgufTensor& tokens = tensor(name + std::string(kTokensEnding));
    kImatrixCountLimit.check(counts_in_all_ += element_count(tokens.shape), input_.path);
    return std::make_shared<CovarianceEntry>(CovarianceEntry{
        name, sums.data, read_counts(name, sums, tokens), static_cast<uint64_t>(band)});
  }

  const GgufMetadata& metadata_;
  Imatrix& imatrix_;
  const InputFile& input_;
  std::map<std::string_view, const GgufTensor*> tensors_;
  uint64_t counts_in_all_ = 0;
};

void read_gguf_format(Imatrix& imatrix) {
  const InputFile& input = *imatrix.input;
  std::vector<GgufTensor> tensors;
  const GgufMetadata metadata = read_gguf_header(input, tensors);
  if (!is_imatrix(metadata)) {
    fail_input(
        "{}: is a GGUF, but not an importance matrix; name the file that \"krun imatrix\" or "
        "llama-imatrix wrote",
        input.path);
  }
  if (metadata.has("imatrix.datasets")) {
    for (const std::string_view name : metadata.strings("imatrix.datasets")) {
      imatrix.datasets.emplace_back(name);
    }
  }
  imatrix.chunk_count = static_cast<uint32_t>(metadata.count("imatrix.chunk_count", 0));

  std::map<std::string_view, std::pair<const GgufTensor*, const GgufTensor*>> pairs;
  uint64_t counts_in_all = 0;
  for (const GgufTensor& tensor : tensors) {
    const std::string_view name = tensor.name;
    const std::string_view stem = name.substr(0, name.rfind('.'));
    if (name.ends_with(kSumsEnding)) pairs[stem].first = &tensor;
    if (!name.ends_with(kCountsEnding)) continue;
    pairs[stem].second = &tensor;
    counts_in_all += element_count(tensor.shape);
    kImatrixCountLimit.check(counts_in_all, input.path);
  }
  for (const auto& [name, pair] : pairs) {
    const auto [sums, counts] = pair;
    if (sums == nullptr || counts == nullptr) {
      refuse(input, fmt::format("lacks tensor \"{}{}\"", name,
                                sums == nullptr ? kSumsEnding : kCountsEnding));
    }
    imatrix.entries.emplace(name, ImatrixEntry{sums->data, read_counts(name, *sums, *counts)});
  }
  ExtensionReader extension(metadata, tensors, imatrix);
  if (metadata.has(kWeightsKey)) extension.read_covariances();
  if (metadata.has(kProbedKey)) extension.read_sensitivities();
}

// This format has no magic, so any other kind of file comes here too.
class LegacyParser {
 public:
  explicit LegacyParser(const InputFile& input) : input_(input) {}

  void parse(Imatrix& imatrix) {
    for (uint32_t left = number(); left > 0; --left) {
      const std::string name = text(kNameLimit.most);
      const uint32_t calls = number();
      const Extent sums = take(uint64_t{number()} * sizeof(float));
      const ImatrixEntry entry{sums, {static_cast<float>(std::max(calls, 1U))}};
      if (name.empty()) refuse_structure();
      kTensorLimit.check(imatrix.entries.size() + 1, input_.path);
      if (!imatrix.entries.emplace(name, entry).second) {
        refuse(input_, fmt::format("entry \"{}\" is repeated", name));
      }
    }
    if (is_at_end() || imatrix.entries.empty()) return;
    imatrix.chunk_count = number();
    if (std::string dataset = is_at_end() ? "" : text(kLongestPathBytes); !dataset.empty()) {
      imatrix.datasets.push_back(std::move(dataset));
    }
    if (!is_at_end()) refuse_structure();
  }

 private:
  bool is_at_end() const { return at_ == input_.status.size_bytes; }

  [[noreturn]] void refuse_structure() const {
    refuse(input_, "is truncated, or is not an importance matrix");
  }

  Extent take(uint64_t size_bytes) {
    if (size_bytes > input_.status.size_bytes - at_) refuse_structure();
    at_ += size_bytes;
    return {&input_, at_ - size_bytes, size_bytes};
  }

  uint32_t number() {
    int32_t value = 0;
    input_.file->read(take(sizeof value).offset_bytes, writable_bytes(std::span(&value, 1)));
    if (value < 0) refuse_structure();
    return value;
  }

  std::string text(uint64_t most_bytes) {
    const Extent extent = take(number());
    if (extent.size_bytes > most_bytes) refuse_structure();
    std::string value(extent.size_bytes, '\0');
    input_.file->read(extent.offset_bytes, writable_bytes(std::span(value)));
    return value;
  }

  const InputFile& input_;
  uint64_t at_ = 0;
};

}  // namespace

Imatrix read_imatrix(FileSystem& files, const std::string& path) {
  if (!files.status(path).value_or(FileStatus{}).is_regular) {
    fail_input("{}: is missing, or is not a file; check the path of the importance matrix", path);
  }
  Imatrix imatrix{open_input(files, kApartFromModel, parent_path(path), file_name(path))};
  if (has_gguf_magic(*imatrix.input->file)) {
    read_gguf_format(imatrix);
  } else {
    LegacyParser(*imatrix.input).parse(imatrix);
  }
  if (imatrix.entries.empty()) refuse(*imatrix.input, "has no entries");
  return imatrix;
}

GgufMetadata imatrix_metadata(const std::string& dataset, uint32_t chunk_count,
                              uint32_t chunk_size) {
  GgufMetadata metadata;
  metadata.set_string("general.type", "imatrix");
  metadata.set_strings("imatrix.datasets", {&dataset, 1});
  metadata.set_u32("imatrix.chunk_count", chunk_count);
  metadata.set_u32("imatrix.chunk_size", chunk_size);
  return metadata;
}

std::array<GgufTensor, 2> imatrix_tensors(const std::string& name, uint64_t matrices,
                                          uint64_t columns, bool are_experts) {
  return {GgufTensor{name + std::string(kSumsEnding), &kF32,
                     are_experts ? Shape{matrices, columns} : Shape{matrices * columns}},
          GgufTensor{name + std::string(kCountsEnding), &kF32,
                     are_experts ? Shape{matrices, 1} : Shape{1}}};
}

std::array<GgufTensor, 2> covariance_tensors(const std::string& input, uint64_t matrices,
                                             uint64_t columns, uint64_t band_columns) {
  return {GgufTensor{input + std::string(kProductsEnding), &kF32,
                     Shape{matrices, Bands{columns, band_columns}.floats()}},
          GgufTensor{input + std::string(kTokensEnding), &kF32, Shape{matrices}}};
}

void list_covariances(std::span<const CovarianceUse> uses, GgufMetadata& metadata) {
  std::vector<std::string> weights;
  std::vector<std::string> inputs;
  std::vector<int32_t> bands;
  for (const CovarianceUse& use : uses) {
    weights.push_back(use.weight);
    inputs.push_back(use.input);
    bands.push_back(static_cast<int32_t>(use.band_columns));
  }
  metadata.set_strings(kWeightsKey, weights);
  metadata.set_strings(kInputsKey, inputs);
  metadata.set_i32s(kBandsKey, bands);
}

GgufTensor list_sensitivities(std::span<const std::string> names, GgufMetadata& metadata) {
  metadata.set_strings(kProbedKey, names);
  return {std::string(kSensitivitiesName), &kF32, Shape{names.size()}};
}

}  // namespace kconv
