// Makes a plan again from the options that its manifest records.
#pragma once

#include "convert/planning.h"
#include "convert/stages/store_source.h"
#include "formats/imatrix.h"

namespace kconv {

// The plans point into it.
class Replanner {
 public:
  // `typed` is anything that locate_model() takes. `imatrix` may be empty.
  Replanner(FileSystem& files, const std::string& typed, std::string imatrix,
            Planning planning = {});

  // Of a store, without the experts.
  Plan replan(const ManifestHead& head, const std::string& artifact);

  // These refuse a source of the other kind.
  const Checkpoint& checkpoint() const;
  const StoreSource& store_source();
  PlanSource files() const { return {checkpoint_ ? &*checkpoint_ : nullptr, gguf()}; }
  // Null if it is a checkpoint.
  const GgufModel* gguf() const { return gguf_ ? &*gguf_ : nullptr; }

 private:
  Plan replan_quantize(const ManifestHead& head, const std::string& artifact);
  Plan replan_store_part(const ManifestHead& head, const std::string& artifact);
  const Imatrix* open_imatrix(const ManifestHead& head, const std::string& artifact);

  FileSystem& files_;
  std::string path_;
  std::string imatrix_path_;
  Planning planning_;
  std::optional<Checkpoint> checkpoint_;
  std::optional<GgufModel> gguf_;
  std::optional<StoreSource> store_source_;
  std::optional<Imatrix> imatrix_;
};

}  // namespace kconv
