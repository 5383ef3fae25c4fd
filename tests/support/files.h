// Scratch folders, and plain file handling that does not go through the code under test.
#pragma once

#include <gmock/gmock.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "quant/bytes.h"
#include "quant/error.h"

namespace kconv {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

// The folder that the tests were built from.
const char* checkout_path();
// A path under tests/data, or the copy of it that KCONV_TEST_DATA names.
std::string data_path(const std::string& name);

std::string read_file(const std::string& path);
// Makes the folder too.
void write_file(const std::string& path, std::string_view contents);
void patch_file(const std::string& path, uint64_t offset, std::string_view bytes);
// Of the first occurrence, which must exist.
void replace_in_file(const std::string& path, std::string_view old_text, std::string_view new_text);
void truncate_file(const std::string& path, uint64_t size_bytes);
void remove_path(const std::string& path);
void move_path(const std::string& from, const std::string& to);
void link_file(const std::string& target, const std::string& link, bool is_symbolic);
bool exists(const std::string& path);
std::string sha256(Bytes data);
using Hashes = std::map<std::string, std::string>;
// The SHA-256 of every file below a folder, by relative path.
Hashes hash_tree(const std::string& folder);
std::vector<std::string> list_tree(const std::string& folder);

// The message of the error that `action` must throw.
std::string failure_of(ErrorKind kind, const std::function<void()>& action);

// Gives each test an empty folder.
class ScratchTest : public testing::Test {
 protected:
  explicit ScratchTest(const std::string& parent = "");
  ~ScratchTest() override;

  std::string path(const std::string& name = "") const { return folder_ + "/" + name; }
  // A writable copy of a folder in tests/data.
  std::string copy_of(const std::string& fixture, const std::string& name = "source") const;

 private:
  std::string folder_;
};

}  // namespace kconv
