// Arguments that the commands which write GGUFs share. They refer to the object that made them.
#pragma once

#include "convert/key_edits.h"
#include "convert/stages/gguf_files.h"
#include "tools/terminal/command.h"

namespace kconv {

struct KeyArguments {
  KeyEdits edits;
  std::vector<std::string> files;  // that they were read from

  std::vector<Argument> declare();
};

struct SplitArguments {
  SplitOptions options;

  bool has_limit() const {
    return options.most_bytes != kNoLimit || options.most_tensors != kNoLimit;
  }
  std::vector<Argument> declare(std::string size_help, std::string count_help);
};

// The path of any split of what `typed` names, which must be a GGUF.
std::string locate_gguf(FileSystem& files, const std::string& typed);

// What a shell offers for a whole model, and for one tensor.
std::vector<std::string> mix_choices();
std::vector<std::string> type_choices();

}  // namespace kconv
