#include "convert/stages/extract.h"

#include <algorithm>

#include "convert/stages/indexer.h"
#include "convert/stages/resident.h"
#include "convert/stages/spine.h"
#include "formats/inventory.h"
#include "formats/io/path.h"
#include "formats/journal.h"
#include "formats/store_location.h"
#include "formats/vocabulary/vocabulary.h"
#include "quant/error.h"

namespace kconv {
namespace {

IndexRange checked_range(const std::optional<IndexRange>& asked, IndexRange whole,
                         std::string_view flag) {
  if (asked && (asked->first < whole.first || asked->last > whole.last)) {
    fail_usage("{}: {}-{} is outside this model's experts; choose a range within {}-{}", flag,
               asked->first, asked->last, whole.first, whole.last);
  }
  return asked.value_or(whole);
}

// Experts, and what the reference tools leave among them.
bool is_confusable_in_home(std::string_view path) {
  std::string name = file_name(path);
  if (name.ends_with(".part") || name.ends_with(".recode-tmp")) name.erase(name.rfind('.'));
  return ExpertId::parse(name) || name == ".k31-replace-done";
}

// Also the records of parts that were written by themselves, which would answer for the new files.
bool is_confusable_in_store(std::string_view path) {
  if (path.find('/') != std::string_view::npos) return is_confusable_in_home(path);
  const auto is = [&](std::string_view part, std::string_view ending) {
    return path.starts_with(part) && path.substr(part.size()) == ending;
  };
  for (const std::string_view part : {kExpertFolder, kSpineName, kIndexerPrefix}) {
    if (is(part, ".kconv") || is(part, ".kconv.journal")) return true;
  }
  return is(kIndexerPrefix, ".bin") || is(kIndexerPrefix, ".json") ||
         is(kSpineName, kCompactNoteEnding);
}

// `first_name` is what the artifact calls its first home.
void add_homes(Plan& plan, const Placement& placement, std::string_view first_name) {
  for (const std::string& folder : placement.folders()) {
    const std::string name = plan.homes.empty() ? std::string(first_name)
                                                : fmt::format("experts-{}", plan.homes.size() + 1);
    plan.homes.push_back(
        {name, same_place(folder, join_path(plan.artifact, name)) ? "" : absolute_path(folder)});
  }
}

void add_expert(Plan& plan, const StoreSource& source, size_t index) {
  for (const Weight* weight : source.expert(index)) {
    if (plan.files.back().is_selected) {
      plan.totals.add(weight->encoding, weight->shape(), weight->stored_bytes);
    }
    for (NamedTensor& plane : weight->tensor->planes()) {
      const StoredTensor* stored =
          plane.name == weight->scales->name ? weight->scales : weight->stored;
      const Codec* codec = &plane.tensor->exact_codec();
      plan.add_section({std::move(plane.name), std::move(plane.tensor), codec, stored});
    }
  }
}

void add_experts(Plan& plan, const StoreSource& source, const Placement& placement,
                 const Selection& selection) {
  const ExpertGeometry& geometry = source.geometry();
  plan.experts = geometry;
  size_t file_count = 0;
  for (size_t index = 0; index < geometry.count(); ++index) {
    file_count += placement.copy_count(index);
  }
  plan.files.reserve(plan.files.size() + file_count);
  plan.sections.reserve(plan.sections.size() + 6 * geometry.count());
  plan.pieces.reserve(plan.pieces.size() + 6 * file_count);
  size_t homeless = 0;
  for (size_t index = 0; index < geometry.count(); ++index) {
    const ExpertId id = geometry.at(index);
    homeless += placement.copy_count(index) == 0 && selection.contains(id) ? 1 : 0;
    for (size_t home = 0, copies = 0; home < plan.homes.size(); ++home) {
      if (!placement.goes_to(index, home)) continue;
      std::string path = join_path(plan.homes[home].name, id.file_name());
      if (copies++ > 0) {
        plan.add_copy(std::move(path));
        continue;
      }
      plan.add_file(std::move(path)).is_selected = selection.contains(id);
      add_expert(plan, source, index);
    }
  }
  if (homeless == 0) return;
  fail_usage(
      "--replace-in: these folders have no file for {} of the experts; name every folder of the "
      "store, or add --out-experts to give them one",
      homeless);
}

// Whether this run has all the experts, or the last that the manifest's runs lacked.
bool completes_store(FileSystem& files, const std::string& manifest, const ExpertGeometry& geometry,
                     const Selection& selection) {
  std::vector<bool> is_done(geometry.count());
  for (size_t i = 0; i < is_done.size(); ++i) is_done[i] = selection.contains(geometry.at(i));
  const auto is_whole = [&] { return std::ranges::count(is_done, false) == 0; };
  if (is_whole() || !files.status(manifest) ||
      !starts_as_manifest(*files.open(manifest, Access::kRead))) {
    return is_whole();
  }
  const ManifestReader reader(files, manifest);
  for (const ManifestFile& file : reader.head().files) {
    if (file.is_entry) return false;
    if (const std::optional<size_t> index = geometry.index_of(file_name(file.path))) {
      is_done[*index] = true;
    }
  }
  return is_whole();
}

// Not while runs for more of the experts are still to come.
bool records_spine(FileSystem& files, const std::string& manifest) {
  const std::optional<JournalHead> head = latest_head(files, manifest);
  return head && std::ranges::count(head->files, kSpineName) != 0;
}

// A store that was moved stays finished, and keeps the paths that its spine records.
void keep_recorded_folders(FileSystem& files, const Plan& plan, const std::string& manifest,
                           SpineOptions& spine) {
  if (!files.status(manifest) || !starts_as_manifest(*files.open(manifest, Access::kRead)) ||
      !holds_experts(files, spine.primary_folder)) {
    return;
  }
  const ManifestReader reader(files, manifest);
  if (reader.head().homes.size() != plan.homes.size()) return;
  for (const auto& [name, value] : reader.head().options) {
    if (name == "primary-experts") spine.primary_folder = value;
    if (name == "dir-b-experts") spine.second_folder = value;
  }
}

// The inventory is missing while a job writes meta/, and the journal then speaks for the folder.
bool is_meta(FileSystem& files, const std::string& folder, const std::string& other_manifest) {
  const auto records_meta = [&](const std::string& manifest) {
    const std::optional<JournalHead> head = latest_head(files, manifest);
    return head && head->stage == "extract --out-meta";
  };
  return files.status(join_path(folder, kInventoryName)) ||
         records_meta(manifest_path_for(named_path(folder))) ||
         (!other_manifest.empty() && records_meta(other_manifest));
}

// The executor refuses the source's own folder, and asks for --force unless it works in place.
void refuse_other_model(FileSystem& files, const StoreSource& source, const std::string& folder,
                        const ExtractOptions& options) {
  const std::optional<FileStatus> status = files.status(folder);
  if (!status || !status->is_directory || same_place(folder, source.checkpoint().folder())) return;
  const bool is_unasked = !options.placement.replaced_folders.empty() && !options.placement.force;
  const bool is_foreign = !is_meta(files, folder, options.manifest);
  for (const std::string& name : files.open_directory(folder)->names()) {
    const bool is_lost = name == kConfigName || (is_unasked && is_loaded_companion(name));
    if (name.ends_with(".safetensors") || (is_foreign && is_lost)) {
      fail_usage("{}: holds a model's {}, and is not a store's meta/; choose another --out-meta",
                 folder, name);
    }
  }
}

// meta/ only copies the tokenizer, but no spine could be made from it without a good one.
void expect_vocabulary(const StoreSource& source) {
  const auto embedding =
      std::ranges::find(source.tensors(), "token_embd.weight", &NamedTensor::name);
  require(embedding != source.tensors().end());
  read_vocabulary(source.checkpoint(), embedding->tensor->rows());
}

// Only a folder of experts may have nothing else in it, but no two parts can share a manifest.
void check_apart(std::span<const Plan> plans) {
  for (const Plan& plan : plans) {
    for (const Plan& other : plans) {
      bool is_clash = &plan != &other && same_place(plan.artifact, other.artifact);
      for (const Home& home : other.homes) {
        const std::string folder = other.real_path(home.name);
        const bool is_own_root = &plan == &other && other.homes.front().name == ".";
        is_clash |= !is_own_root && (same_place(plan.artifact, folder) ||
                                     same_place(parent_path(plan.artifact), folder));
      }
      if (is_clash) {
        fail_usage(
            "{}: is, or lies in, the folder of another output; give each part a folder of its own",
            plan.artifact);
      }
    }
  }
}

}  // namespace

Selection::Selection(const ExpertGeometry& geometry, std::optional<IndexRange> layers,
                     std::optional<IndexRange> experts)
    : layers_(checked_range(layers, {geometry.first_layer, geometry.end_layer - 1U}, "--layers")),
      experts_(checked_range(experts, {0, geometry.experts_per_layer - 1U}, "--expert-range")) {}

bool Selection::contains(ExpertId id) const {
  return id.layer >= layers_.first && id.layer <= layers_.last && id.expert >= experts_.first &&
         id.expert <= experts_.last;
}

std::shared_ptr<const Plan> plan_sequel(const StoreSource& source, bool is_required) {
  try {
    Plan spine = source.start_plan("spine", std::string(kSpineName), false);
    add_spine(spine, source, std::string(kSpineName), {});
    if (has_indexer(source)) add_indexer(spine, source, std::string(kIndexerPrefix), true);
    return std::make_shared<const Plan>(std::move(spine));
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInput || is_required) throw;
    return nullptr;
  }
}

