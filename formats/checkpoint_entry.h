// Which file of a folder a checkpoint starts from, and why its files may not be there.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "formats/io/file_system.h"

namespace kconv {

inline constexpr std::string_view kConfigName = "config.json";
inline constexpr std::string_view kSingleShardName = "model.safetensors";
inline constexpr std::string_view kIndexName = "model.safetensors.index.json";
inline constexpr std::string_view kAdapterName = "adapter_model.safetensors";
inline constexpr std::string_view kPickledAdapterName = "adapter_model.bin";
inline constexpr std::string_view kAdapterConfigName = "adapter_config.json";
// It lists weights that expect their inputs to be rotated first.
inline constexpr std::string_view kHadamardName = "hadamard_packing.json";
inline constexpr std::string_view kTemplateFolder = "additional_chat_templates";

// Whether a model loads without the file of this name, and then reads, ends or pools a text
// otherwise. The config and an adapter count too.
bool is_settings_name(std::string_view name);
// Whether a loader acts on such a file beside a model: one of those, a vocabulary, a processor's
// settings or a further template.
bool is_loaded_companion(std::string_view name);
// Of a model's own weights, and not an adapter's.
bool is_base_weights_name(std::string_view name);

// Whether it holds a model's weights in any format, or did until they were consumed.
bool has_own_weights(FileSystem& files, const std::string& folder);

// The name of the single file or else of the index, as transformers chooses. Folders hold other
// safetensors files too, so this never globs. `variant` may be empty.
std::string find_entry(FileSystem& files, const std::string& folder, const std::string& variant);

// An input error unless each shard is there and no downloader is still at work on it.
void expect_shards(FileSystem& files, const std::string& folder,
                   const std::vector<std::string>& names);

}  // namespace kconv
