#pragma once

#include <string>
#include <vector>

#include "formats/text_decoder.h"

namespace kconv {

// The text of a file or a pipe, a part at a time.
class TextFile {
 public:
  explicit TextFile(const std::string& path, TextMode mode = TextMode::kPlain);
  // Standard input.
  TextFile();
  TextFile(const TextFile&) = delete;
  TextFile& operator=(const TextFile&) = delete;
  ~TextFile();

  // Appends the next part, which from a pipe is whatever has arrived. False at the end.
  bool read_more(std::string& text);

 private:
  std::string name_;
  TextDecoder decoder_;
  int descriptor_;
  std::vector<char> bytes_;
};

std::string read_text_file(const std::string& path, TextMode mode = TextMode::kPlain);
// The same within kOptionFileLimit.
std::string read_option_file(const std::string& path);

}  // namespace kconv
