#pragma once

#include "convert/stages/store_source.h"

namespace kconv {

struct SpineOptions {
  std::string primary_folder;  // both are recorded as they are
  std::string second_folder;
  std::string name;         // general.name; the architecture's own if empty
  bool is_compact = false;  // ends where the hole would start
  // For smoke tests of an engine. The keys still describe the whole model.
  std::optional<uint64_t> layers;
  bool skips_embedding = false;
  // Packed matrices keep their own values, unless the dialect has only Q8_0. Not so in 0.1.0,
  // which also left the chat templates as they were.
  bool repacks = true;
};

// A spine that was begun without repacks is finished so, and stays so unless it is forced.
void keep_earlier_types(FileSystem& files, const std::string& manifest, bool force,
                        SpineOptions& options);

// Adds the spine as the plan's entry file, and the note that goes with a compact one.
void add_spine(Plan& plan, const StoreSource& source, const std::string& path,
               const SpineOptions& options, bool is_selected = true);
Plan plan_spine(const StoreSource& source, const std::string& path, const SpineOptions& options);

}  // namespace kconv
