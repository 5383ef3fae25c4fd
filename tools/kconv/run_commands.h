#pragma once

#include "tools/kconv/job_report.h"

namespace kconv {

struct RunnableStore {
  std::string spine;
  // Empty to go by those that the spine records.
  std::vector<std::string> homes;
  std::string indexer;  // the .bin file, if the model has one
};

// The commands that run a spine which has been written: krun's, and ds4's if it could read it.
void add_run_commands(const RunnableStore& store, Postscript& postscript);

}  // namespace kconv
