#pragma once

#include "formats/manifest.h"
#include "verify/verify.h"

namespace kconv {

// How many transfers to keep in flight.
size_t checking_lanes(const VerifyOptions& options);

// Adds one line for a tensor, however many of its pieces differ.
void report_bad_piece(const std::string& path, const ManifestPiece& piece,
                      std::vector<Problem>& problems);

// The starts of the runs of kHoleStepBytes, in what should be a hole, that are not all zero.
inline constexpr uint64_t kHoleStepBytes = kMiB;
std::vector<uint64_t> find_data_in_hole(const File& file, uint64_t start,
                                        const Supervision& supervision);
Problem data_in_hole(const std::string& path, uint64_t offset);

// Hashes every piece of the files that are `readable`, and reports each tensor that differs.
void check_checksums(FileSystem& files, const std::string& root, const ManifestHead& head,
                     ManifestReader& manifest, const std::vector<bool>& readable,
                     const VerifyOptions& options, Verdict& verdict);

}  // namespace kconv
