#include "convert/key_edits.h"

#include <algorithm>
#include <cmath>

#include "convert/models/labels.h"
#include "formats/gguf.h"
#include "formats/gguf_key_types.h"
#include "formats/json.h"
#include "formats/parse_number.h"
#include "quant/error.h"

namespace kconv {
namespace {

// Loaders want u32 for nearly every count, so the other types are only for what that cannot hold.
void set_integer(GgufMetadata& metadata, std::string_view key, std::string_view text) {
  if (const auto small = parse_number<uint32_t>(text)) {
    metadata.set_u32(key, *small);
  } else if (const auto negative = parse_number<int32_t>(text)) {
    metadata.set_i32(key, *negative);
  } else if (const auto large = parse_number<uint64_t>(text)) {
    metadata.set_u64(key, *large);
  }
}

void check_key(std::string_view key) {
  if (!is_utf8(key)) fail_usage("the key is not UTF-8 text; check its spelling");
  if (!is_layout_key(key)) return;
  fail_usage("\"{}\" describes how the files are laid out, and cannot be changed; leave it out",
             key);
}

void check_not_architecture(std::string_view key) {
  if (key == "general.architecture") {
    fail_usage("no model loads unless \"{}\" is a string; leave it out", key);
  }
}

// A whole number stands for the same float, as in rope.scaling.factor=int:4.
void set_loadable(GgufMetadata& metadata, const GgufMetadata::Entry& entry) {
  const std::optional<GgufType> wanted =
      type_for_key(entry.key, metadata.string("general.architecture", ""));
  if (wanted == GgufType::kFloat32 && entry.type == GgufType::kU32) {
    return metadata.set_f32(entry.key, static_cast<float>(load<uint32_t>(entry.encoded.data())));
  }
  if (wanted && wanted != entry.type) {
    fail_usage("--override-kv: no model loads unless \"{}\" is a {}; give such a value", entry.key,
               key_type_name(*wanted));
  }
  metadata.set(entry);
}

}  // namespace

void KeyEdits::set(std::string_view text) {
  const size_t equals = text.find('=');
  const size_t colon = text.find(':', equals);
  if (equals == 0 || colon == std::string_view::npos) {
    fail_usage("\"{}\" is not KEY=TYPE:VALUE; write it as in general.name=str:Kimi", text);
  }
  const std::string_view key = text.substr(0, equals);
  const std::string_view type = text.substr(equals + 1, colon - equals - 1);
  const std::string_view value = text.substr(colon + 1);
  check_key(key);

  GgufMetadata one;
  std::string_view wanted;
  if (type == "int") {
    wanted = "a whole number";
    set_integer(one, key, value);
  } else if (type == "float") {
    wanted = "a finite number, such as 0.5 or 1e6";
    const std::optional<float> number = parse_number<float>(value);
    if (number && std::isfinite(*number)) one.set_f32(key, *number);
  } else if (type == "bool") {
    wanted = "true or false";
    if (value == "true" || value == "false") one.set_bool(key, value == "true");
  } else if (type == "str") {
    wanted = "UTF-8 text";
    if (is_utf8(value)) one.set_string(key, value);
  } else {
    fail_usage("\"{}\" is not a type of value; choose int, float, bool or str", type);
  }
  if (!one.has(key)) fail_usage("\"{}\" is not valid for {}; give {}", value, key, wanted);
  if (type != "str") check_not_architecture(key);
  edits_.push_back({std::string(key), std::string(text), one.entries().front()});
}

void KeyEdits::remove(std::string_view key) {
  check_key(key);
  check_not_architecture(key);
  edits_.push_back({std::string(key), std::string(key)});
}

bool KeyEdits::touches(std::string_view key) const {
  return std::ranges::count(edits_, key, &Edit::key) != 0;
}

void KeyEdits::apply(GgufMetadata& metadata) const {
  const std::string old_name(name_in(metadata));
  for (const Edit& edit : edits_) {
    if (edit.value) {
      set_loadable(metadata, *edit.value);
    } else if (metadata.has(edit.key)) {
      metadata.remove_if([&](std::string_view key) { return key == edit.key; });
    } else {
      fail_usage(
          "--remove-kv: the model has no key \"{}\"; check its spelling, unless it was removed "
          "already",
          edit.key);
    }
  }
  if (const std::string conflict = conflict_of_name(metadata, old_name); !conflict.empty()) {
    fail_usage("\"general.name\" {}; choose another name", conflict);
  }
}

void KeyEdits::add_options(std::vector<std::pair<std::string, std::string>>& options) const {
  for (const Edit& edit : edits_) {
    options.emplace_back(edit.value ? "override-kv" : "remove-kv", edit.text);
  }
}

}  // namespace kconv
