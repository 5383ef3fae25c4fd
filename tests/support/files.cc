#include "tests/support/files.h"

#include <openssl/sha.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>

namespace kconv {

namespace fs = std::filesystem;

std::string data_path(const std::string& name) {
  const char* moved = std::getenv("KCONV_TEST_DATA");
  return moved != nullptr ? fs::path(moved) / name
                          : fs::path(checkout_path()) / "tests/data" / name;
}

std::string read_file(const std::string& path) {
  std::string contents(fs::file_size(path), '\0');
  std::ifstream(path, std::ios::binary).read(contents.data(), std::ssize(contents));
  return contents;
}

void write_file(const std::string& path, std::string_view contents) {
  fs::create_directories(fs::path(path).parent_path());
  std::ofstream(path, std::ios::binary) << contents;
}

void patch_file(const std::string& path, uint64_t offset, std::string_view bytes) {
  std::fstream file(path, std::ios::binary | std::ios::in | std::ios::out);
  file.seekp(static_cast<std::streamoff>(offset)) << bytes << std::flush;
  ASSERT_TRUE(file.good()) << path;
  // File times advance in ticks, and a test can be quicker than one.
  fs::last_write_time(path, fs::last_write_time(path) + std::chrono::seconds(1));
}

void replace_in_file(const std::string& path, std::string_view old_text,
                     std::string_view new_text) {
  std::string contents = read_file(path);
  write_file(path, contents.replace(contents.find(old_text), old_text.size(), new_text));
}

void truncate_file(const std::string& path, uint64_t size_bytes) {
  fs::resize_file(path, size_bytes);
}
void remove_path(const std::string& path) { fs::remove_all(path); }
void move_path(const std::string& from, const std::string& to) { fs::rename(from, to); }
bool exists(const std::string& path) { return fs::exists(path); }

void link_file(const std::string& target, const std::string& link, bool is_symbolic) {
  fs::create_directories(fs::path(link).parent_path());
  is_symbolic ? fs::create_symlink(target, link) : fs::create_hard_link(target, link);
}

std::string sha256(Bytes data) {
  std::array<uint8_t, SHA256_DIGEST_LENGTH> digest;
  SHA256(data.data(), data.size(), digest.data());
  std::string hex;
  for (const uint8_t byte : digest) hex += fmt::format("{:02x}", byte);
  return hex;
}

std::vector<std::string> list_tree(const std::string& folder) {
  std::vector<std::string> names;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file()) names.push_back(entry.path().lexically_relative(folder).string());
  }
  std::sort(names.begin(), names.end());
  return names;
}

std::map<std::string, std::string> hash_tree(const std::string& folder) {
  std::map<std::string, std::string> hashes;
  for (const std::string& name : list_tree(folder)) {
    hashes[name] = sha256(bytes_of(read_file(fs::path(folder) / name)));
  }
  return hashes;
}

std::string failure_of(ErrorKind kind, const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), kind) << error.what();
    return error.what();
  }
  ADD_FAILURE() << "nothing was refused";
  return "";
}

ScratchTest::ScratchTest(const std::string& parent)
    : folder_((parent.empty() ? fs::temp_directory_path() : fs::path(parent)) /
              "kconv-test-XXXXXX") {
  require(::mkdtemp(folder_.data()) != nullptr);
}

ScratchTest::~ScratchTest() { fs::remove_all(folder_); }

std::string ScratchTest::copy_of(const std::string& fixture, const std::string& name) const {
  fs::copy(data_path(fixture), path(name), fs::copy_options::recursive);
  return path(name);
}

}  // namespace kconv
