#include "verify/recorded_layout.h"

#include <algorithm>
#include <map>

#include "convert/graph/leaves.h"
#include "formats/io/path.h"

namespace kconv {
namespace {

// A tensor's pieces, or one piece of anything else.
struct Stretch {
  std::string name;
  std::string type;
  std::vector<uint64_t> ends;  // in the file
};

struct FileLayout {
  ManifestFile file;
  std::vector<Stretch> stretches;
};

std::vector<FileLayout> read_layouts(ManifestReader& reader, const ManifestHead& head) {
  std::vector<FileLayout> layouts;
  layouts.reserve(head.files.size());
  for (const ManifestFile& file : head.files) layouts.push_back({file});
  const auto is_expert = [&](const FileLayout& layout) {
    return head.experts && ExpertId::parse(file_name(layout.file.path));
  };
  reader.for_each_piece([&](const ManifestPiece& piece) {
    if (is_expert(layouts[piece.file])) return;
    std::vector<Stretch>& stretches = layouts[piece.file].stretches;
    if (stretches.empty() || piece.type.empty() || stretches.back().name != piece.tensor) {
      stretches.push_back({piece.tensor, piece.type});
    }
    stretches.back().ends.push_back(piece.offset_bytes + piece.size_bytes);
  });
  std::erase_if(layouts, is_expert);
  return layouts;
}

using SectionsByName = std::map<std::string_view, const Section*>;

SectionsByName tensors_of(const Plan& plan) {
  SectionsByName sections;
  for (const Section& section : plan.sections) {
    if (section.is_tensor) sections.emplace(section.name, &section);
  }
  return sections;
}

// With a rule for each tensor that today's mix gives another type. Empty if there is none.
std::optional<ManifestHead> with_recorded_types(const ManifestHead& head, const Plan& plan,
                                                std::span<const FileLayout> layouts) {
  const SectionsByName sections = tensors_of(plan);
  std::vector<std::pair<std::string, std::string>> rules;
  for (const FileLayout& layout : layouts) {
    for (const auto& [name, type, ends] : layout.stretches) {
      const auto found = sections.find(name);
      if (found != sections.end() && found->second->has_choice && found->second->type() != type) {
        rules.emplace_back("tensor-type", fmt::format("^\\Q{}\\E$={}", name, type));
      }
    }
  }
  if (rules.empty()) return std::nullopt;
  ManifestHead ruled = head;
  ruled.options.insert(ruled.options.begin(), rules.begin(), rules.end());
  return ruled;
}

// Null unless the plan has a file of that name, cut into the same pieces.
const PlannedFile* planned_alike(const Plan& plan, const FileLayout& layout) {
  const auto file = std::ranges::find(plan.files, layout.file.path, &PlannedFile::path);
  if (file == plan.files.end() || file->length_bytes() != layout.file.size_bytes) return nullptr;
  std::span<const Piece> rest = plan.pieces_of(*file);
  for (const Stretch& stretch : layout.stretches) {
    for (const uint64_t end : stretch.ends) {
      if (rest.empty() || rest.front().offset_bytes + rest.front().size_bytes != end ||
          plan.sections[rest.front().section].name != stretch.name) {
        return nullptr;
      }
      rest = rest.subspan(1);
    }
  }
  return &*file;
}

// Adds to the plan's last file. False if the stretch cannot be of this tensor.
bool add_tensor_as(const Stretch& stretch, Section section, Plan& plan) {
  if (section.type() != stretch.type) {
    const auto* codec = std::ranges::find(kCodecs, stretch.type, &Codec::name);
    if (codec == kCodecs.end() || codec->encoder == nullptr || !section.tensor->yields(kF32) ||
        section.tensor->columns() % codec->block_weights != 0) {
      return false;
    }
    section = {std::move(section.name), std::move(section.tensor), codec};
  }
  const uint64_t end = plan.files.back().size_bytes + section.size_bytes();
  if (stretch.ends.back() != end && stretch.ends.back() != round_up(end, kGgufAlignment)) {
    return false;
  }
  plan.add_section(std::move(section), stretch.ends.back() == end ? 1 : kGgufAlignment);
  return true;
}

bool add_zeros_for(const Stretch& stretch, Plan& plan) {
  for (const uint64_t end : stretch.ends) {
    const uint64_t size_bytes = end - plan.files.back().size_bytes;
    if (size_bytes > kPieceBytes) return false;
    plan.add_bytes(stretch.name, literal_bytes(std::string(size_bytes, '\0')));
  }
  return true;
}

Plan laid_out_as(const Plan& today, std::span<const FileLayout> layouts) {
  const SectionsByName sections = tensors_of(today);
  Plan plan = today;
  plan.files.clear();
  for (const FileLayout& layout : layouts) {
    if (const PlannedFile* alike = planned_alike(today, layout)) {
      plan.files.push_back(*alike);
      continue;
    }
    PlannedFile& file = plan.add_file(layout.file.path);
    file.is_entry = layout.file.is_entry;
    file.hole_bytes = layout.file.hole_bytes;
    const bool fits = std::ranges::all_of(layout.stretches, [&](const Stretch& stretch) {
      const auto found = sections.find(stretch.name);
      return found != sections.end() ? add_tensor_as(stretch, *found->second, plan)
                                     : add_zeros_for(stretch, plan);
    });
    if (!fits) plan.files.pop_back();
  }
  return plan;
}

}  // namespace

RecordedPlan replan_as_recorded(FileSystem& files, Replanner& replanner,
                                const std::string& manifest, const std::string& artifact) {
  ManifestReader reader(files, manifest);
  ManifestHead head = reader.head();
  head.follow_rename(artifact);
  const std::vector<FileLayout> layouts = read_layouts(reader, head);
  Plan today = replanner.replan(head, artifact);
  if (const std::optional<ManifestHead> ruled = with_recorded_types(head, today, layouts)) {
    today = replanner.replan(*ruled, artifact);
  }
  const bool is_alike = (head.experts || layouts.size() == today.files.size()) &&
                        std::ranges::all_of(layouts, [&](const FileLayout& layout) {
                          return planned_alike(today, layout) != nullptr;
                        });
  std::optional<Plan> recorded;
  if (!is_alike) recorded = laid_out_as(today, layouts);
  return {std::move(today), std::move(recorded)};
}

}  // namespace kconv
