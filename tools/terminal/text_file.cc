#include "tools/terminal/text_file.h"

#include <fstream>
#include <sstream>

#include "formats/io/file_system.h"
#include "formats/json.h"
#include "quant/error.h"

namespace kconv {

std::string read_text_file(const std::string& path) {
  std::ifstream in(path, std::ios::binary);
  if (!in || is_folder(system_files(), path)) {
    fail_input("{}: is not a file that can be read; check the path", path);
  }
  std::ostringstream contents;
  contents << in.rdbuf();
  std::string text = std::move(contents).str();
  if (!is_utf8(text)) fail_input("{}: is not UTF-8 text; convert it with iconv", path);
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  return text;
}

}  // namespace kconv
