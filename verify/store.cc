#include "verify/store.h"

#include <algorithm>
#include <iterator>

#include "convert/executor/only_copy.h"
#include "convert/executor/zero_report.h"
#include "formats/io/path.h"
#include "quant/error.h"
#include "verify/checksums.h"
#include "verify/expert_contents.h"
#include "verify/sizes.h"
#include "verify/spine.h"
#include "verify/store_records.h"

namespace kconv {
namespace {

ExpertGeometry geometry_of(const CrcTable& table) {
  if (table.records.empty()) return {};
  ExpertGeometry geometry{table.records.begin()->first.layer,
                          table.records.rbegin()->first.layer + 1, 0, table.file_bytes};
  for (const auto& [id, crc] : table.records) {
    geometry.experts_per_layer = std::max(geometry.experts_per_layer, id.expert + 1);
  }
  return geometry;
}

bool is_for_smoke_tests(const ManifestHead& head) {
  return head.stage == "spine" &&
         (!head.option("layers").empty() || head.option("skip-embed") == "true");
}

class StoreCheck {
 public:
  StoreCheck(FileSystem& files, const StoreParts& parts, const VerifyOptions& options)
      : files_(files), parts_(parts), options_(options), records_(files, parts, options) {}

  Verdict run() {
    verdict_.basis = records_.all().empty() ? "geometry" : "manifest";
    if (!options_.crc_table.empty()) table_ = CrcTable::read(files_, options_.crc_table);
    if (!choose_geometry()) return verdict_;
    check_request();
    for (const StorePart& spine : parts_.spines) check_spine_part(spine);
    if (!parts_.folder.empty() && parts_.spines.empty()) {
      verdict_.warnings.push_back(
          parts_.folder +
          ": has no spine; name the one that it runs with, or write it with \"kconv spine\"");
    }
    for (const StorePart& other : parts_.others) {
      other.manifest.empty() ? check_indexer(files_, other.path, options_.checksums, verdict_)
                             : check_recorded_files(other);
    }
    records_.report_mixtures(verdict_);
    for (const Record& record : records_.all()) {
      std::ranges::move(recorded_zeros(files_, record.path), std::back_inserter(verdict_.warnings));
    }
    check_homes();
    if (options_.checksums || table_ || !options_.new_crc_table.empty()) check_contents();
    return verdict_;
  }

 private:
  void report(ProblemKind kind, const std::string& path, std::string_view cause) {
    verdict_.problems.push_back(problem_with(kind, path, cause));
  }

  // False if the spine that would give it is damaged.
  bool choose_geometry() {
    std::optional<ExpertGeometry> found = records_.geometry();
    if (!found && table_ && geometry_of(*table_).is_plausible()) found = geometry_of(*table_);
    if (!found) {
      for (const StorePart& spine : parts_.spines) check_spine(files_, spine.path, verdict_);
      if (!verdict_.problems.empty()) return false;
      fail_usage(
          "{}: has no manifest, spine or meta/ that gives its geometry; add --preset or --config",
          parts_.homes.front().path);
    }
    geometry_ = *found;
    records_.number_experts(geometry_);
    return true;
  }

