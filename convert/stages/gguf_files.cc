#include "convert/stages/gguf_files.h"

#include <algorithm>
#include <set>

#include "convert/graph/leaves.h"
#include "formats/io/path.h"
#include "quant/error.h"

namespace kconv {
namespace {

// A whole file and any splits of that name could be taken for each other. But the source's own
// splits stay, beside the file that they are merged into.
std::function<bool(std::string_view)> confusable_with(const Plan& plan) {
  std::set<std::string, std::less<>> sources;
  if (plan.source.gguf != nullptr && same_place(plan.source.folder(), plan.root())) {
    for (const auto& input : plan.source.gguf->inputs) sources.insert(input->name);
  }
  return [sources, whole = file_name(plan.artifact)](std::string_view other) {
    const std::optional<SplitName> split = SplitName::parse(other);
    return other == whole || (split && split->prefix == SplitName::of(whole, 1, 1).prefix &&
                              !sources.contains(other));
  };
}

// Takes the keys, which only the first file has.
std::string header_of(GgufMetadata& metadata, std::span<const Section> sections,
                      const SplitLayout& layout, size_t split) {
  GgufMetadata keys = std::exchange(metadata, GgufMetadata());
  if (layout.is_numbered) set_split_keys(keys, split, layout.starts.size() - 1, sections.size());
  std::vector<GgufTensor> entries;
  for (size_t i = layout.starts[split]; i < layout.starts[split + 1]; ++i) {
    entries.push_back({sections[i].name, sections[i].codec, sections[i].shape()});
  }
  return gguf_header(keys, entries);
}

}  // namespace

void SplitOptions::add_options(Plan& plan) const {
  const auto spelling = [](uint64_t limit) {
    return limit == kNoLimit ? "" : std::to_string(limit);
  };
  plan.options.emplace_back("split-max-size", spelling(most_bytes));
  plan.options.emplace_back("split-max-tensors", spelling(most_tensors));
  plan.options.emplace_back("no-tensor-first-split", starts_empty ? "true" : "false");
}

SplitLayout choose_splits(std::span<const Section> sections, const SplitOptions& options,
                          const GgufMetadata* metadata, std::vector<std::string>& notes) {
  constexpr uint64_t kEntryBytes = 64;       // more than a tensor's entry needs besides its name
  constexpr uint64_t kSplitKeysBytes = 160;  // more than a header with only the split keys
  const bool counts_headers = metadata != nullptr;
  std::vector<uint64_t> sizes;
  for (const Section& section : sections) {
    sizes.push_back(round_up(section.size_bytes(), kGgufAlignment) +
                    (counts_headers ? section.name.size() + kEntryBytes : 0));
  }
  if (const auto largest = std::ranges::max_element(sizes);
      largest != sizes.end() && *largest > options.most_bytes) {
    const Section& section = sections[largest - sizes.begin()];
    notes.push_back(fmt::format(
        "some splits are larger than --split-max-size, since a tensor is never divided and {} "
        "has {} bytes",
        section.name, section.size_bytes()));
  }
  const bool shares_first = counts_headers && !options.starts_empty;
  std::vector<size_t> starts =
      split_by_size(sizes, options.most_bytes, counts_headers ? kSplitKeysBytes : 0,
                    shares_first ? gguf_header(*metadata, {}).size() : 0, options.most_tensors);
  if (options.starts_empty) starts.insert(starts.begin(), 0);
  const bool is_numbered = starts.size() > 2;
  return {std::move(starts), is_numbered};
}

uint64_t gguf_files_bytes(GgufMetadata metadata, std::span<const Section> sections,
                          const SplitLayout& layout) {
  uint64_t bytes = 0;
  for (size_t split = 0; split + 1 < layout.starts.size(); ++split) {
    bytes += header_of(metadata, sections, layout, split).size();
  }
  for (const Section& section : sections) bytes += round_up(section.size_bytes(), kGgufAlignment);
  return bytes;
}

void add_gguf_files(Plan& plan, GgufMetadata metadata, std::vector<Section> sections,
                    const SplitLayout& layout) {
  const size_t count = layout.starts.size() - 1;
  const std::string whole = file_name(plan.artifact);
  if (count > UINT16_MAX) {
    fail_usage("{}: would need {} splits; raise --split-max-size", plan.artifact, count);
  }
  if (SplitName::parse(whole)) {
    fail_usage("{}: is the name of one split; leave out the numbers, which are added as needed",
               plan.artifact);
  }
  plan.is_confusable = confusable_with(plan);

  for (uint32_t split = 0; split < count; ++split) {
    const std::string name =
        layout.is_numbered ? SplitName::of(whole, split + 1, count).path() : whole;
    plan.add_file(name).is_entry = split == 0;
    plan.add_bytes("header", literal_bytes(header_of(metadata, sections, layout, split)));
    for (size_t i = layout.starts[split]; i < layout.starts[split + 1]; ++i) {
      plan.add_tensor(std::move(sections[i]), kGgufAlignment);
    }
  }
}

}  // namespace kconv
