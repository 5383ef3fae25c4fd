#include "convert/layout.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>

#include "convert/executor/needed_inputs.h"
#include "convert/graph/leaves.h"
#include "convert/version.h"
#include "formats/gguf_header.h"
#include "formats/io/path.h"
#include "formats/journal.h"
#include "formats/json.h"
#include "formats/remains.h"
#include "formats/shell_word.h"
#include "formats/spine.h"
#include "formats/vocabulary/plain_text.h"
#include "formats/vocabulary/vocabulary.h"

namespace kconv {
namespace {

constexpr std::string_view kLayoutFormat = "kconv-layout";
constexpr uint64_t kLayoutVersion = 1;
constexpr uint64_t kBytesPerRecord = 64 * kKiB;

using PlanOptions = std::vector<std::pair<std::string, std::string>>;

// What decides a tensor's bytes, besides its chain of transforms.
struct TensorLayout {
  std::string name;
  std::string type;
  uint64_t revision;
  uint64_t padded_bytes;
  bool has_importance;
  bool has_covariance;
};

// Calls `visit` with each of a file's sections, and its layout if it is a tensor.
void for_each_section(const Plan& plan, const PlannedFile& file,
                      const std::function<void(const Section&, const TensorLayout&)>& visit) {
  std::vector<uint64_t> sizes(file.end_section - file.first_section);
  for (const Piece& piece : plan.pieces_of(file)) {
    sizes[piece.section - file.first_section] += piece.size_bytes;
  }
  for (size_t i = 0; i < sizes.size(); ++i) {
    const Section& section = plan.sections_of(file)[i];
    visit(section, {section.name, std::string(section.codec->name), section.codec->revision,
                    sizes[i], section.importance != nullptr, section.covariance != nullptr});
  }
}

bool is_copy_of_previous(const Plan& plan, const PlannedFile& file) {
  return &file != plan.files.data() && file.first_section < (&file - 1)->end_section;
}

std::string description_of(const Tensor& bytes) { return bytes.describe(bytes.whole()); }

// Saved bytes, which the plan describes as it did the header or the file that they were.
class SavedBytes final : public Tensor {
 public:
  SavedBytes(std::string description, std::string bytes)
      : Tensor({bytes.size()}), description_(std::move(description)), bytes_(std::move(bytes)) {}

  const Codec& exact_codec() const override { return kRawBytes; }
  bool yields(const Codec& codec) const override { return codec == kRawBytes; }
  void list_reads(const Tile& /*tile*/, std::vector<Extent>& /*reads*/) const override {}
  void read(const Tile& tile, const Codec& /*codec*/, ReadContext& /*context*/,
            MutableBytes out) const override {
    std::ranges::copy(bytes_of(bytes_).subspan(tile.first_column, tile.column_count), out.begin());
  }
  std::string describe(const Tile& /*tile*/) const override { return description_; }
  std::string origin(uint64_t /*row*/) const override { return "a saved file"; }

 private:
  std::string description_;
  std::string bytes_;
};

// Lays a plan's sections out anew. What does not fit is left out, which the identity then shows.
class Rearranger {
 public:
  explicit Rearranger(const Plan& now) : plan_(now) {
    plan_.files.clear();
    plan_.sections.clear();
    plan_.pieces.clear();
    plan_.reuse.reset();
    // A store counts its experts apart from its sections.
    if (!plan_.experts) plan_.totals = {};
    for (const PlannedFile& file : now.files) {
      for (const Section& section : now.sections_of(file)) {
        if (section.is_tensor) {
          tensors_.emplace(section.name, &section);
        } else {
          others_.emplace(description_of(*section.tensor), section.tensor);
        }
      }
    }
  }

  Plan& plan() { return plan_; }

  void add_file(std::string path, bool is_entry, uint64_t hole_bytes) {
    PlannedFile& file = plan_.add_file(std::move(path));
    file.is_entry = is_entry;
    file.hole_bytes = hole_bytes;
  }

