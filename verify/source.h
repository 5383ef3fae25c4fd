// Compares what kconv or ds4's scripts wrote with its source, byte for byte.
#pragma once

#include "verify/store_parts.h"

namespace kconv {

// Neither reports a file that is absent or has a wrong size. Both repair if the options say so.
Verdict compare_artifact(FileSystem& files, const std::string& artifact,
                         const std::string& manifest, const VerifyOptions& options);
Verdict compare_store(FileSystem& files, const StoreParts& parts, const VerifyOptions& options);

}  // namespace kconv
