// The two folders from which a spine can be made after the checkpoint is gone.
#pragma once

#include "convert/stages/store_source.h"

namespace kconv {

// The config, the tokenizer and the inventory of tensors.
Plan plan_meta(const StoreSource& source, const std::string& folder);

// The raw bytes of each tensor that is not a routed expert's, in `inner` within the folder.
Plan plan_resident(const StoreSource& source, const std::string& folder,
                   std::string_view inner = "tensors");

}  // namespace kconv
