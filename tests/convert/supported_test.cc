// Holds the table in docs/supported.md to the ones in the code.
#include <sstream>

#include "convert/models/architecture.h"
#include "convert/sources/encoding.h"
#include "tests/support/files.h"

namespace kconv {
namespace {

using TableRow = std::vector<std::string>;

// The name and the three outputs of each row of one kind, but for the last, "Any other".
std::vector<TableRow> documented(const std::string& kind) {
  std::istringstream page(read_file(data_path("../../docs/supported.md")));
  std::vector<TableRow> rows;
  for (std::string line; std::getline(page, line);) {
    if (!line.starts_with("| " + kind + " | `")) continue;
    TableRow cells;
    std::istringstream rest(line.substr(1));
    for (std::string cell; std::getline(rest, cell, '|');) {
      cells.push_back(cell.substr(1, cell.size() - 2));
    }
    // These may go into detail.
    rows.push_back({cells.at(1), cells.at(3), cells.at(4).substr(0, cells.at(4).find(',')),
                    cells.at(5) == "no" ? "no" : "yes"});
  }
  return rows;
}

std::string as_code(std::string_view text) { return "`" + std::string(text) + "`"; }

TEST(Supported, ListsEveryEncoding) {
  std::vector<TableRow> rows;
  for (const SourceEncoding* encoding : all_source_encodings()) {
    rows.push_back({as_code(encoding->quant_method), "yes", "yes",
                    encoding->module_bytes != nullptr ? "yes" : "no"});
  }
  EXPECT_THAT(documented("Encoding"), testing::UnorderedElementsAreArray(rows));
}

TEST(Supported, ListsEveryArchitecture) {
  std::vector<TableRow> rows;
  for (const Architecture* architecture : all_architectures()) {
    std::string names;
    for (const std::string_view name : architecture->class_names) {
      names += (names.empty() ? "" : ", ") + as_code(name);
    }
    rows.push_back({names, "yes", as_code(architecture->gguf_name),
                    architecture->expert_layout != nullptr ? "yes" : "no"});
  }
  EXPECT_THAT(documented("Architecture"), testing::UnorderedElementsAreArray(rows));
}

}  // namespace
}  // namespace kconv
