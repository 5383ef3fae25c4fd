#pragma once

#include "formats/model_location.h"
#include "verify/verify.h"

namespace kconv {

// Compares a model's files with the hashes that the hub's client left. Empty if it left none.
std::optional<Verdict> check_download(FileSystem& files, const ModelLocation& location,
                                      const VerifyOptions& options);

}  // namespace kconv
