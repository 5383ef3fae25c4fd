#pragma once

#include "convert/executor/job.h"
#include "convert/stages/compress.h"
#include "convert/stages/quantize.h"

namespace kconv {

// False while a variant or a spine that was begun without repacks is to stay so.
bool may_repack(FileSystem& files, const std::string& manifest, bool force);

// A GGUF that has been begun keeps what its command left to kconv: the name that the source's
// folder gave it and, if the first version began it, that version's keys and mixes. Without this, a
// renamed source or an upgrade would make the same command another plan. Nor is its model
// refused as incompatible once some of the source is gone. --force chooses afresh.
void keep_earlier_choices(FileSystem& files, const std::string& output, const JobOptions& job,
                          bool is_from_gguf, QuantizeOptions& options);
// Likewise, a variant that the first version began goes on rounding packed weights again.
void keep_earlier_choices(FileSystem& files, const std::string& output, const JobOptions& job,
                          CompressOptions& options);

}  // namespace kconv
