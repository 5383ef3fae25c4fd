#include "verify/expert_contents.h"

#include <algorithm>

#include "formats/io/path.h"
#include "formats/io/stream_buffer.h"
#include "quant/error.h"
#include "verify/checksums.h"

namespace kconv {
namespace {

struct Finding {
  std::vector<Problem> problems;
  std::optional<ExpertCrc> crc;
};

Finding examine(FileSystem& files, const std::string& path, const ExpertCopy& copy,
                MutableBytes image, bool wants_crc) {
  Finding finding;
  files.open(path, Access::kRead)->stream_in(0, image.first(copy.size_bytes));
  try {
    expand_if_recoded(image, copy.size_bytes, path);
  } catch (const Error& error) {
    return {{{ProblemKind::kMalformed, path, error.what()}}};
  }
  for (const ManifestPiece& piece : copy.pieces) {
    if (hash_of(image.subspan(piece.offset_bytes, piece.size_bytes)) != piece.digest.output) {
      report_bad_piece(path, piece, finding.problems);
    }
  }
  if (wants_crc) finding.crc = ExpertCrc::of(image);
  return finding;
}

std::optional<Problem> compare(const CrcTable& table, ExpertId id, const ExpertCrc& crc,
                               const std::string& path, const std::string& table_path) {
  const auto listed = table.records.find(id);
  if (listed == table.records.end()) {
    return problem_with(ProblemKind::kUnlisted, path, "is not in " + table_path);
  }
  if (listed->second == crc) return std::nullopt;
  return problem_with(
      ProblemKind::kBadChecksum, path,
      fmt::format("wrong CRC32C for its {} half",
                  listed->second.first_half != crc.first_half ? "first" : "second"));
}

}  // namespace

ExpertPieces read_expert_pieces(FileSystem& files, const std::string& manifest,
                                const ExpertGeometry& geometry) {
  ManifestReader reader(files, manifest);
  ExpertPieces pieces(geometry.count());
  reader.for_each_piece([&](const ManifestPiece& piece) {
    const ManifestFile& file = reader.head().files[piece.file];
    const std::optional<size_t> expert = geometry.index_of(file_name(file.path));
    if (!expert || file.size_bytes != geometry.file_bytes) return;
    // An expert with several homes is listed for each.
    std::vector<ManifestPiece>& own = pieces[*expert];
    if (own.empty() || own.front().file == piece.file) own.push_back(piece);
  });
  return pieces;
}

CrcTable check_expert_contents(FileSystem& files, const ExpertGeometry& geometry,
                               std::span<const ExpertCopy> copies, const CrcTable* table,
                               const VerifyOptions& options, Verdict& verdict) {
  const auto path_of = [&](const ExpertCopy& copy) {
    return join_path(*copy.home, geometry.at(copy.expert).file_name());
  };
  const bool wants_crc = table != nullptr || !options.new_crc_table.empty();
  std::vector<std::unique_ptr<StreamBuffer>> images(checking_lanes(options));
  std::vector<Finding> findings(copies.size());
  std::atomic<uint64_t> done = 0;
  const auto check = [&](size_t lane, size_t i) {
    if (!images[lane]) images[lane] = std::make_unique<StreamBuffer>(geometry.file_bytes);
    if (wants_crc || !copies[i].pieces.empty()) {
      findings[i] = examine(files, path_of(copies[i]), copies[i], images[lane]->bytes(), wants_crc);
    }
    ++done;
  };
  run_lanes(images.size(), copies.size(), options.supervision, check, [&] {
    options.supervision.report(
        {"checking experts", done * geometry.file_bytes, copies.size() * geometry.file_bytes});
  });

  CrcTable made{geometry.file_bytes};
  for (size_t i = 0; i < copies.size(); ++i) {
    auto& [problems, crc] = findings[i];
    const ExpertId id = geometry.at(copies[i].expert);
    if (crc && table != nullptr) {
      if (auto problem = compare(*table, id, *crc, path_of(copies[i]), options.crc_table)) {
        problems.push_back(*problem);
      }
    } else if (crc && problems.empty() && made.records.contains(id) && made.records[id] != *crc) {
      problems.push_back(problem_with(ProblemKind::kMixed, path_of(copies[i]),
                                      "differs from the copy in an earlier folder"));
    }
    if (crc && problems.empty()) made.records.emplace(id, *crc);
    verdict.problems.insert(verdict.problems.end(), problems.begin(), problems.end());
  }
  verdict.has_read_contents = true;
  return made;
}

}  // namespace kconv