  void add_bytes(std::string name, const std::string& description, std::string bytes) {
    const auto same = others_.find(description);
    plan_.add_bytes(std::move(name), same != others_.end() ? same->second
                                                           : std::make_shared<SavedBytes>(
                                                                 description, std::move(bytes)));
  }

  void add_tensor(const TensorLayout& layout) {
    const auto found = tensors_.find(layout.name);
    if (found == tensors_.end()) return;
    Section section = *found->second;
    section.codec = codec_for(section, layout);
    if (section.codec == nullptr || layout.padded_bytes - section.size_bytes() >=
                                        (section.size_bytes() != 0 ? kGgufAlignment : 1)) {
      return;
    }
    if (!layout.has_importance) section.importance.reset();
    if (!layout.has_covariance) section.covariance.reset();
    const uint64_t end = std::max<uint64_t>(plan_.files.back().size_bytes + layout.padded_bytes, 1);
    plan_.experts ? plan_.add_section(std::move(section), end)
                  : plan_.add_tensor(std::move(section), end);
  }

 private:
  // Today's encoder under the old revision: the rest of the tensor is made with it, and no piece is
  // taken for one that it would make again.
  const Codec* codec_for(const Section& section, const TensorLayout& layout) {
    const auto named = std::ranges::find(kCodecs, layout.type, &Codec::name);
    const bool is_same = section.codec->name == layout.type;
    if (!is_same && named == kCodecs.end()) return nullptr;
    const Codec& codec = is_same ? *section.codec : *named;
    if (section.tensor->columns() % codec.block_weights != 0 ||
        (codec.encoder == nullptr && !section.tensor->yields(codec))) {
      return nullptr;
    }
    if (codec.revision == layout.revision) return &codec;
    // The types of INT8 and INT4 safetensors differ in their revisions alone.
    if (named == kCodecs.end()) return nullptr;
    const Codec*& earlier = earlier_[{&codec, layout.revision}];
    if (earlier == nullptr) {
      auto copy = std::make_shared<Codec>(codec);
      copy->revision = static_cast<uint32_t>(layout.revision);
      earlier = plan_.earlier_codecs.emplace_back(std::move(copy)).get();
    }
    return earlier;
  }

