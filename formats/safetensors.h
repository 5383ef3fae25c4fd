// The safetensors container. See docs/formats.md.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "formats/io/input_file.h"
#include "formats/json_writer.h"
#include "formats/shape.h"
#include "quant/codec.h"

namespace kconv {

struct Dtype {
  std::string_view name;
  uint32_t bits;
  const Codec* codec = nullptr;  // set for the floats that weights are kept in
};

const Dtype* find_dtype(std::string_view name);

struct StoredTensor {
  std::string name;
  const Dtype* dtype;
  Shape shape;
  Extent data;
};

// One member of a header, whose offsets count from `data_start`.
StoredTensor parse_tensor_entry(const InputFile& input, uint64_t data_start, std::string_view name,
                                const Json& entry, std::string_view offsets_key);

// Appends the file's tensors in header order, after checking that they cover its data exactly.
void read_safetensors_header(const InputFile& input, std::vector<StoredTensor>& tensors);

// Lays tensors out one after another.
class SafetensorsHeader {
 public:
  SafetensorsHeader();
  void add(std::string_view name, const Dtype& dtype, const Shape& shape);
  // Everything that precedes the data.
  std::string finish();

 private:
  JsonWriter json_;
  uint64_t data_bytes_ = 0;
};

}  // namespace kconv
