#pragma once

#include "formats/hash.h"
#include "runtime/loaded_model.h"

namespace kconv {

// Changes if any file of the model is changed or replaced, a store's experts included. It goes by
// the files' names, sizes and times, and reads none of them.
Hash stamp_of(const LoadedModel& loaded);

}  // namespace kconv
