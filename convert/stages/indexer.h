// Kimi K3.1's indexer, as `prefix`.bin and `prefix`.json.
#pragma once

#include "convert/stages/store_source.h"

namespace kconv {

bool has_indexer(const StoreSource& source);
// Whether a .bin file holds the source's tensors.
bool is_indexer_of(const StoreSource& source, const InputFile& input);

// Both refuse a model that has none.
void add_indexer(Plan& plan, const StoreSource& source, const std::string& prefix,
                 bool is_selected = true);
Plan plan_indexer(const StoreSource& source, const std::string& prefix);

}  // namespace kconv