Plan plan_experts(FileSystem& files, const StoreSource& source, const ExtractOptions& options) {
  const Selection selection(source.geometry(), options.layers, options.experts);
  const Placement placement(files, source.geometry(), options.placement);
  Plan plan = source.start_plan("extract --out-experts",
                                files.follow_links(placement.folders().front()), true);
  plan.is_in_place = !options.placement.replaced_folders.empty();
  plan.is_confusable = is_confusable_in_home;
  plan.origin.norms = source.norms();
  add_homes(plan, placement, ".");
  add_experts(plan, source, placement, selection);
  // Experts need no spine, unless they take the place of some that have one.
  plan.sequel = plan_sequel(source, plan.is_in_place && !options.placement.force);
  return plan;
}

Plan plan_every_expert(const StoreSource& source, const std::string& folder) {
  Plan plan = source.start_plan("extract --out-experts", folder, true);
  plan.experts = source.geometry();
  for (size_t index = 0; index < source.geometry().count(); ++index) {
    plan.add_file(source.geometry().at(index).file_name());
    add_expert(plan, source, index);
  }
  return plan;
}

Plan plan_store(FileSystem& files, const StoreSource& source, const std::string& folder,
                const ExtractOptions& options) {
  Plan plan = source.start_plan("extract", folder, true);
  plan.is_in_place = !options.placement.replaced_folders.empty();
  plan.is_confusable = is_confusable_in_store;
  plan.origin.norms = source.norms();
  PlacementOptions places = options.placement;
  if (places.out_folders.empty() && !plan.is_in_place) {
    places.out_folders = {join_path(plan.artifact, kExpertFolder)};
  }
  Placement placement(files, source.geometry(), places);
  placement.house_the_homeless();
  add_homes(plan, placement, kExpertFolder);
  const std::string inner = join_path(plan.artifact, kExpertFolder);
  const auto is_inner = [&](const std::string& home) { return same_place(home, inner); };
  if (std::ranges::none_of(placement.folders(), is_inner) && holds_experts(files, inner)) {
    fail_usage(
        "{}: holds experts that would be taken for this store's; move or delete them, or name this "
        "folder too",
        inner);
  }

  const Selection selection(source.geometry(), options.layers, options.experts);
  const std::string manifest =
      options.manifest.empty() ? manifest_path_for(plan.artifact) : options.manifest;
  const bool is_whole = completes_store(files, manifest, source.geometry(), selection);
  const std::vector<std::string>& folders = placement.folders();
  SpineOptions spine{
      .primary_folder = absolute_path(folders[0]),
      .second_folder = folders.size() > 1 ? absolute_path(folders[1]) : "",
      .name = options.name.empty() && has_indexer(source) ? "Kimi K3.1 Pro" : options.name,
      .is_compact = options.is_compact};
  if (!options.placement.force && !plan.is_in_place) {
    keep_recorded_folders(files, plan, manifest, spine);
  }
  if (files.status(plan.artifact)) {
    const bool replaces =
        options.placement.force || (plan.is_in_place && records_spine(files, manifest));
    keep_earlier_types(files, manifest, replaces, spine);
  }
  add_spine(plan, source, std::string(kSpineName), spine, is_whole);
  if (has_indexer(source)) add_indexer(plan, source, std::string(kIndexerPrefix), is_whole);
  add_experts(plan, source, placement, selection);
  return plan;
}

std::vector<Plan> plan_extraction(FileSystem& files, const StoreSource& source,
                                  const ExtractPlaces& places, const ExtractOptions& options) {
  std::vector<Plan> plans;
  if (!places.meta.empty()) {
    refuse_other_model(files, source, places.meta, options);
    expect_vocabulary(source);
    plans.push_back(plan_meta(source, places.meta));
  }
  if (!places.resident.empty()) {
    // One folder cannot have two manifests.
    const bool is_shared = !places.meta.empty() && same_place(places.meta, places.resident);
    plans.push_back(is_shared ? plan_resident(source, join_path(places.resident, "tensors"), ".")
                              : plan_resident(source, places.resident));
  }
  if (!places.indexer.empty()) plans.push_back(plan_indexer(source, places.indexer));
  const bool replaces = !options.placement.replaced_folders.empty();
  for (Plan& part : plans) part.is_in_place = places.has_experts && replaces;
  if (places.has_experts && !places.store.empty()) {
    plans.push_back(plan_store(files, source, places.store, options));
  } else if (places.has_experts && (replaces || !options.placement.out_folders.empty())) {
    plans.push_back(plan_experts(files, source, options));
  }
  check_apart(plans);
  return plans;
}

}  // namespace kconv
