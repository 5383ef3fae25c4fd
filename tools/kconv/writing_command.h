#pragma once

#include "convert/executor/job.h"
#include "tools/terminal/command.h"

namespace kconv {

// A command that plans and then fills. Subclasses add only their own options and their stage.
class WritingCommand : public Command {
 public:
  int run() final;

 protected:
  WritingCommand(Description description, std::string output_name, std::string output_help);
  // Call this last, so that help lists the command's own options first.
  void add_job_options();
  void add_size(std::string name, std::string help, uint64_t& value);

  virtual Plan plan(const Weights& weights, const std::string& output) const = 0;

 private:
  JobReport execute(const Plan& plan);

  std::string source_;
  std::string output_;
  JobOptions job_;
  bool lists_tensors_ = false;
  bool is_json_ = false;
};

}  // namespace kconv
