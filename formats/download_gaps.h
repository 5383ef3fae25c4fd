// What a download lacks, or has left from another revision. See docs/formats.md.
#pragma once

#include "formats/download.h"
#include "formats/io/input_file.h"

namespace kconv {

// Whether the checkpoint in `folder` is another model without the file of that name.
bool is_missed(FileSystem& files, const std::string& folder, std::string_view name);
// For such a file, which was published and is absent.
std::string absence_warning(const std::string& path, const Download& download,
                            const std::string& name);
// For settings from another repository that may not belong with the weights or the adapter.
std::vector<std::string> addition_warnings(const std::string& folder, const Download& download);
// For every absent file, and those too.
std::vector<std::string> absence_warnings(FileSystem& files, const std::string& folder,
                                          const Download& download);

// Whether such a file was never fetched, and the rest would load as another model without a word.
bool is_unfetched(const Download& download, const std::string& name);
// Whether it is weights, their index, or such a file.
bool shapes_model(FileSystem& files, const std::string& folder, const std::string& name);
// Those of a model's files that an update has left behind, if no revision has them all.
std::vector<std::string> left_behind(const Download& download, std::span<const std::string> names);
// For one of those.
std::string_view why_left_behind(const Download& download, const std::string& name);
inline constexpr std::string_view kStoppedTransfer = "was being downloaded when the client stopped";
// "PATH: cause; remedy" if the checkpoint in `folder`, which is read from `inputs`, has either
// fault.
std::optional<std::string> unfinished_download(FileSystem& files, const std::string& folder,
                                               const Download& download, const InputFiles& inputs);

// "PATH: cause; remedy" if some of the `present` shards have been fetched from another revision
// than the `consumed` ones, which are gone.
std::optional<std::string> change_of_revision(std::span<const Downloads::Record> consumed,
                                              std::span<const Downloads::Record> present);

// For any of these shards that may be of another revision than the rest.
std::optional<std::string> mixture_warning(std::span<const Downloads::Record> shards);

}  // namespace kconv
