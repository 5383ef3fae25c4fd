// Reads the weights of a checkpoint or a GGUF as floats, however they are packed.
//
// This header is stable: a program that is written against it builds with every later release.
// Failures throw a std::runtime_error, whose message is one line with the file, cause and remedy.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace kconv {

// Later releases may add members at the end.
struct TensorInfo {
  std::string name;
  std::vector<uint64_t> shape;  // the outermost dimension first
  std::string encoding;         // as "kconv inspect" names it
  uint64_t row_count;           // of all dimensions but the last
  uint64_t column_count;
};

// Its const members may be called from several threads at once.
class ModelReader {
 public:
  // `model` is a checkpoint's folder, a safetensors file or index, the id of a repository in the
  // local Hugging Face cache, or any split of a GGUF. Only headers are read.
  explicit ModelReader(const std::string& model);
  ModelReader(ModelReader&& other) noexcept;
  ModelReader& operator=(ModelReader&& other) noexcept;
  ~ModelReader();

  // A packed module is one tensor. Those that hold plain integers are left out.
  const std::vector<TensorInfo>& tensors() const;
  const TensorInfo& tensor(std::string_view name) const;
  // One row after another. Only the bytes that they need are read.
  std::vector<float> read_rows(std::string_view name, uint64_t first_row, uint64_t row_count) const;

 private:
  struct State;
  std::unique_ptr<const State> state_;
};

}  // namespace kconv
