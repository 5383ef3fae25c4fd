#include "tests/support/downloads.h"

#include <openssl/sha.h>

#include <array>

#include "tests/support/files.h"

namespace kconv {
namespace {

// Large files go by their SHA-256, and others by their git blob's id.
std::string etag_of(const std::string& path) {
  const std::string bytes = read_file(path);
  if (path.ends_with(".safetensors")) return sha256(bytes_of(bytes));
  const std::string blob = fmt::format("blob {}", bytes.size()) + '\0' + bytes;
  std::array<uint8_t, SHA_DIGEST_LENGTH> digest;
  SHA1(bytes_of(blob).data(), blob.size(), digest.data());
  std::string hex;
  for (const uint8_t byte : digest) hex += fmt::format("{:02x}", byte);
  return hex;
}

}  // namespace

void write_download_records(const std::string& folder) {
  for (const std::string& name : list_tree(folder)) {
    write_file(fmt::format("{}/.cache/huggingface/download/{}.metadata", folder, name),
               fmt::format("{}\n{}\n1700000000.25\n", kCommit, etag_of(folder + "/" + name)));
  }
}

std::string add_to_cache(const std::string& folder, const std::string& cache,
                         const std::string& repository, const std::string& commit) {
  const std::string root = fmt::format("{}/models--{}", cache, repository);
  std::string snapshot = fmt::format("{}/snapshots/{}", root, commit);
  for (const std::string& name : list_tree(folder)) {
    const std::string blob = "/blobs/" + etag_of(folder + "/" + name);
    write_file(root + blob, read_file(folder + "/" + name));
    link_file("../.." + blob, snapshot + "/" + name, true);
  }
  return snapshot;
}

}  // namespace kconv
