#include "tests/support/ggufs.h"

#include "tests/support/files.h"

namespace kconv {

void write_gguf(const std::string& path, const GgufMetadata& metadata, const RawTensors& tensors) {
  std::vector<GgufTensor> entries;
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    entries.push_back({name, &type_named(tensor.dtype), tensor.shape});
    data += tensor.bytes;
    data.resize(round_up(data.size(), kGgufAlignment));
  }
  write_file(path, gguf_header(metadata, entries) + data);
}

void write_model(const std::string& path, const RawTensors& tensors, uint32_t layers) {
  GgufMetadata metadata;
  metadata.set_string("general.architecture", "other");
  metadata.set_u32("other.block_count", layers);
  write_gguf(path, metadata, tensors);
}

RawTensors gguf_tensors(const std::string& path) {
  RawTensors tensors;
  for (const GgufTensor& tensor : read_gguf(system_files(), path).tensors) {
    tensors[tensor.name] = {std::string(tensor.codec->name), tensor.shape,
                            std::string(text_of(MappedSource().view(tensor.data)))};
  }
  return tensors;
}

GgufMetadata gguf_keys(const std::string& path) { return read_gguf(system_files(), path).metadata; }

void write_imatrix(const std::string& path, const ImatrixEntries& entries) {
  GgufMetadata metadata;
  metadata.set_string("general.type", "imatrix");
  metadata.set_strings("imatrix.datasets", std::vector<std::string>{"texts/wiki.txt"});
  metadata.set_u32("imatrix.chunk_count", 3);
  metadata.set_u32("imatrix.chunk_size", 512);
  RawTensors tensors;
  for (const auto& [name, entry] : entries) {
    tensors[name + ".in_sum2"] = float_tensor(kF32, {entry.sums.size()}, entry.sums);
    tensors[name + ".counts"] = float_tensor(kF32, {entry.counts.size(), 1}, entry.counts);
  }
  write_gguf(path, metadata, tensors);
}

void write_legacy_imatrix(const std::string& path, const ImatrixEntries& entries) {
  std::string bytes;
  const auto add_number = [&](auto number) { append_scalar(bytes, static_cast<int32_t>(number)); };
  const auto add_text = [&](const std::string& text) {
    add_number(text.size());
    bytes += text;
  };
  add_number(entries.size());
  for (const auto& [name, entry] : entries) {
    add_text(name);
    add_number(entry.counts.front());
    add_number(entry.sums.size());
    for (const float sum : entry.sums) append_scalar(bytes, sum);
  }
  add_number(3);
  add_text("texts/wiki.txt");
  write_file(path, bytes);
}

JobReport requantize(const std::string& source, const std::string& out,
                     const QuantizeOptions& options, const JobOptions& job, FileSystem& files) {
  const GgufModel model = read_gguf(files, source);
  return run_job(files, plan_quantize(model, out, options), job);
}

}  // namespace kconv
