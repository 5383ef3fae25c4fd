// What the Hugging Face client, git-lfs or Ollama leaves on disk about a download. See
// docs/formats.md.
#pragma once

#include <functional>
#include <map>
#include <set>

#include "formats/digests.h"
#include "formats/io/file_system.h"
#include "formats/io/stream_buffer.h"

namespace kconv {

struct PublishedFile {
  std::string hash;  // 64 digits of SHA-256, or 40 of a git blob's SHA-1
  std::optional<uint64_t> size_bytes;
  // In a clone, the blob may be git-lfs's pointer to the file.
  bool may_be_pointer = false;
  bool is_pointer = false;
};

// How the client last brought a file.
struct Delivery {
  std::string commit;
  std::string hash;
  double time = 0;
};

struct Download {
  enum class Client : uint8_t { kHub, kGit, kOllama };

  // `path` is any folder of a download. With no records, there are no `files`.
  // A clone may have the hub client's records too, which count unless `skips_hub`.
  Download(FileSystem& file_system, const std::string& path, bool skips_hub = false);

  // By its path within the folder that was named. Null if there is no record of it.
  const PublishedFile* find(std::string_view name) const;
  bool is_listed(const std::string& name, const std::string& revision) const;
  // Whether the revision is known to have a fetched file as it was delivered.
  bool is_in_revision(const std::string& name, const std::string& revision) const;
  // Of a revision that has a list.
  bool lists_checkpoint(const std::string& revision) const;
  bool is_of_addition(const std::string& revision) const { return additions.contains(revision); }
  // The shell command that fetches these files again, or with none finishes the download. Their
  // names are as for find().
  std::string command_for(std::span<const std::string> names) const;
  std::string command_for(std::span<const std::string> names, const std::string& revision) const;

  // What to do about a file that was changed on purpose, so that its record no longer counts.
  std::string way_to_disown() const;

  Client client = Client::kHub;
  std::string root;        // the repository's top folder
  std::string prefix;      // from there to the named one, with a slash unless it is empty
  std::string records;     // of a --local-dir
  std::string cache;       // the hub cache that it is in, if any
  std::string repository;  // known only there
  std::string commit;      // of the model
  std::map<std::string, PublishedFile, std::less<>> files;
  std::map<std::string, Delivery, std::less<>> fetched;  // even if they are gone by now
  // Of a --local-dir: by commit, the names and hashes that the client has listed.
  std::map<std::string, std::map<std::string, std::string>> lists;
  // Those commits that are not the model's. An adapter, a tokenizer or a GGUF is often fetched from
  // another repository, into the model's folder.
  std::set<std::string> additions;
  // The files that a later revision has changed or may have, each with that revision.
  std::map<std::string, std::string> outdated;
  // Those of them that are weights beside later shards or a later config, with no list to tell
  // whether they did.
  std::set<std::string> maybe_mixed;
  std::set<std::string> stopped;  // and those settings and adapters whose transfer was cut off
  // Listed files that are there though the client did not bring them. They may be the user's own.
  std::set<std::string> from_elsewhere;
};

// The records of any files, from whichever downloads they are in.
class Downloads {
 public:
  // It lasts as long as they do.
  struct Record {
    const Download* download;
    std::string name;  // as for Download::find()
    const PublishedFile* published;
  };

  explicit Downloads(FileSystem& files) : files_(files) {}

  // Of the file, or of any that it is a link to. A blob has its snapshot's. A file that kconv
  // has written in place of a downloaded one has none.
  std::optional<Record> find(std::string path);

 private:
  const Download& of_folder(const std::string& folder, bool skips_hub = false);
  const std::set<std::string>& names_in(const std::string& manifest);
  bool was_written_over(const Download& download, const std::string& path);
  std::optional<Record> find_blob(const std::string& path);

  FileSystem& files_;
  std::map<std::pair<std::string, bool>, Download> by_folder_;
  std::map<std::string, std::set<std::string>> by_manifest_;  // the last names of its files
};

// The command that fetches those of them that are in the first one's download. Empty if there are
// none. It would overwrite them, so it leaves out a file that came from elsewhere.
std::string command_to_fetch(std::span<const Downloads::Record> records);
// "PATH: cause; remedy" for weights that fail their hash. `path` is the first one's.
std::string damage_complaint(const std::string& path, std::span<const Downloads::Record> records);
// For a file without weights that fails its hash. No hash can tell an edit from damage.
std::string edit_warning(const std::string& path, const Downloads::Record& record);

// Takes a file's bytes in order. `published` must outlive it.
class PublishedHasher {
 public:
  PublishedHasher(const PublishedFile& published, uint64_t size_bytes);
  void add(Bytes data);
  // Once, after the last byte.
  bool matches();

 private:
  const PublishedFile& published_;
  uint64_t size_bytes_;
  std::optional<ShaHasher> of_blob_;
  std::optional<ShaHasher> of_contents_;
  std::string text_;  // of a small file in a clone
};

// Reads the file through `buffer`, and calls `advance` with the size of each part.
bool has_published_hash(const File& file, const PublishedFile& published,
                        const StreamBuffer& buffer, const std::function<void(uint64_t)>& advance);

// The path of every file and link below a folder, relative to it and in order.
std::vector<std::string> files_below(FileSystem& files, const std::string& folder);

}  // namespace kconv
