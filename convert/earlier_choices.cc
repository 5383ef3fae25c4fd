#include "convert/earlier_choices.h"

#include <algorithm>
#include <map>

#include "convert/text.h"
#include "formats/io/path.h"
#include "formats/remains.h"

namespace kconv {
namespace {

// Records outlast files that were deleted, and the next ones may be of another model.
bool has_files_left(FileSystem& files, const std::string& folder, const JournalHead& head) {
  if (!is_folder(files, folder)) return false;
  return std::ranges::any_of(sorted_names(files, folder), [&](const std::string& name) {
    return std::ranges::any_of(head.files, [&](const std::string& own) {
      return name == own || name.starts_with(temporary_beside(own));
    });
  });
}

// Such a job cannot start over, or the first version's own --force may be what is repeated. Only
// that version's journals name no artifact.
bool outlasts_force(FileSystem& files, const std::string& manifest, const JournalHead& head) {
  if (!is_unfinished(files, manifest)) return false;
  const std::string remains =
      remains_folder_for(files, stem_of(manifest, kManifestEnding), manifest);
  return head.is_in_place || read_consumer(files, remains) ||
         (head.may_replace && head.artifact.empty());
}

}  // namespace

bool may_repack(FileSystem& files, const std::string& manifest, bool force) {
  const std::optional<JournalHead> head = latest_head(files, manifest);
  return !head || (force && !outlasts_force(files, manifest, *head)) ||
         std::ranges::any_of(head->options,
                             [](const auto& option) { return option.first == "repack"; });
}

void keep_earlier_choices(FileSystem& files, const std::string& output, const JobOptions& job,
                          bool is_from_gguf, QuantizeOptions& options) {
  const std::optional<ConsumerRecord> consumer =
      read_consumer(files, remains_folder_for(files, output, job.manifest));
  const std::optional<JournalHead> head =
      latest_head(files, job.manifest.empty() ? manifest_path_for(output) : job.manifest);
  if (job.force || !head || head->stage != "quantize" ||
      !(consumer || has_files_left(files, parent_path(output), *head))) {
    return;
  }
  if (is_from_gguf) {
    options.types.uses_mixes_of_0_1 = consumer && consumer->version == kFirstVersion;
    return;
  }
  std::map<std::string, std::string> recorded(head->options.begin(), head->options.end());
  if (options.name.empty()) options.name = recorded["name"];
  options.allows_incompatible = options.allows_incompatible || consumer.has_value();
  options.has_labels = recorded["labels"] == "true";
  options.types.uses_mixes_of_0_1 = !options.has_labels;
}

void keep_earlier_choices(FileSystem& files, const std::string& output, const JobOptions& job,
                          CompressOptions& options) {
  if (!is_folder(files, output) || sorted_names(files, output).empty()) return;
  options.repacks =
      may_repack(files, job.manifest.empty() ? manifest_path_for(output) : job.manifest, job.force);
  const std::optional<ConsumerRecord> consumer =
      read_consumer(files, remains_folder_for(files, output, job.manifest));
  options.names_embeddings = !consumer || consumer->version != kFirstVersion;
  options.spares_tower = options.names_embeddings;
  options.unties_text_model = options.names_embeddings;
}

}  // namespace kconv
