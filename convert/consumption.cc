#include "convert/consumption.h"

#include <algorithm>
#include <map>
#include <set>

#include "convert/executor/source_manifest.h"
#include "convert/source_hashes.h"
#include "convert/sources/weights.h"
#include "convert/text.h"
#include "formats/checkpoint_entry.h"
#include "formats/io/path.h"

namespace kconv {
namespace {

// A blob may serve other revisions and, through a second link, other repositories.
void keep_shared_blobs(FileSystem& files, const Download& download,
                       std::span<Consumption::Shard> shards) {
  for (const std::string& repository : sorted_names(files, download.cache)) {
    const std::string snapshots = fmt::format("{}/{}/snapshots", download.cache, repository);
    if (!is_folder(files, snapshots)) continue;
    for (const std::string& name : files_below(files, snapshots)) {
      const std::string path = join_path(snapshots, name);
      const std::optional<FileStatus> status =
          files.read_link(path) ? files.status(path) : std::nullopt;
      for (Consumption::Shard& shard : shards) {
        const std::string& own = shard.input->path;
        if (!status || !status->same_file(shard.input->status) ||
            (file_name(own) == file_name(path) &&
             same_place(parent_path(own), parent_path(path)))) {
          continue;
        }
        shard.reason_to_keep = path + " uses it too";
      }
    }
  }
}

Consumption::Shard survey_shard(FileSystem& files, const Download& download,
                                const InputFile& input) {
  Consumption::Shard shard{&input, {input.path}};
  const std::string target = files.follow_links(input.path);
  while (named_path(shard.paths.front()) != target) {
    shard.paths.insert(shard.paths.begin(), files.read_link(shard.paths.front()).value_or(target));
  }
  const bool is_in_cache =
      !download.cache.empty() && stays_inside(relative_path(target, download.cache));
  if (shard.paths.size() > 1 && !is_in_cache) {
    shard.reason_to_keep = fmt::format("it is a link to {}, which may have other uses", target);
  }
  for (const std::string& path : shard.paths) {
    if (input.status.is_consumed || files.is_writable(parent_path(path))) continue;
    shard.reason_to_keep = parent_path(path) + " is not writable";
  }
  return shard;
}

// The first place of the output, its records or what it takes to finish it that would not outlast a
// restart, if any.
std::string volatile_place(FileSystem& files, const Plan& plan, const std::string& manifest) {
  std::vector<std::string> places{plan.root(),
                                  manifest.empty() ? manifest_path_for(plan.artifact) : manifest};
  for (const Home& home : plan.homes) places.push_back(plan.real_path(home.name));
  if (plan.source.imatrix != nullptr) places.push_back(plan.source.imatrix->path);
  places.insert(places.end(), plan.source.option_files.begin(), plan.source.option_files.end());
  const auto found = std::ranges::find_if(places, [&](const std::string& place) {
    return files.is_in_memory(nearest_existing(files, place));
  });
  return found != places.end() ? *found : "";
}

// Why the output may not be the model that the user wants to be left with, if it may not.
std::string doubt_about(FileSystem& files, const Plan& plan, const SourceHashes& hashes) {
  if (!plan.warnings.empty()) return "the output may be a poor copy, as the warning says";
  if (!plan.doubt.empty() && !plan.source.has_consumed()) return plan.doubt;
  if (plan.source.checkpoint != nullptr && is_int8_variant(*plan.source.checkpoint)) {
    return "no config describes its INT8 weights, so they may have been misread";
  }
  for (const auto& [name, key] : plan.options) {
    if (name == "prune-layers" && !key.empty() && !plan.source.has_consumed()) {
      return "--prune-layers makes another model of it";
    }
    const bool is_label =
        (key.starts_with("general.") && !key.starts_with("general.architecture") &&
         !key.starts_with("general.type")) ||
        key.starts_with("tokenizer.chat_template");
    if ((name == "remove-kv" || name == "override-kv") && !is_label) {
      return fmt::format("--{} changes {}, so the output may not load", name,
                         key.substr(0, key.find('=')));
    }
  }
  for (const Section& section : plan.sections) {
    if (!section.is_tensor || section.is_lossless() || !section.type().starts_with("IQ1")) continue;
    if (!section.importance || section.importance->is_estimate()) {
      return section.name + " has 1 bit a weight and no imatrix entry";
    }
  }
  if (plan.source.checkpoint != nullptr && plan.source.checkpoint->has_base_elsewhere()) {
    return "the adapter's base may have other uses";
  }
  if (hashes.mixture_warning()) return "the shards may be of two revisions, as the warning says";
  const std::vector<uint32_t> edited = hashes.edited_files();
  if (!edited.empty()) {
    return plan.source.inputs()[edited.front()]->path +
           " does not have the hash that it was published with";
  }
  if (!hashes.edit_warnings().empty()) return "a file of the model is missing, as the warning says";
  return source_warnings(files, plan.source, hashes).empty()
             ? ""
             : "the source may be damaged, as the warning says";
}

struct SourceTensor {
  std::string_view name;
  uint64_t offset_bytes;
  bool is_matrix;  // of weights. A head is left out only if it repeats the embedding.
};
// By their files, and where they end there.
using TensorPlaces = std::map<std::pair<uint32_t, uint64_t>, SourceTensor>;

// Leaves those that the plan does not read, and gives the names of the rest in order.
std::vector<std::string_view> take_converted(const Plan& plan, TensorPlaces& tensors) {
  std::vector<std::string_view> names;
  for (const Piece& piece : plan.pieces) {
    for (const Extent& read : reads_of(plan, piece)) {
      const uint64_t offset = read.input->place_bytes + read.offset_bytes;
      const auto tensor = tensors.upper_bound({read.input->index, offset});
      if (tensor != tensors.end() && tensor->first.first == read.input->index &&
          tensor->second.offset_bytes <= offset) {
        names.push_back(tensor->second.name);
        tensors.erase(tensor);
      }
    }
  }
  std::ranges::sort(names);
  return names;
}

// The outermost module around a tensor of which nothing is converted, or else the tensor itself.
std::string_view unconverted_part(std::string_view name,
                                  std::span<const std::string_view> converted) {
  for (size_t dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.', dot + 1)) {
    const std::string_view start = name.substr(0, dot + 1);
    const auto next = std::ranges::lower_bound(converted, start);
    if (next == converted.end() || !next->starts_with(start)) return start;
  }
  return name;
}

// Such as a vision tower, with its norms and biases. A part with no matrix is computed or unused.
void keep_unconverted_weights(const Plan& plan, std::span<Consumption::Shard> shards) {
  if (plan.dropped.empty()) return;
  TensorPlaces left;
  plan.source.for_each_tensor(
      [&](const std::string& name, std::string_view, const Shape& shape, const Extent& data) {
        if (data.size_bytes == 0) return;
        left[{data.input->index, data.end_bytes()}] = {
            name, data.offset_bytes,
            shape.size() >= 2 && contains(name, "weight") && !contains('.' + name, ".lm_head.")};
      });
  const std::vector<std::string_view> converted = take_converted(plan, left);
  std::set<std::string_view> parts;
  for (const auto& [place, tensor] : left) {
    if (tensor.is_matrix) parts.insert(unconverted_part(tensor.name, converted));
  }
  std::erase_if(left, [&](const auto& entry) {
    return !parts.contains(unconverted_part(entry.second.name, converted));
  });
  for (Consumption::Shard& shard : shards) {
    const auto first = left.lower_bound({shard.input->index, 0});
    if (first == left.end() || first->first.first != shard.input->index) continue;
    shard.reason_to_keep = fmt::format("the output lacks its \"{}\"", first->second.name);
  }
}

std::vector<std::string> losses_of(const Plan& plan) {
  std::vector<std::string> losses;
  std::map<std::string_view, uint64_t> rounded;
  for (const Section& section : plan.sections) {
    if (section.is_tensor && !section.is_lossless()) ++rounded[section.type()];
  }
  losses.reserve(rounded.size() + plan.dropped.size() + 1);
  for (const auto& [type, count] : rounded) {
    losses.push_back(
        fmt::format("the exact values of {} stored as {}", count_of(count, "tensor"), type));
  }
  for (const DroppedTensors& dropped : plan.dropped) {
    losses.push_back(
        fmt::format("{} left out: {}", count_of(dropped.count, "tensor"), dropped.rule));
  }
  losses.emplace_back(
      "the source's own files, which --force, --repair and \"verify --source\" need");
  return losses;
}

}  // namespace

Consumption::Consumption(FileSystem& files, ConsumableFiles& source_files, const Plan& plan,
                         const std::string& manifest)
    : source(source_files), losses(losses_of(plan)) {
  const Download download(files, plan.source.folder());
  std::map<uint32_t, size_t> by_index;
  for (const InputFile* input : plan.source.shards()) {
    by_index[input->index] = shards.size();
    shards.push_back(survey_shard(files, download, *input));
  }
  if (!download.cache.empty()) keep_shared_blobs(files, download, shards);
  for (uint32_t i = 0; i < plan.pieces.size(); ++i) {
    for (const Extent& read : reads_of(plan, plan.pieces[i])) {
      const auto found = by_index.find(read.input->index);
      if (found == by_index.end()) continue;
      std::vector<uint32_t>& pieces = shards[found->second].pieces;
      if (pieces.empty() || pieces.back() != i) pieces.push_back(i);
    }
  }
  keep_unconverted_weights(plan, shards);
  for (Shard& shard : shards) {
    if (download.client == Download::Client::kOllama) {
      shard.reason_to_keep = "Ollama's models use it";
    }
  }

  const SourceHashes hashes(files, plan.source);
  const std::string doubt = doubt_about(files, plan, hashes);
  const std::string in_memory = volatile_place(files, plan, manifest);
  for (Shard& shard : shards) {
    const InputFile& input = *shard.input;
    shard.has_download_hash = hashes.published(input.index) != nullptr;
    if (input.status.is_consumed) {
      shard.reason_to_keep.clear();
    } else if (shard.pieces.empty()) {
      shard.reason_to_keep = "nothing is made from it";
    } else if (plan.source.checkpoint != nullptr && &input == plan.source.checkpoint->adapter()) {
      shard.reason_to_keep = "it is an adapter, which cannot be taken out of the output again";
    } else if (!stays_inside(relative_path(parent_path(input.path), plan.source.folder()))) {
      shard.reason_to_keep = "its folder is a link to another place";
    } else if (!in_memory.empty() && !files.is_in_memory(input.path)) {
      shard.reason_to_keep = in_memory + " is in memory, and would not outlast a restart";
    } else if (!doubt.empty()) {
      shard.reason_to_keep = doubt;
    }
  }
}

bool Consumption::deletes() const {
  return std::ranges::any_of(shards, [](const Shard& shard) {
    return shard.reason_to_keep.empty() && !shard.input->status.is_consumed;
  });
}

}  // namespace kconv