  // Refuses now what would otherwise be refused after a terabyte of reading.
  void check_request() const {
    const std::string& first_home = parts_.homes.front().path;
    if (options_.checksums && options_.geometry) {
      fail_usage(
          "{}: a geometry gives sizes but no checksums; leave out --preset and --config to use the "
          "manifest",
          first_home);
    }
    if (options_.checksums && records_.all().empty() && !table_) {
      fail_input(
          "{}: is missing, and holds the checksums; name it with --manifest, or use --crc-table",
          manifest_path_for(first_home));
    }
    if (table_ && table_->file_bytes != geometry_.file_bytes) {
      fail_input("{}: is for experts of {} bytes, and these have {}; use this model's table",
                 options_.crc_table, table_->file_bytes, geometry_.file_bytes);
    }
    const std::string& path = options_.new_crc_table;
    if (path.empty()) return;
    if (!CrcTable::can_cover(geometry_)) {
      fail_input("{}: cannot cover more than 128 layers of 1024 experts; use --checksums", path);
    }
    if (std::ranges::any_of(parts_.homes, [&](const StorePart& home) {
          return same_place(home.path, parent_path(path));
        })) {
      fail_usage("{}: is in a folder that may hold only experts; choose another place", path);
    }
    const std::optional<FileStatus> existing = files_.status(path);
    if (!existing) refuse_if_only_copy(files_, path);
    if (existing &&
        !(existing->is_regular && CrcTable::starts_as_table(*files_.open(path, Access::kRead)))) {
      fail_usage("{}: exists and is not a checksum table; choose another name", path);
    }
    if (existing && !options_.force) {
      fail_usage("{}: already exists; check it with --crc-table, or add --force to replace it",
                 path);
    }
    if (!files_.is_writable(parent_path(path))) {
      fail_resource("{}: cannot be created; check that its folder exists and is writable", path);
    }
  }

  // The part's files among those of its manifest: all, or those that are named after it.
  // `lengthened_bytes` is another size that the first may have.
  void check_recorded_files(const StorePart& part, std::optional<uint64_t> lengthened_bytes = {}) {
    Record& record = *records_.of(part);
    std::vector<bool> wanted;
    for (ManifestFile& file : record.head.files) {
      wanted.push_back(!record.head.experts || file.path.starts_with(file_name(part.path)));
      if (!file.is_entry || !lengthened_bytes || *lengthened_bytes < file.size_bytes) continue;
      file.hole_bytes += *lengthened_bytes - file.size_bytes;
      file.size_bytes = *lengthened_bytes;
    }
    const bool owns_root = record.head.is_folder && !record.head.experts;
    const std::vector<bool> passed = check_sizes(files_, record.root(), record.head.files, wanted,
                                                 owns_root, options_, verdict_);
    if (!options_.checksums || std::ranges::count(passed, true) == 0) return;
    ManifestReader manifest(files_, record.path);
    check_checksums(files_, record.root(), record.head, manifest, passed, options_, verdict_);
  }

  void check_spine_part(const StorePart& part) {
    const Record* record = records_.of(part);
    if (record != nullptr && record->head.is_partial() && !files_.status(part.path)) return;
    Verdict own;
    const std::optional<Spine> spine = check_spine(files_, part.path, own);
    verdict_.warnings.insert(verdict_.warnings.end(), own.warnings.begin(), own.warnings.end());
    const size_t before = verdict_.problems.size();
    if (record != nullptr) {
      const bool is_whole =
          spine && files_.status(part.path).value_or(FileStatus{}).size_bytes == spine->full_bytes;
      check_recorded_files(part, is_whole ? std::optional(spine->full_bytes) : std::nullopt);
    } else if (spine) {
      ++verdict_.file_count;
      verdict_.size_bytes += spine->real_bytes;
      if (options_.checksums) {
        report(ProblemKind::kUnchecked, part.path,
               "has no manifest that holds its checksums; compare it with --source");
      }
    }
    if (verdict_.problems.size() == before) {
      verdict_.problems.insert(verdict_.problems.end(), own.problems.begin(), own.problems.end());
    }
    if (record != nullptr && is_for_smoke_tests(record->head)) {
      verdict_.warnings.push_back(
          part.path + ": was written with --layers or --skip-embed, and is only part of the model");
    }
    if (spine && spine->geometry != geometry_) {
      report(ProblemKind::kMixed, part.path, "describes other experts than the rest of this store");
    }
  }

