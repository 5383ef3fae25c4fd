// What a file may hold or claim. Readers check each limit before they spend memory or time on what
// it counts. docs/limits.md sets them beside what real models need.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "quant/bytes.h"

namespace kconv {

class File;

struct Limit {
  uint64_t most;
  std::string_view counted;  // as in "has more than 16 ..."

  // Refuses the file called `origin` if the amount is over the limit.
  void check(uint64_t amount, std::string_view origin) const {
    if (amount > most) refuse(origin);
  }
  [[noreturn]] void refuse(std::string_view origin) const;
};

// Tables of tensors. The header's limit is the one that safetensors' own reader has.
inline constexpr Limit kHeaderLimit{100'000'000, "bytes in its header"};
inline constexpr Limit kTensorLimit{2'000'000, "tensors"};
inline constexpr Limit kRankLimit{16, "dimensions in a tensor"};
inline constexpr Limit kNameLimit{1024, "bytes in a name"};
inline constexpr Limit kStringLimit{64 * kMiB, "bytes in a string"};
inline constexpr Limit kShardLimit{65'535, "shards"};
inline constexpr Limit kKeyLimit{4096, "keys"};
inline constexpr Limit kListLimit{4'000'000, "items in a list"};

// JSON. A value in a tree takes about 100 bytes, so tables of tensors are read an entry at a time.
inline constexpr Limit kJsonFileLimit{256 * kMiB, "bytes of JSON"};
inline constexpr Limit kJsonDepthLimit{100, "levels of nesting"};
inline constexpr Limit kJsonTreeLimit{4'000'000, "keys and values"};
inline constexpr Limit kJsonTableLimit{32'000'000, "keys and values"};
inline constexpr Limit kJsonEntryLimit{100'000, "values in an entry"};

// Models.
inline constexpr Limit kConfigLimit{32 * kMiB, "bytes of settings"};
inline constexpr Limit kLayerLimit{4096, "layers"};
inline constexpr Limit kExpertLimit{65'536, "experts in a layer"};
inline constexpr Limit kImatrixCountLimit{16'000'000, "counts"};

// Vocabularies.
inline constexpr Limit kTokenFileLimit{64 * kMiB, "bytes"};
inline constexpr Limit kTokenLimit{2'000'000, "tokens"};
inline constexpr Limit kTokenBytesLimit{65'536, "bytes in a token"};
inline constexpr Limit kTemplateLimit{256, "chat templates"};

// A chat template or a recipe that a flag names.
inline constexpr Limit kOptionFileLimit{4 * kMiB, "bytes of text"};

// Manifests and journals. A group must have room for a config with every byte escaped.
inline constexpr Limit kRecordFileLimit{4 * kGiB, "bytes of records"};
inline constexpr Limit kRecordGroupLimit{128 * kMiB, "bytes between checksums"};
static_assert(kRecordGroupLimit.most > 3 * kConfigLimit.most);

// The whole of a file whose size is within the limit.
std::string read_within(const Limit& limit, const File& file, std::string_view origin);

}  // namespace kconv
