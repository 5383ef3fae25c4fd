// Makes importance matrices.
#pragma once

#include "runtime/eval/scores.h"

namespace kconv {

struct CalibrationEntry {
  std::string name;
  bool are_experts;
  std::vector<uint64_t> tokens;  // that reached each expert, or one count for any other tensor
};

struct Calibration {
  std::vector<CalibrationEntry> entries;  // in the order in which the model uses them
  size_t batches = 0;
  size_t covariances = 0;
  size_t probes = 0;
  size_t probed_tokens = 0;  // by each
  bool is_resumed = false;
};

struct CalibrationOutput {
  std::string path;
  std::string dataset;  // the text's name
  bool has_head = false;
  bool has_covariances = false;
  std::optional<size_t> probed_chunks = 0;  // if empty, as many as suit the text
  size_t threads = 0;
  double saving_share = 0.05;  // the most of the time for saving work within a batch
  std::function<void(const std::string&)> on_note;  // may be empty
};

// The file's bytes do not depend on the memory limit or the threads. A run that is stopped
// leaves temporaries, from which the same call goes on.
Calibration calibrate(const Engine& engine, const Chunks& chunks, const EvaluationOptions& options,
                      FileSystem& files, const CalibrationOutput& output);

}  // namespace kconv
