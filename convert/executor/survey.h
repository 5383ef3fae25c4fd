#pragma once

#include "convert/executor/parts.h"

namespace kconv {

// Works out what earlier runs left, from the journals, the manifest and the files themselves, and
// refuses whatever would need --force. Changes nothing.
JobState survey(const JobContext& job, const JobJournals& journals);

}  // namespace kconv
