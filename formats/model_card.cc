#include "formats/model_card.h"

#include <yaml.h>

#include <algorithm>
#include <new>

#include "formats/text_decoder.h"
#include "quant/bytes.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr uint64_t kMostCardBytes = kMiB;
// libyaml's time grows with the square of the depth.
constexpr int kMostCardDepth = 32;

class YamlEvents {
 public:
  // `text` must outlive this.
  explicit YamlEvents(std::string_view text) {
    if (yaml_parser_initialize(&parser_) == 0) throw std::bad_alloc();
    yaml_parser_set_input_string(&parser_, bytes_of(text).data(), text.size());
  }
  YamlEvents(const YamlEvents&) = delete;
  YamlEvents& operator=(const YamlEvents&) = delete;
  ~YamlEvents() {
    yaml_event_delete(&event_);
    yaml_parser_delete(&parser_);
  }

  // YAML_NO_EVENT after the end or a fault.
  yaml_event_type_t next() {
    yaml_event_delete(&event_);
    return yaml_parser_parse(&parser_, &event_) != 0 ? event_.type : YAML_NO_EVENT;
  }
  bool is_implicit_document() const { return event_.data.document_start.implicit != 0; }
  std::string scalar() const {
    return std::string(text_of({event_.data.scalar.value, event_.data.scalar.length}));
  }

 private:
  yaml_parser_t parser_{};
  yaml_event_t event_{};
};

// Takes the events of one value, and keeps its text or that of its items. False after a fault.
bool read_card_value(YamlEvents& events, std::vector<std::string>& texts) {
  int depth = 0;
  bool is_list = false;
  do {
    const yaml_event_type_t type = events.next();
    if (type == YAML_NO_EVENT || depth > kMostCardDepth) return false;
    if (depth == 0) is_list = type == YAML_SEQUENCE_START_EVENT;
    if (type == YAML_SEQUENCE_START_EVENT || type == YAML_MAPPING_START_EVENT) ++depth;
    if (type == YAML_SEQUENCE_END_EVENT || type == YAML_MAPPING_END_EVENT) --depth;
    if (type != YAML_SCALAR_EVENT || depth != (is_list ? 1 : 0)) continue;
    if (std::string text = events.scalar(); !text.empty() && text != "null" && text != "~") {
      texts.push_back(std::move(text));
    }
  } while (depth > 0);
  return true;
}

}  // namespace

ModelCard read_model_card(const File& file) {
  std::string bytes(std::min(file.status().size_bytes, kMostCardBytes), '\0');
  file.read(0, writable_bytes(std::span(bytes)));
  std::string text;
  try {
    TextDecoder("").decode(bytes, true, text);
  } catch (const Error&) {
    text.resize(text.rfind('\n') + 1);  // the lines before the fault still count
  }
  // libyaml reads ahead, and would stop at a control character in the prose.
  text.resize(std::min(text.size(), text.find("\n---", text.find("---"))));

  YamlEvents events(text);
  if (events.next() != YAML_STREAM_START_EVENT || events.next() != YAML_DOCUMENT_START_EVENT ||
      events.is_implicit_document() || events.next() != YAML_MAPPING_START_EVENT) {
    return {};
  }
  ModelCard card;
  while (events.next() == YAML_SCALAR_EVENT) {
    const std::string key = events.scalar();
    std::vector<std::string> texts;
    if (!read_card_value(events, texts)) break;
    if (!texts.empty()) card[key] = std::move(texts);
  }
  return card;
}

}  // namespace kconv
