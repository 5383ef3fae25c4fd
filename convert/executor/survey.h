#pragma once

#include "convert/executor/job_state.h"

namespace kconv {

// Works out what earlier runs left, from the journal, the manifest and the files themselves, and
// refuses whatever would need --force. Changes nothing.
JobState survey(const JobContext& job, const Journal& journal);

}  // namespace kconv
