#include "tools/terminal/text_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "formats/limits.h"
#include "quant/bytes.h"
#include "quant/error.h"

namespace kconv {

TextFile::TextFile(const std::string& path, TextMode mode)
    : name_(path), decoder_(name_, mode), descriptor_(::open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
  if (descriptor_ < 0) fail_input("{}: is not a file that can be read; check the path", name_);
}

TextFile::TextFile() : name_("standard input"), decoder_(name_), descriptor_(::dup(STDIN_FILENO)) {}

TextFile::~TextFile() { ::close(descriptor_); }

bool TextFile::read_more(std::string& text) {
  bytes_.resize(2 * kMiB);
  const ssize_t count = ::read(descriptor_, bytes_.data(), bytes_.size());
  if (count < 0) {
    fail_input("{}: is not a file that can be read ({}); check the path", name_,
               std::strerror(errno));
  }
  decoder_.decode({bytes_.data(), static_cast<size_t>(count)}, count == 0, text);
  return count != 0;
}

std::string read_text_file(const std::string& path, TextMode mode) {
  std::string text;
  for (TextFile file(path, mode); file.read_more(text);) {
  }
  return text;
}

std::string read_option_file(const std::string& path) {
  std::string text;
  for (TextFile file(path); file.read_more(text);) kOptionFileLimit.check(text.size(), path);
  return text;
}

}  // namespace kconv
