// What each source encoding provides. The table is in quantization.cc.
#pragma once

#include "convert/graph/coded.h"
#include "convert/sources/model_config.h"
#include "convert/sources/settings_keys.h"
#include "convert/sources/weights.h"

namespace kconv {

inline constexpr uint64_t kSampledValues = 256;
enum class End : uint8_t { kFirst, kLast };

// The tensors of a checkpoint, as an encoding sorts them. Those left unclaimed are plain.
class Claims {
 public:
  explicit Claims(const Checkpoint& source)
      : checkpoint(source), is_claimed_(source.tensors().size()) {}

  // Each of these claims what it returns. This one gives null if there is no such tensor.
  const StoredTensor* find(const std::string& name);
  // An input error unless `codes` has this companion.
  const StoredTensor& get(const StoredTensor& codes, const std::string& name);
  bool is_claimed(const StoredTensor& tensor) const { return is_claimed_[index_of(tensor)]; }

  // These claim `codes`, which is the checkpoint's own tensor even if the coding's is transposed.
  void add(std::string name, const StoredTensor& codes, Coding coding);
  // For what an expert file can hold. `tensor` is from packed.h.
  void add_planar(std::string name, const StoredTensor& codes, const StoredTensor& scales,
                  TensorPtr tensor);
  void drop(const StoredTensor& tensor, std::string_view rule);

  // One end of a tensor. Empty if that is not to be had, and the config must do.
  Bytes sample(const StoredTensor& tensor, uint64_t size_bytes, const FetchingSource& source,
               End end = End::kFirst) const;
  // Columns that the config calls reordered are not, if their first groups are in order.
  void settle_order(Coding& coding) const;

  const Checkpoint& checkpoint;
  bool repacks_as_0_1 = false;  // as in Weights
  std::vector<Weight> packed;
  std::vector<DroppedTensors> dropped;
  std::vector<std::string> notes;

 private:
  size_t index_of(const StoredTensor& tensor) const {
    return &tensor - checkpoint.tensors().data();
  }
  void add_weight(Weight weight);

  std::vector<bool> is_claimed_;
};

// `settings` is the quantization_config, or else the contents of `settings_file`.
struct SourceEncoding {
  std::string_view quant_method;
  std::string_view settings_file;  // may be empty
  std::string_view keys;           // those that `claim` applies or checks, with spaces between
  void (*claim)(const ModelConfig& settings, Claims& claims);
  // Null if expert files cannot hold it. As packed_module_bytes().
  uint64_t (*module_bytes)(const ModelConfig& settings, const Codec& model_type,
                           uint64_t weights) = nullptr;
};

extern const SourceEncoding kCompressedTensors;
extern const SourceEncoding kFp8;
extern const SourceEncoding kMxfp8;
extern const SourceEncoding kFbgemmFp8;
extern const SourceEncoding kModelOpt;
extern const SourceEncoding kGptOss;
extern const SourceEncoding kGptq;
extern const SourceEncoding kAwq;
extern const SourceEncoding kAutoRound;

std::span<const SourceEncoding* const> all_source_encodings();

// For a file of the "int8" variant, whose config says nothing of it.
void claim_int8_variant(Claims& claims);

using BlockSize = std::pair<uint64_t, uint64_t>;  // rows and columns

struct Fp8Scaling {
  std::optional<BlockSize> stated;
  BlockSize usual{128, 128};  // if the config states none
  bool divides = false;
};

// A matrix of E4M3, or a stack of them, and its scales.
void claim_fp8(const StoredTensor& codes, const Fp8Scaling& scaling, Claims& claims);

// The dtypes that Coding::scales may have, with "float" for the three floats.
inline constexpr std::string_view kAnyScale = "float F8_E4M3 F8_E8M0 U8";

// A group_size, with 0 for the -1 that stands for a whole row.
uint64_t group_size_in(const ModelConfig& settings, std::string_view key);
// [rows, columns], or the same as "ROWSxCOLUMNS".
BlockSize block_size_in(const ModelConfig& settings, std::string_view key);

// `dtypes` has spaces between its names.
bool has_dtype(const StoredTensor& tensor, std::string_view dtypes);
// From here on, a mismatch is an input error.
void expect_tensor(const StoredTensor& tensor, std::string_view dtypes, const Shape& shape);
// One element, in any shape.
void expect_scalar(const StoredTensor& tensor, std::string_view dtypes);
// Any size but empty.
void expect_matrix(const StoredTensor& tensor, std::string_view dtypes);
[[noreturn]] void refuse_tensor(const StoredTensor& tensor, std::string_view cause);
// For a tensor that is as its writer meant it to be.
[[noreturn]] void refuse_feature(const StoredTensor& tensor, std::string_view feature);

}  // namespace kconv
