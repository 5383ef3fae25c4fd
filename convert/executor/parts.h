// Several processes fill one plan's temporaries, each with a journal of its own. Only a run that is
// not a part renames anything.
#pragma once

#include <deque>

#include "convert/executor/job_state.h"

namespace kconv {

// The selected files or, for a part, those of them that fall to it. It follows from the plan alone.
std::vector<bool> share_of(const Plan& plan, const std::optional<Part>& part);

// A job's journal and locks. Parts keep out a whole run, and a whole run everything else.
class JobJournals {
 public:
  explicit JobJournals(const JobContext& job);

  Journal& own() { return journals_.back(); }
  // Every one that this job continues from, with its own last.
  const std::deque<Journal>& all() const { return journals_; }
  // Call this once its own holds what they did, and before any temporary is made.
  void settle_with_others();

 private:
  void refuse_other_parts() const;

  const JobContext& job_;
  std::optional<Journal> gate_;  // a part's hold on the whole run's journal
  std::deque<Journal> journals_;
};

}  // namespace kconv
