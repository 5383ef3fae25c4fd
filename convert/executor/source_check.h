// What a job must know of its source before it gives up something that cannot be made again.
#pragma once

#include "convert/executor/job_state.h"
#include "convert/executor/source_manifest.h"

namespace kconv {

// Says which of the download's files this job has to check. Parts share that work out, and leave
// what they do not get to the run that joins them.
void demand_downloads(const JobContext& job, const JobState& state);

using OwnDamageReport = std::function<void(const SourceManifest&, const ManifestPiece&)>;

// Reports the pieces of those inputs that have changed since kconv wrote them, if it did.
void find_own_damage(FileSystem& files, const PlanSource& source,
                     std::span<const InputFile* const> inputs, size_t lanes,
                     const Supervision& supervision, const OwnDamageReport& report);

// Refuses to consume such a source if any of its bytes has changed, even outside its tensors.
void check_own_source(const JobContext& job);

// Reads the tensors of the plan's sequel, and asks for every shard's hash to be checked. Any zeros
// go into `state`.
void check_sequel(const JobContext& job, JobState& state);

// Reads all that the rest of the job will, and writes nothing. It fails as that does, and as the
// job would for a damaged download or a bad value. Any zeros go into `state`.
void check_source(const JobContext& job, JobState& state);

}  // namespace kconv
