#include "verify/recorded_pieces.h"

#include <algorithm>
#include <unordered_map>

#include "convert/executor/resident_hash.h"
#include "convert/stages/extract.h"
#include "formats/io/path.h"

namespace kconv {
namespace {

RecordedPieces::Making making_of(const Plan& plan, const Piece& piece, const Hash& parameters) {
  const Section& section = plan.sections[piece.section];
  for (uint32_t revision = section.codec->revision; revision > 0; --revision) {
    if (parameters_hash(section, piece.tile, revision) != parameters) continue;
    return revision == section.codec->revision ? RecordedPieces::Making::kSame
                                               : RecordedPieces::Making::kEarlierEncoder;
  }
  return RecordedPieces::Making::kOther;
}

// Whether the source that is given now has this range of a recorded one's zeros too.
bool holds_zeros(const PlanSource& source, const ManifestHead& head, const SourceRange& range) {
  const std::vector<const InputFile*> shards = source.shards();
  const auto shard =
      range.source < head.sources.size()
          ? std::ranges::find(shards, head.sources[range.source].name, &InputFile::name)
          : shards.end();
  if (shard == shards.end() || range.end_bytes() > (*shard)->status.size_bytes) return false;
  return (*shard)->status.is_consumed ||
         std::ranges::all_of((*shard)->file->map().subspan(range.offset_bytes, range.size_bytes),
                             [](uint8_t byte) { return byte == 0; });
}

// Zero if the source no longer has them all.
Hash residents_of(const Plan& plan, const Supervision& supervision) {
  if (plan.source.has_consumed()) return {};
  const StoreSource source(*plan.source.checkpoint);
  const std::shared_ptr<const Plan> spine = plan_sequel(source);
  return spine ? read_resident_hash(*spine, 1, supervision) : Hash{};
}

}  // namespace

RecordedPieces::RecordedPieces(FileSystem& files, const Plan& plan, std::string manifest)
    : files_(files),
      plan_(plan),
      manifest_(std::move(manifest)),
      hashes_(plan.pieces.size()),
      is_listed_(plan.files.size()),
      is_other_layout_(plan.files.size()) {
  if (manifest_.empty()) return;
  std::unordered_map<std::string_view, uint32_t> by_name;
  for (uint32_t i = 0; i < plan.files.size(); ++i) by_name.emplace(plan.files[i].path, i);
  ManifestReader reader(files, manifest_);
  ManifestHead head = reader.head();
  head.follow_rename(plan.artifact);
  for (const ManifestFile& file : head.files) {
    // An expert is the same in any home.
    const auto found = by_name.find(head.experts ? file_name(file.path) : file.path);
    if (found == by_name.end()) {
      planned_files_.emplace_back();
      if (!head.experts || !ExpertId::parse(file_name(file.path))) unplanned_.push_back(file.path);
      continue;
    }
    planned_files_.emplace_back(found->second);
    is_listed_[found->second] = true;
    is_other_layout_[found->second] = file.size_bytes != plan.files[found->second].length_bytes();
  }
  reader.for_each_piece([&](const ManifestPiece& piece) {
    if (const std::optional<uint32_t> index = planned_piece(piece)) {
      hashes_[*index] = {piece.digest.output, piece.digest.source,
                         making_of(plan, plan.pieces[*index], piece.parameters),
                         static_cast<float>(piece.digest.distortion.energy),
                         static_cast<float>(piece.digest.distortion.weighted_energy)};
    } else if (const std::optional<uint32_t>& file = planned_files_[piece.file]) {
      is_other_layout_[*file] = true;
    }
  });
}

std::optional<uint32_t> RecordedPieces::planned_piece(const ManifestPiece& piece) const {
  const std::optional<uint32_t>& file = planned_files_.at(piece.file);
  if (!file) return std::nullopt;
  const std::span<const Piece> pieces = plan_.pieces_of(plan_.files[*file]);
  const auto found = std::ranges::lower_bound(pieces, piece.offset_bytes, {}, &Piece::offset_bytes);
  if (found == pieces.end() || found->offset_bytes != piece.offset_bytes ||
      found->size_bytes != piece.size_bytes) {
    return std::nullopt;
  }
  return &*found - plan_.pieces.data();
}

void RecordedPieces::replace(const std::map<uint32_t, PieceDigest>& digests,
                             const Supervision& supervision) const {
  ManifestReader reader(files_, manifest_);
  ManifestHead head = reader.head();
  const auto has_new_source = [&](const auto& entry) {
    const Hashes* recorded = find(entry.first);
    return recorded == nullptr || recorded->source != entry.second.source;
  };
  if (std::ranges::any_of(digests, has_new_source)) {
    head.origin = {head.origin.config, plan_.origin.resident_sample, plan_.origin.expert_sample,
                   plan_.origin.norms,
                   head.origin.residents != Hash{} ? residents_of(plan_, supervision) : Hash{}};
    // Neither the old files nor the new ones are now known to be the source by their times.
    for (SourceStamp& stamp : head.sources) stamp.changed_ns = 0;
    head.checked.clear();
    std::erase_if(head.zeros, [&](const SourceRange& range) {
      return !holds_zeros(plan_.source, head, range);
    });
  }
  ManifestWriter writer(files_, manifest_, head);
  const auto copy_piece = [&](ManifestPiece piece) {
    const std::optional<uint32_t> index = planned_piece(piece);
    if (index && digests.contains(*index)) {
      piece.digest = digests.at(*index);
      piece.parameters = parameters_hash(plan_, plan_.pieces[*index]);
    }
    writer.add_piece(piece);
  };
  reader.for_each_piece(copy_piece,
                        [&](const RecordReader& record) { writer.add_copy_of(record); });
  writer.commit();
}

}  // namespace kconv