  Plan plan_;
  std::unordered_map<std::string_view, const Section*> tensors_;
  std::map<std::string, TensorPtr> others_;  // by description
  std::map<std::pair<const Codec*, uint64_t>, const Codec*> earlier_;
};

std::string bytes_within(const Tensor& tensor, uint64_t offset, uint64_t size_bytes) {
  std::string bytes(size_bytes, '\0');
  const FetchingSource source;
  ReadContext context{source};
  tensor.read({0, 1, offset, size_bytes}, kRawBytes, context, writable_bytes(std::span(bytes)));
  return bytes;
}

void save_bytes(RecordWriter& log, const Section& section) {
  const Tensor& tensor = *section.tensor;
  for (uint64_t at = 0; at < tensor.columns(); at += kBytesPerRecord) {
    log.add("bytes", bytes_within(tensor, at, std::min(kBytesPerRecord, tensor.columns() - at)));
  }
  log.add("section", section.name, description_of(tensor));
}

Plan read_layout(FileSystem& files, const std::string& path, const Plan& now) {
  const std::unique_ptr<File> file = files.open(path, Access::kRead);
  RecordReader log(*file, path);
  if (!log.expect_format(kLayoutFormat, kLayoutVersion)) log.refuse();
  Rearranger begun(now);
  begun.plan().options.clear();
  std::string bytes;
  while (log.next()) {
    const std::string_view tag = log.tag();
    if (tag == "option") {
      begun.plan().options.emplace_back(log.text(1), log.text(2));
    } else if (tag == "file" || tag == "entry") {
      begun.add_file(log.inner_path(1), tag == "entry", log.number(2));
    } else if (begun.plan().files.empty()) {
      continue;
    } else if (tag == "copy") {
      begun.plan().add_copy(log.inner_path(1));
    } else if (tag == "bytes") {
      bytes += log.text(1);
    } else if (tag == "section") {
      begun.add_bytes(log.text(1), log.text(2), std::exchange(bytes, {}));
    } else if (tag == "tensor") {
      begun.add_tensor({log.text(1), log.text(2), log.number(3), log.number(4), log.number(5) != 0,
                        log.number(6) != 0});
    }
  }
  return std::move(begun.plan());
}

// The note beside a compact spine gives its sizes, which follow from its header's.
TensorPtr note_for_spine(const PlannedFile& spine, const Tensor& note) {
  const Json sizes = Json::parse(bytes_within(note, 0, note.columns()), spine.path);
  const uint64_t hole_bytes =
      sizes["sparse_bytes"].count().value_or(0) - sizes["real_bytes"].count().value_or(0);
  return literal_bytes(compact_note(spine.size_bytes, spine.size_bytes + hole_bytes));
}

// The first version saved no layout. Its files are in its records, and its revisions are these.
// `header` stands in for the first one, unless it is null.
Plan layout_of_first_version(const Plan& now, const JournalHead& job, const TensorPtr& header) {
  static constexpr std::array kSecondRevisions{&kQ4_0, &kQ4_1, &kQ5_0, &kQ5_1,
                                               &kQ4_K, &kQ5_K, &kQ6_K};
  const std::set<std::string_view> names(job.files.begin(), job.files.end());
  Rearranger begun(now);
  for (const PlannedFile& file : now.files) {
    if (!names.contains(file.path)) continue;
    if (is_copy_of_previous(now, file)) {
      begun.plan().add_copy(file.path);
      continue;
    }
    begun.add_file(file.path, file.is_entry, file.hole_bytes);
    for_each_section(now, file, [&](const Section& section, TensorLayout layout) {
      if (section.codec == find_codec(section.codec->gguf_id)) {
        layout.revision = 1 + std::ranges::count(kSecondRevisions, section.codec);
      }
      if (section.is_tensor) {
        begun.add_tensor(layout);
      } else if (now.experts && file.path.ends_with(kCompactNoteEnding)) {
        begun.plan().add_bytes(section.name,
                               note_for_spine(begun.plan().files.front(), *section.tensor));
      } else {
        const bool is_replaced = header != nullptr && &section == now.sections.data();
        begun.plan().add_bytes(section.name, is_replaced ? header : section.tensor);
      }
    });
  }
  return std::move(begun.plan());
}

// The keys that the first version may have left out or, if they are switches, set the other way.
constexpr std::array<std::string_view, 11> kChangedKeys{
    "tokenizer.ggml.eos_token_id",     "tokenizer.ggml.eot_token_id",
    "tokenizer.ggml.eom_token_id",     "tokenizer.ggml.fim_pad_token_id",
    "tokenizer.ggml.fim_rep_token_id", "tokenizer.ggml.fim_sep_token_id",
    "tokenizer.ggml.suppress_tokens",  "tokenizer.ggml.add_bos_token",
    "tokenizer.ggml.add_eos_token",    "kconv.tokenizer.whole_piece_ids",
    "kconv.tokenizer.normalized_ids"};

// It put a space for every mark in the user-defined tokens of SentencePiece.
void respell_as_first_version(GgufMetadata& keys) {
  if (keys.string("tokenizer.ggml.model", "") != "llama") return;
  const std::vector<std::string_view> listed = keys.strings("tokenizer.ggml.tokens");
  const std::vector<int32_t> types = keys.i32s("tokenizer.ggml.token_type");
  std::vector<std::string> tokens(listed.begin(), listed.end());
  for (size_t id = 0; id < std::min(tokens.size(), types.size()); ++id) {
    if (types[id] == kUserDefinedToken) tokens[id] = with_spaces(tokens[id]);
  }
  keys.set_strings("tokenizer.ggml.tokens", tokens);
}

// Nor did it write the header of a GGUF or a spine until the end. That is today's but for those
// spellings and some of those keys, and only the identity can tell which. A switch takes the same
// room either way, so it is written as it should be.
Plan find_layout_of_first_version(const Plan& now, const JournalHead& job, const Hash& identity) {
  Plan begun = layout_of_first_version(now, job, nullptr);
  if (now.is_folder && now.stage != "extract") return begun;
  const Tensor& first = *now.sections.front().tensor;
  const std::string header = bytes_within(first, 0, first.columns());
  GgufMetadata keys = read_gguf_keys(bytes_of(header), now.artifact);
  respell_as_first_version(keys);
  std::vector<const GgufMetadata::Entry*> doubtful;
  for (const GgufMetadata::Entry& entry : keys.entries()) {
    if (std::ranges::count(kChangedKeys, entry.key) != 0) doubtful.push_back(&entry);
  }
  for (size_t changed = 0; changed >> doubtful.size() == 0 && plan_identity(begun) != identity;
       ++changed) {
    GgufMetadata older = keys;
    GgufMetadata fewer = keys;
    for (size_t i = 0; i < doubtful.size(); ++i) {
      if ((changed >> i & 1) == 0) continue;
      const std::string& key = doubtful[i]->key;
      if (doubtful[i]->type == GgufType::kBool) {
        older.set_bool(key, !keys.flag(key));
      } else {
        const auto is_this = [&](std::string_view each) { return each == key; };
        older.remove_if(is_this);
        fewer.remove_if(is_this);
      }
    }
    begun = layout_of_first_version(
        now, job,
        std::make_shared<SavedBytes>(
            description_of(*literal_bytes(with_gguf_keys(bytes_of(header), older))),
            with_gguf_keys(bytes_of(header), fewer)));
  }
  return begun;
}

// Versions differ in which options they record.
bool is_same_command(PlanOptions a, PlanOptions b, bool is_same_version) {
  const auto keep_shared = [](PlanOptions& own, const PlanOptions& other) {
    std::erase_if(own, [&](const auto& option) {
      return std::ranges::count(other, option.first, &PlanOptions::value_type::first) == 0;
    });
  };
  if (!is_same_version) {
    keep_shared(a, b);
    keep_shared(b, a);
  }
  return a == b;
}

bool may_come_from_file(const PlanOptions::value_type& option) {
  return option.first == "tensor-type" || option.second.starts_with("tokenizer.chat_template");
}

// The same words then give other options.
bool has_edited_option_file(FileSystem& files, const Plan& plan, const std::string& manifest,
                            const std::string& remains) {
  const std::string own = manifest.empty() ? manifest_path_for(plan.artifact) : manifest;
  const std::optional<FileStatus> layout = files.status(layout_path(remains));
  return layout && std::ranges::any_of(plan.source.option_files, [&](const std::string& path) {
           return files.status(path).value_or(FileStatus{}).modified_ns > layout->modified_ns &&
                  is_needed_by(files, own, path);
         });
}

std::optional<JournalHead> head_of_job(FileSystem& files, const Plan& plan,
                                       const std::string& manifest) {
  return latest_head(files, manifest.empty() ? manifest_path_for(plan.artifact) : manifest);
}

}  // namespace

std::string layout_path(const std::string& remains_folder) {
  return join_path(remains_folder, "layout");
}

void save_layout(FileSystem& files, const std::string& path, const Plan& plan) {
  files.make_directories(parent_path(path));
  write_log(files, path, [&](RecordWriter& log) {
    log.add(kLayoutFormat, kLayoutVersion);
    for (const auto& [name, value] : plan.options) log.add("option", name, value);
    for (const PlannedFile& file : plan.files) {
      if (is_copy_of_previous(plan, file)) {
        log.add("copy", file.path);
        continue;
      }
      log.add(file.is_entry ? "entry" : "file", file.path, file.hole_bytes);
      for_each_section(plan, file, [&](const Section& section, const TensorLayout& layout) {
        section.is_tensor
            ? log.add("tensor", layout.name, layout.type, layout.revision, layout.padded_bytes,
                      uint64_t{layout.has_importance}, uint64_t{layout.has_covariance})
            : save_bytes(log, section);
      });
    }
  });
}

std::optional<Plan> plan_as_begun(FileSystem& files, const Plan& plan,
                                  const std::string& manifest) {
  if (!plan.source.has_consumed()) return std::nullopt;
  const std::string remains = remains_folder_for(files, plan.artifact, manifest);
  const std::optional<ConsumerRecord> consumer = read_consumer(files, remains);
  const std::optional<JournalHead> job = head_of_job(files, plan, manifest);
  if (!consumer || !job || job->stage != plan.stage || consumer->plan == plan_identity(plan)) {
    return std::nullopt;
  }
  Plan begun = files.status(layout_path(remains))
                   ? read_layout(files, layout_path(remains), plan)
                   : find_layout_of_first_version(plan, *job, consumer->plan);
  if (plan_identity(begun) != consumer->plan) return std::nullopt;
  std::string changes = source_changes_since_begun(files, plan, manifest);
  PlanOptions then = begun.options;
  PlanOptions now = plan.options;
  if (has_edited_option_file(files, plan, manifest, remains)) {
    for (PlanOptions* options : {&then, &now}) std::erase_if(*options, may_come_from_file);
    changes += fmt::format("{}a file of options has changed", changes.empty() ? "" : ", ");
  }
  // A store that has been moved finds its experts beside its spine, whatever that records.
  for (auto& [name, value] : then) {
    if (name == "primary-experts" && value == join_path(consumer->artifact, kExpertFolder)) {
      value = join_path(absolute_path(plan.artifact), kExpertFolder);
    }
  }
  if (!is_same_command(then, now, consumer->version == this_version())) return std::nullopt;
  begun.notes.push_back(fmt::format(
      "{} keeps the files, keys and types that kconv {} began it with, since some of its source is "
      "gone{}",
      plan.artifact, consumer->version, changes.empty() ? "" : ", although " + changes));
  return begun;
}

std::string options_since_dropped(FileSystem& files, const Plan& plan,
                                  const std::string& manifest) {
  constexpr size_t kMostShown = 200;
  const std::optional<JournalHead> job = head_of_job(files, plan, manifest);
  std::string words;
  if (!job) return words;
  for (const auto& option : job->options) {
    if (!may_come_from_file(option) || std::ranges::count(plan.options, option) != 0) continue;
    words += fmt::format(" --{} {}", option.first, shell_word(option.second));
  }
  if (words.size() <= kMostShown && words.find('\n') == std::string::npos) return words;
  return " the rules and the template that its journal lists";
}

std::string source_changes_since_begun(FileSystem& files, const Plan& plan,
                                       const std::string& manifest) {
  const std::optional<JournalHead> job = head_of_job(files, plan, manifest);
  if (!job || !plan.source.has_consumed()) return "";
  std::map<std::string, SourceStamp> recorded;
  for (const SourceStamp& stamp : job->sources) recorded.emplace(stamp.name, stamp);
  const std::vector<const InputFile*> shards = plan.source.shards();
  std::vector<std::string> changes;
  for (const InputFile* input : plan.source.inputs()) {
    const auto then = recorded.extract(input->name);
    if (then.empty()) {
      changes.push_back(input->name + " is new");
    } else if (then.mapped().modified_ns != SourceStamp::of(*input).modified_ns &&
               std::ranges::count(shards, input) == 0) {
      changes.push_back(input->name + " has changed");
    }
  }
  for (const auto& [name, stamp] : recorded) changes.push_back(name + " is missing");
  return fmt::format("{}", fmt::join(changes, ", "));
}

}  // namespace kconv
