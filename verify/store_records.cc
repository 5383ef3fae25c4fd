#include "verify/store_records.h"

#include <fmt/format.h>

#include <algorithm>

#include "formats/store_location.h"

namespace kconv {

StoreRecords::StoreRecords(FileSystem& files, const StoreParts& parts, const VerifyOptions& options)
    : files_(files), parts_(parts), options_(options) {
  for (const StorePart& part : parts.all()) {
    if (part.manifest.empty() || of(part) != nullptr) continue;
    Record& record =
        records_.emplace_back(Record{part.manifest, ManifestReader(files, part.manifest).head()});
    if (!record.head.experts) {
      record.artifact = files.follow_links(part.path);
    } else {
      record.artifact = record.path == options.manifest
                            ? parts.artifact
                            : artifact_of(files, record.path, record.head);
    }
    record.head.follow_rename(record.artifact);
  }
}

Record* StoreRecords::of(const StorePart& part) {
  const auto found = std::ranges::find_if(records_, [&](const Record& record) {
    return !part.manifest.empty() && same_place(record.path, part.manifest);
  });
  return found == records_.end() ? nullptr : &*found;
}

std::optional<ExpertGeometry> StoreRecords::geometry() const {
  std::optional<ExpertGeometry> found = parts_.geometry;
  for (const Record& record : records_) found = found ? found : record.head.experts;
  return found;
}

void StoreRecords::number_experts(const ExpertGeometry& geometry) {
  geometry_ = geometry;
  for (Record& record : records_) {
    record.experts.resize(geometry.count());
    for (const ManifestFile& file : record.head.files) {
      if (const std::optional<size_t> expert = geometry.index_of(file_name(file.path))) {
        record.experts[*expert] = &file;
      }
    }
    record.changes_store =
        record.head.is_partial() && std::ranges::any_of(records_, [&](const Record& store) {
          return &store != &record && store.head.stage == "extract" &&
                 records_other_bytes(files_, record.path, store.path);
        });
  }
}

// A manifest whose experts have all been replaced still answers for its spine.
void StoreRecords::report_mixtures(Verdict& verdict) {
  for (size_t i = 1; i < records_.size(); ++i) {
    const Origin& first = records_.front().head.origin;
    const Origin& own = records_[i].head.origin;
    const bool has_home = std::ranges::any_of(
        parts_.homes, [&](const StorePart& home) { return of(home) == &records_[i]; });
    // Unlike a job on the experts alone, another store's does not mean to change this one.
    const bool is_taken_over = records_.front().head.stage == "extract" &&
                               records_[i].head.stage == "extract" &&
                               records_other_bytes(files_, records_[i].path, records_.front().path);
    if (!is_taken_over &&
        !(has_home ? own.has_other_weights(first) : own.has_other_residents(first))) {
      continue;
    }
    verdict.problems.push_back(problem_with(
        ProblemKind::kMixed, records_[i].artifact,
        fmt::format("was made from another checkpoint than {}; write the older of the two again",
                    records_.front().artifact)));
  }
  for (const StorePart& home : parts_.homes) report_if_left_out(home, verdict);
  if (!verdict.problems.empty()) return;  // so that each spine can be read
  for (const StorePart& spine : parts_.spines) {
    if (of(spine) != nullptr) continue;
    const GgufModel gguf = read_gguf(files_, spine.path);
    const auto other = std::ranges::find_if(
        records_, [&](const Record& record) { return has_other_norms(gguf, record.head.origin); });
    if (other == records_.end()) continue;
    verdict.problems.push_back(problem_with(
        ProblemKind::kMixed, other->artifact,
        fmt::format("was made from another checkpoint than {}; write the older of the two again",
                    spine.path)));
  }
}

void StoreRecords::report_if_left_out(const StorePart& home, Verdict& verdict) {
  const Record* record = of(home);
  if (record == nullptr || !was_left_out(files_, home.path, record->artifact, record->head)) return;
  verdict.problems.push_back(
      problem_with(ProblemKind::kMixed, home.path,
                   fmt::format("was left out when {} was last written; replace its experts too, or "
                               "delete {} if they are current",
                               record->artifact, own_manifest_path(files_, home.path))));
}

std::string StoreRecords::expected_path(size_t expert) const {
  bool is_to_come = false;
  for (const Record& record : records_) {
    const ManifestFile* file = record.experts[expert];
    if (file != nullptr && options_.homes.empty()) {
      return path_within(record.root(), record.head.homes, file->path);
    }
    is_to_come |= file == nullptr && record.head.is_partial();
  }
  return is_to_come ? "" : join_path(parts_.homes.front().path, geometry_.at(expert).file_name());
}

// A whole store's manifest of the same weights vouches for the files that were not replaced.
bool StoreRecords::may_be_old(size_t expert, const Record& owner) const {
  const auto vouches = [&](const Record& record) {
    const bool is_of_same_store = record.head.stage == "extract" && !owner.changes_store &&
                                  !owner.head.follows_replacement &&
                                  !record.head.origin.has_other_weights(owner.head.origin);
    return record.experts[expert] != nullptr && (&record == &owner || is_of_same_store);
  };
  return owner.head.is_partial() && std::ranges::none_of(records_, vouches);
}

std::span<const ManifestPiece> StoreRecords::pieces_of(size_t expert, Record* owner) {
  if (owner == nullptr || owner->experts[expert] == nullptr) {
    const auto lists = std::ranges::find_if(
        records_, [&](const Record& record) { return record.experts[expert] != nullptr; });
    if (lists == records_.end()) return {};
    owner = &*lists;
  }
  if (owner->pieces.empty()) owner->pieces = read_expert_pieces(files_, owner->path, geometry_);
  return owner->pieces[expert];
}

}  // namespace kconv
