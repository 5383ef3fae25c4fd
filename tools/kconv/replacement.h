// The reports that go with --replace-in.
#pragma once

#include "convert/stages/extract.h"
#include "tools/kconv/job_report.h"

namespace kconv {

// How many of the selected experts have 0, 1, 2 or more homes.
void add_home_counts(const ExpertGeometry& geometry, const ExtractOptions& options,
                     Postscript& postscript);

// A done-file lists the experts that a manifest has, for scripts that expect one. It is never read,
// since nothing ties it to a checkpoint. Only another such list is replaced.
void check_done_file(const std::string& path, const Plan& plan);
void write_done_file(const std::string& path, const std::string& manifest);

}  // namespace kconv
