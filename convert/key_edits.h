#pragma once

#include <string>
#include <utility>
#include <vector>

#include "formats/gguf_metadata.h"

namespace kconv {

// A user's changes to a GGUF's keys, in order. One that is not valid is a usage error.
class KeyEdits {
 public:
  // "KEY=TYPE:VALUE", where the type is int, float, bool or str.
  void set(std::string_view text);
  void remove(std::string_view key);

  bool is_empty() const { return edits_.empty(); }
  bool touches(std::string_view key) const;
  void apply(GgufMetadata& metadata) const;
  // As a manifest lists them.
  void add_options(std::vector<std::pair<std::string, std::string>>& options) const;

 private:
  struct Edit {
    std::string key;
    std::string text;
    std::optional<GgufMetadata::Entry> value;  // empty to remove the key
  };

  std::vector<Edit> edits_;
};

}  // namespace kconv
