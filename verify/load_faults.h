// What makes llama.cpp refuse a model's keys, even where they mean the right model.
#pragma once

#include <map>
#include <string>

#include "formats/gguf_metadata.h"

namespace kconv {

// Each such key, with words that follow its name.
std::map<std::string, std::string> load_faults(const GgufMetadata& metadata);

}  // namespace kconv
