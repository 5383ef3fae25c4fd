#pragma once

#include "verify/store_parts.h"

namespace kconv {

// An expert may be in any of the homes, and in several. Each part is compared with the manifest
// that answers for it, and otherwise with the geometry and its own header.
// No part may have an unfinished job.
Verdict verify_store(FileSystem& files, const StoreParts& parts, const VerifyOptions& options);

}  // namespace kconv