  void check_homes() {
    std::vector<std::string> names;
    names.reserve(geometry_.count());
    for (size_t i = 0; i < geometry_.count(); ++i) names.push_back(geometry_.at(i).file_name());
    std::vector<FolderSizes> found;
    std::vector<const Record*> owners;
    for (const StorePart& home : parts_.homes) {
      found.push_back(examine_folder(files_, home.path, names, true, options_));
      owners.push_back(records_.of(home));
    }
    if (std::ranges::none_of(parts_.homes,
                             [&](const StorePart& home) { return is_folder(files_, home.path); })) {
      report(ProblemKind::kMissing, parts_.homes.front().path,
             "is missing; name the folder of experts with --experts");
      return;
    }

    bool is_incomplete = false;
    for (size_t expert = 0; expert < names.size(); ++expert) {
      const uint64_t before = verdict_.file_count;
      for (size_t home = 0; home < found.size(); ++home) {
        const uint64_t size = found[home].sizes[expert];
        if (size == FolderSizes::kAbsent) continue;
        add_copy({expert, &parts_.homes[home].path, size});
        is_incomplete |= owners[home] != nullptr && records_.may_be_old(expert, *owners[home]);
      }
      if (verdict_.file_count != before) continue;
      const std::string path = records_.expected_path(expert);
      is_incomplete |= path.empty();
      if (!path.empty()) verdict_.problems.push_back(size_problem(path, FolderSizes::kAbsent, 0));
    }
    for (const FolderSizes& folder : found) {
      verdict_.problems.insert(verdict_.problems.end(), folder.strays.begin(), folder.strays.end());
    }
    for (const Record& record : records_.all()) {
      const bool lacks_spine = record.head.stage == "extract";
      if (!record.head.is_partial() || !(is_incomplete || lacks_spine)) continue;
      report(ProblemKind::kUnfinished, record.artifact,
             fmt::format("has only {} of its {} files; extract the other layers and experts",
                         record.head.files.size(), record.head.planned_files));
    }
  }

  void add_copy(const ExpertCopy& copy) {
    ++verdict_.file_count;
    verdict_.size_bytes += copy.size_bytes;
    if (geometry_.accepts_size(copy.size_bytes)) {
      copies_.push_back(copy);
      return;
    }
    verdict_.problems.push_back(
        size_problem(join_path(*copy.home, geometry_.at(copy.expert).file_name()), copy.size_bytes,
                     geometry_.file_bytes));
  }

  void find_recorded_pieces() {
    for (const StorePart& home : parts_.homes) {
      Record* owner = records_.of(home);
      size_t unrecorded = 0;
      for (ExpertCopy& copy : copies_) {
        if (copy.home != &home.path) continue;
        copy.pieces = records_.pieces_of(copy.expert, owner);
        unrecorded += copy.pieces.empty() ? 1 : 0;
      }
      if (unrecorded == 0 || !options_.checksums || table_) continue;
      report(ProblemKind::kUnchecked, home.path,
             fmt::format("no manifest has checksums for {} of its expert files; compare them with "
                         "--crc-table or --source",
                         unrecorded));
    }
  }

  // A table is not made from experts that a manifest knows to be damaged.
  void check_contents() {
    if (options_.checksums || !options_.new_crc_table.empty()) find_recorded_pieces();
    const CrcTable made = check_expert_contents(files_, geometry_, copies_,
                                                table_ ? &*table_ : nullptr, options_, verdict_);
    if (table_) {
      for (const auto& [id, crc] : table_->records) {
        if (geometry_.index_of(id)) continue;
        report(ProblemKind::kMissing, join_path(parts_.homes.front().path, id.file_name()),
               fmt::format("is in {}, but not in this model", options_.crc_table));
      }
    }
    if (options_.new_crc_table.empty()) return;
    if (verdict_.problems.empty()) {
      made.write(files_, options_.new_crc_table);
    } else {
      verdict_.notes.push_back(options_.new_crc_table +
                               " was not written, because of the problems");
    }
  }

  FileSystem& files_;
  const StoreParts& parts_;
  const VerifyOptions& options_;
  StoreRecords records_;
  std::optional<CrcTable> table_;
  ExpertGeometry geometry_{};
  std::vector<ExpertCopy> copies_;
  Verdict verdict_;
};

}  // namespace

Verdict verify_store(FileSystem& files, const StoreParts& parts, const VerifyOptions& options) {
  return StoreCheck(files, parts, options).run();
}

}  // namespace kconv
