#include "convert/recipes/calibration.h"

#include <algorithm>
#include <set>

#include "convert/text.h"
#include "quant/error.h"

namespace kconv {
namespace {

// "a", or "a and 2 more tensors".
std::string name_some(std::span<const std::string_view> names) {
  if (names.size() == 1) return std::string(names.front());
  return fmt::format("{} and {}", names.front(), count_of(names.size() - 1, "more tensor"));
}

// attn_kv_b is multiplied by each token's latent, and its two halves by queries and by averages of
// latents, so the entries of one layout cannot serve the other.
bool is_in_other_layout(std::string_view name, const Imatrix& imatrix) {
  const std::string_view role = LayerName(name).rest;
  const std::string block(name.substr(0, name.size() - role.size()));
  if (role == "attn_kv_b.weight") return imatrix.entries.contains(block + "attn_v_b.weight");
  return (role == "attn_k_b.weight" || role == "attn_v_b.weight") &&
         imatrix.entries.contains(block + "attn_kv_b.weight");
}

// Empty unless that is why some of these have no entry.
std::string layout_advice(std::span<const std::string_view> names, const Imatrix& imatrix) {
  for (const std::string_view name : names) {
    if (!is_in_other_layout(name, imatrix)) continue;
    const bool is_unsplit = name.ends_with("attn_kv_b.weight");
    return fmt::format("; it was made with attn_kv_b {}, so calibrate on {}",
                       is_unsplit ? "split" : "whole",
                       is_unsplit ? "a GGUF written with --unsplit-mla" : "the checkpoint");
  }
  return "";
}

void note_unreached(std::span<const Section> sections, const std::string& path, Plan& plan) {
  std::vector<std::string_view> unreached;
  for (const Section& section : sections) {
    if (section.importance && section.importance->is_uniform()) unreached.push_back(section.name);
  }
  if (const uint64_t count = count_unreached_experts(sections); count != 0) {
    plan.notes.push_back(
        fmt::format("{}: calibration never reached {}, so the pooled statistics of the "
                    "same layer stand in",
                    path, count_of(count, "expert")));
  }
  if (!unreached.empty()) {
    plan.warnings.push_back(
        fmt::format("{}: calibration reached nothing in {}, where all columns count alike", path,
                    name_some(unreached)));
  }
}

}  // namespace

ImportanceNeeds::ImportanceNeeds(std::span<const Section> sections, const Recipe& recipe,
                                 const Mix& mix) {
  for (size_t i = 0; i < sections.size(); ++i) {
    const Section& section = sections[i];
    if (section.is_encoded() && mix.needs_importance(role_of(section.name), *section.codec)) {
      (recipe.choices[i].source == TypeChoice::Source::kRecipe ? excused : firm).insert(i);
    }
  }
}

std::string ImportanceNeeds::complaint(std::span<const Section> sections) const {
  if (firm.empty() && excused.empty()) return "";
  const Section& section = sections[*(firm.empty() ? excused : firm).begin()];
  return fmt::format(
      "tensor \"{}\" is to be {}, which {} an importance matrix; make one with \"krun imatrix\" "
      "and add --imatrix, or choose a wider type",
      section.name, section.codec->name, firm.empty() ? "does badly without" : "needs");
}

void select_entries(Imatrix& imatrix, std::span<const std::string> parts, bool excludes) {
  const std::string_view flag = excludes ? "--exclude-weights" : "--include-weights";
  std::set<std::string> matched;
  for (const std::string& part : parts) {
    bool is_found = false;
    for (const auto& [name, entry] : imatrix.entries) {
      if (!contains(name, part)) continue;
      matched.insert(name);
      is_found = true;
    }
    if (is_found) continue;
    fail_usage("{}: no entry of {} has \"{}\" in its name; give part of a name such as {}", flag,
               imatrix.input->path, part, imatrix.entries.begin()->first);
  }
  std::erase_if(imatrix.entries,
                [&](const auto& entry) { return matched.contains(entry.first) == excludes; });
  if (imatrix.entries.empty()) {
    fail_usage("{}: leaves no entry of {}; leave out --imatrix instead", flag, imatrix.input->path);
  }
}

void check_same_model(const Imatrix& imatrix, std::span<const std::string> entry_names) {
  for (const std::string& name : entry_names) {
    if (imatrix.entries.contains(name)) return;
  }
  fail_input(
      "{}: has no entry for any tensor of this model; use an importance matrix that was made for "
      "it",
      imatrix.input->path);
}

void calibrate(std::span<Section> sections, std::span<const std::string> entry_names,
               Statistics& statistics, const ImportanceNeeds& needs, Plan& plan) {
  const Imatrix& imatrix = statistics.imatrix();
  const std::string& path = imatrix.input->path;
  // What names alone show comes first, since the values can take seconds to read.
  std::vector<std::string_view> needed;
  std::vector<std::string_view> missed;
  bool is_used = false;
  for (size_t i = 0; i < sections.size(); ++i) {
    const Section& section = sections[i];
    if (!section.is_encoded() || !section.codec->weighs_columns()) continue;
    const Role role = role_of(section.name);
    if (imatrix.entries.contains(entry_names[i])) {
      is_used = true;
    } else if (role != Role::kOutput && role != Role::kEmbedding) {
      (needs.firm.contains(i) ? needed : missed).push_back(entry_names[i]);
    }
  }
  if (!needed.empty()) {
    const std::string advice = layout_advice(needed, imatrix);
    fail_input(
        "{}: has no entry for {}, and types of so few bits need one{}, or choose a wider type "
        "there with --tensor-type",
        path, name_some(needed),
        advice.empty() ? "; calibrate again, exclude fewer entries" : advice);
  }
  if (!missed.empty()) {
    plan.warnings.push_back(fmt::format("{}: has no entry for {}, where all columns count alike{}",
                                        path, name_some(missed), layout_advice(missed, imatrix)));
  } else if (!is_used) {
    plan.notes.push_back(fmt::format("{}: changes no weight, since none is encoded with it", path));
  }

  for (size_t i = 0; i < sections.size(); ++i) statistics.attach(sections[i], entry_names[i]);
  statistics.examine(sections, plan.notes);
  if (std::ranges::any_of(sections,
                          [](const Section& section) { return section.covariance != nullptr; })) {
    plan.compensations = statistics.cache();
  }
  note_unreached(sections, path, plan);
}

uint64_t count_unreached_experts(std::span<const Section> sections) {
  std::set<std::pair<std::optional<uint64_t>, uint32_t>> experts;
  for (const Section& section : sections) {
    if (!section.importance || !is_routed_expert(section.name)) continue;
    for (const uint32_t expert : section.importance->unreached()) {
      experts.emplace(LayerName(section.name).layer, expert);
    }
  }
  return experts.size();
}

void describe_imatrix(const Imatrix& imatrix, GgufMetadata& metadata) {
  metadata.remove_if([](std::string_view key) { return key.starts_with("quantize.imatrix."); });
  metadata.set_string("quantize.imatrix.file", imatrix.input->name);
  if (!imatrix.datasets.empty()) {
    const std::string& dataset = imatrix.datasets.front();
    metadata.set_string("quantize.imatrix.dataset",
                        dataset.substr(dataset.find_last_of("/\\") + 1));
  }
  metadata.set_u32("quantize.imatrix.entries_count", static_cast<uint32_t>(imatrix.entries.size()));
  if (imatrix.chunk_count != 0) {
    metadata.set_u32("quantize.imatrix.chunks_count", imatrix.chunk_count);
  }
}

}  // namespace kconv
