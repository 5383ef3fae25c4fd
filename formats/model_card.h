// The YAML front matter of a model card, which is the README.md of a Hugging Face repository.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "formats/io/file_system.h"

namespace kconv {

// The top-level keys whose value is text or a list of texts.
using ModelCard = std::map<std::string, std::vector<std::string>, std::less<>>;

// A card is prose, so a malformed one is no error: it gives the keys that come before the fault.
ModelCard read_model_card(const File& file);

}  // namespace kconv
