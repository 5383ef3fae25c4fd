#pragma once

#include "verify/comparison.h"

namespace kconv {

// Writes the pieces that differ again, and clears any hole of data. Without `force`, only where the
// manifest shows that the source is the right one. Returns whether each difference was mended.
std::vector<bool> repair(FileSystem& files, SourceComparison& comparison,
                         std::span<const Difference> differences, bool force, Verdict& verdict);

}  // namespace kconv
