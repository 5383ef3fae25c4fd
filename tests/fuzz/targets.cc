#include "tests/fuzz/targets.h"

#include <algorithm>
#include <filesystem>

#include "formats/imatrix.h"
#include "formats/inventory.h"
#include "formats/io/path.h"
#include "formats/jinja/template.h"
#include "formats/journal.h"
#include "formats/limits.h"
#include "formats/spine.h"
#include "formats/vocabulary/plain_text.h"
#include "formats/vocabulary/vocabulary.h"
#include "quant/error.h"

namespace kconv {
namespace {

bool has_file(const std::string& folder, std::string_view name) {
  return system_files().status(join_path(folder, name)).has_value();
}

void require_within_file(const Extent& data) {
  const uint64_t file_bytes = data.input->status.size_bytes;
  require(data.offset_bytes <= file_bytes && data.size_bytes <= file_bytes - data.offset_bytes);
}

void require_below_folder(const std::string& name) {
  const std::string path = (std::filesystem::path("/out") / name).lexically_normal();
  require(path.starts_with("/out/") && path != "/out/" && name.find('\0') == std::string::npos);
}

// For questions that a sound file may refuse, such as a key's value in the wrong type.
template <class Question>
void ask(const Question& question) {
  try {
    question();
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInput) throw;
  }
}

// A shard given as a line of JSON and then its data gets the length of that line in front.
void add_header_length(std::string_view name, std::string& contents) {
  const size_t line_end = contents.find('\n');
  if (!name.ends_with(".safetensors") || !contents.starts_with('{') ||
      line_end == std::string::npos) {
    return;
  }
  std::string length;
  append_scalar(length, uint64_t{line_end + 1});
  contents.insert(0, length);
}

void fuzz_safetensors(const std::string& folder) {
  if (has_file(folder, kInventoryName)) {
    const Checkpoint kept(system_files(), folder, folder);
    return;
  }
  const Checkpoint checkpoint(system_files(), folder);
  for (const StoredTensor& tensor : checkpoint.tensors()) {
    require_within_file(tensor.data);
    require(checkpoint.find(tensor.name) == &tensor && tensor.shape.size() <= kRankLimit.most);
    require(element_count(tensor.shape) * tensor.dtype->bits == tensor.data.size_bytes * 8);
  }
  inventory_of(checkpoint);
  if (checkpoint.config().is_null()) return;
  const std::string text = JsonWriter().value(checkpoint.config()).finish();
  ask([&] { require(JsonWriter().value(Json::parse(text, "copy")).finish() == text); });
}

void ask_about_keys(const GgufMetadata& metadata) {
  for (const GgufMetadata::Entry& entry : metadata.entries()) {
    const std::string& key = entry.key;
    ask([&] { metadata.first_count(key, 0); });
    if (entry.type == GgufType::kFloat32) metadata.real(key);
    if (entry.type == GgufType::kBool) metadata.flag(key);
    if (entry.type == GgufType::kString) metadata.string(key);
    if (entry.type != GgufType::kArray) continue;
    ask([&] { require(metadata.strings(key).size() == metadata.array_size(key)); });
    ask([&] { require(metadata.i32s(key).size() == metadata.array_size(key)); });
    GgufMetadata halved;
    halved.set(entry);
    halved.filter_array(key, [](uint64_t index) { return index % 2 == 1; });
    require(halved.array_size(key) == metadata.array_size(key) / 2);
  }
}

void fuzz_gguf(const std::string& folder) {
  const std::string split = SplitName::of("model", 1, 2).path();
  const GgufModel model =
      read_gguf(system_files(), join_path(folder, has_file(folder, split) ? split : "model.gguf"));
  const bool is_of_spine = is_spine(model.metadata);
  for (const GgufTensor& tensor : model.tensors) {
    if (!is_of_spine || !is_virtual(tensor.name)) require_within_file(tensor.data);
  }
  ask_about_keys(model.metadata);
  gguf_header(model.metadata, model.tensors);
  if (is_of_spine) require(Spine(model).geometry.is_plausible());
}

// A line that is just "check" gets its checksum.
void add_checksums(std::string_view /*name*/, std::string& contents) {
  std::string mended;
  size_t group_start = 0;
  Hash chain;
  for (std::string_view rest = contents; !rest.empty();) {
    const std::string_view line = take_line(rest);
    if (line != "check") {
      mended.append(line) += '\n';
      continue;
    }
    chain = hash_of(bytes_of(chain.hex() + mended.substr(group_start)));
    mended += fmt::format("check\t{}\n", chain.hex());
    group_start = mended.size();
  }
  contents = mended;
}

void fuzz_manifest(const std::string& folder) {
  FileSystem& files = system_files();
  const std::string path = join_path(folder, "out.kconv");
  if (const std::optional<JournalHead> journal = unfinished_head(files, path)) {
    std::ranges::for_each(journal->files, require_below_folder);
    Journal(files, journal_path_for(path), std::nullopt)
        .replay(
            {[](uint64_t, const std::optional<PieceDigest>&) {}, [](uint64_t, uint64_t) {},
             [](const SourceRange& range) { require(range.end_bytes() >= range.offset_bytes); }});
    return;
  }
  if (read_home_link(files, path)) return;
  ManifestReader reader(files, path);
  ManifestHead head = reader.head();
  for (const ManifestFile& file : head.files) {
    require_below_folder(file.path);
    path_within(folder, head.homes, file.path);
  }
  head.follow_rename(join_path(folder, "renamed.gguf"));
  for (const ManifestFile& file : head.files) require_below_folder(file.path);
  reader.for_each_piece(
      [&](const ManifestPiece& piece) {
        require(piece.offset_bytes + piece.size_bytes <= head.files.at(piece.file).size_bytes);
      },
      [](const RecordReader& record) { require(record.line().starts_with(record.tag())); });
}

void fuzz_imatrix(const std::string& folder) {
  const Imatrix imatrix = read_imatrix(system_files(), join_path(folder, "imatrix"));
  for (const auto& [name, entry] : imatrix.entries) {
    require_within_file(entry.sums);
    if (entry.covariance) require_within_file(entry.covariance->sums);
    require(!entry.counts.empty() &&
            entry.sums.size_bytes % (entry.counts.size() * sizeof(float)) == 0);
  }
}

Vocabulary read_any_vocabulary(const std::string& folder) {
  if (has_file(folder, "model.gguf")) {
    return read_vocabulary(read_gguf(system_files(), join_path(folder, "model.gguf")).metadata);
  }
  const Checkpoint checkpoint(system_files(), folder);
  const uint64_t token_count = checkpoint.config()["vocab_size"].count().value_or(0);
  return read_vocabulary(checkpoint, std::min<uint64_t>(token_count, 600));
}

void fuzz_vocabulary(const std::string& folder) {
  const Vocabulary vocabulary = read_any_vocabulary(folder);
  const size_t count = vocabulary.tokens.size();
  require(vocabulary.types.size() == count);
  require(!vocabulary.is_sentence_piece() || vocabulary.scores.size() == count);
  for (const auto& [kind, id] : vocabulary.special_ids) require(id < count);
  for (const auto& [id, rules] : vocabulary.rules) require(id < count);

  GgufMetadata keys;
  write_vocabulary(vocabulary, keys);
  require(read_vocabulary(keys).tokens == vocabulary.tokens);
  ask([&] { write_ds4_tokens(vocabulary, keys); });
}

void fuzz_template(const std::string& folder) {
  const std::unique_ptr<File> file =
      system_files().open(join_path(folder, "template"), Access::kRead);
  const Json message = Json::parse(R"({"role": "user", "content": " é\n", "n": [1, 0.5]})", "");
  try {
    jinja::Template(text_of(file->map()))
        .render({{"messages", jinja::List{jinja::Value::of(message)}}});
  } catch (const jinja::TemplateError& error) {
    fail_input("template: {}", error.what());
  }
}

constexpr std::array kFuzzTargets{
    FuzzTarget{"safetensors", "model.safetensors", add_header_length, fuzz_safetensors},
    FuzzTarget{"gguf", "model.gguf", nullptr, fuzz_gguf},
    FuzzTarget{"manifest", "out.kconv", add_checksums, fuzz_manifest},
    FuzzTarget{"imatrix", "imatrix", nullptr, fuzz_imatrix},
    FuzzTarget{"vocabulary", "model.safetensors", add_header_length, fuzz_vocabulary},
    FuzzTarget{"template", "template", nullptr, fuzz_template},
};

// Removes a line "==> NAME <==" from the front. Empty if there is none, or the name is not simple.
std::string_view take_file_name(std::string_view& input) {
  constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyz0123456789._-";
  if (!input.starts_with("==> ")) return {};
  const std::string_view name = input.substr(4, input.find_first_not_of(kLetters, 4) - 4);
  if (name.empty() || name.size() > 64 || name.starts_with('.') ||
      !input.substr(4 + name.size()).starts_with(" <==\n")) {
    return {};
  }
  input.remove_prefix(name.size() + 9);
  return name;
}

}  // namespace

std::string FuzzTarget::run(std::string_view input, const std::string& folder) const {
  FileSystem& files = system_files();
  for (const std::string& old : sorted_names(files, folder)) files.remove(join_path(folder, old));
  for (bool is_last = false; !is_last;) {
    std::string_view file = take_file_name(input);
    if (file.empty()) file = first_file;
    const size_t end = input.find("\n==> ");
    std::string contents(input.substr(0, end));
    is_last = end == std::string_view::npos;
    input.remove_prefix(is_last ? 0 : end + 1);
    if (mend != nullptr) mend(file, contents);
    files.open(join_path(folder, file), Access::kCreate)->write(0, bytes_of(contents));
  }
  try {
    read(folder);
    return "";
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kInternal) throw;
    return error.what();
  }
}

std::span<const FuzzTarget> fuzz_targets() { return kFuzzTargets; }

}  // namespace kconv
