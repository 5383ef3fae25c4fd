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
};

struct CalibrationOutput {
  std::string path;
  std::string dataset;  // the text's name
  bool has_head = false;
};

// The file's bytes do not depend on the memory limit or the threads.
Calibration calibrate(const Engine& engine, const Chunks& chunks, const EvaluationOptions& options,
                      FileSystem& files, const CalibrationOutput& output);

}  // namespace kconv
