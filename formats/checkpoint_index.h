// The index that names a checkpoint's shards.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "formats/io/file_system.h"

namespace kconv {

// Sorted. `origin` names the index in errors.
std::vector<std::string> shards_in_index(std::string_view text, const std::string& origin);

// Quantizers put the tensors that transformers does not load, such as prediction layers, in a file
// beside the single one, with an index of both. False unless all its shards are there.
bool is_one_of_shards(FileSystem& files, const std::string& folder, const std::string& single_name,
                      const std::string& index_name);

// Saving a model over one that was sharded differently leaves a single file beside an index. This
// is an input error unless the single file has every tensor of the index's shards that are there,
// byte for byte.
void expect_agreement(FileSystem& files, const std::string& folder, const std::string& single_name,
                      const std::string& index_name);

}  // namespace kconv
