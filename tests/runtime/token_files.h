// Small tokenizers in each kind of file, and a checkpoint to put them in.
#pragma once

#include "formats/vocabulary/byte_map.h"
#include "formats/vocabulary/plain_text.h"
#include "runtime/tokenizer/tokenizer.h"
#include "tests/support/files.h"

namespace kconv {

// Protocol Buffers' encodings, for values that take one byte.
inline std::string tag_of(int number, int type) {
  const int tag = number << 3 | type;
  if (tag < 0x80) return {static_cast<char>(tag)};
  return {static_cast<char>(tag | 0x80), static_cast<char>(tag >> 7)};
}

inline std::string varint_field(int number, char value) { return tag_of(number, 0) + value; }

inline std::string bytes_field(int number, const std::string& bytes) {
  return tag_of(number, 2) + static_cast<char>(bytes.size()) + bytes;
}

inline std::string piece_field(const std::string& text, float score, char type) {
  std::string fields = bytes_field(1, text) + tag_of(2, 5);
  append_scalar(fields, score);
  return bytes_field(1, fields + varint_field(3, type));
}

// After three special tokens and the bytes, best first.
inline constexpr std::array kSomePieces{"bc", "ab", "▁a", "▁▁", "▁", "a", "b", "c", "é"};
inline constexpr Token kFirstPiece = 259;

// `trainer` and `normalizer` override the fields of a model like Llama 2's.
inline std::string piece_model(const std::string& trainer = "",
                               const std::string& normalizer = "") {
  std::string model =
      piece_field("<unk>", 0, 2) + piece_field("<s>", 0, 3) + piece_field("</s>", 0, 3);
  for (int byte = 0; byte < 256; ++byte) {
    model += piece_field(fmt::format("<0x{:02X}>", byte), 0, 6);
  }
  float score = 0;
  for (const char* piece : kSomePieces) model += piece_field(piece, score--, 1);
  return model + bytes_field(2, varint_field(3, 2) + varint_field(35, 1) + trainer) +
         bytes_field(3, varint_field(4, 0) + normalizer);
}

// The same tokens. Its merges put "ab" before "bc".
inline std::string piece_json(const std::string& steps) {
  std::string ids = R"("<unk>": 0, "<s>": 1, "</s>": 2)";
  for (int byte = 0; byte < 256; ++byte) {
    ids += fmt::format(R"(, "<0x{:02X}>": {})", byte, byte + 3);
  }
  Token id = kFirstPiece;
  for (const char* piece : kSomePieces) ids += fmt::format(R"(, "{}": {})", piece, id++);
  return R"({"added_tokens": [{"id": 1, "content": "<s>", "special": true}], "model": {"type": "BPE",
      "byte_fallback": true, "merges": [["a", "b"], "b c", "▁ a", "▁ ▁"], "vocab": {)" +
         ids + "}}, " + steps + "}";
}

inline constexpr const char* kPrependSteps = R"("normalizer": {"type": "Sequence", "normalizers": [
    {"type": "Prepend", "prepend": "▁"},
    {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]})";

inline std::string metaspace(std::string_view settings) {
  return fmt::format(R"("pre_tokenizer": {{"type": "Metaspace", "replacement": "▁", {}}})",
                     settings);
}

// The bytes by value, and four more.
inline std::string byte_ids() {
  std::string ids = "{";
  for (int byte = 0; byte < 256; ++byte) {
    const std::string token = spell_bytes(std::string(1, static_cast<char>(byte)));
    ids += fmt::format(R"("{}{}": {}, )", token == "\"" || token == "\\" ? "\\" : "", token, byte);
  }
  return ids + R"("12": 256, "Ã©": 257, "aB": 258, "<|endoftext|>": 259})";
}

inline constexpr const char* kMergeLines = "#version: 0.2\n1 2\nÃ ©\na B\n";

inline std::string byte_json(const PreTokenizer& row, const std::string& more = "") {
  std::string steps;
  for (const std::string_view pattern : row.patterns) {
    if (pattern.empty()) continue;
    steps += fmt::format(
        R"({{"type": "Split", "behavior": "Isolated", "pattern": {{"Regex": "{}"}}}}, )",
        replace_all(replace_all(pattern, "\\", "\\\\"), "\"", "\\\""));
  }
  return fmt::format(
      R"({{"pre_tokenizer": {{"type": "Sequence", "pretokenizers": [{}{{"type": "ByteLevel",
      "use_regex": false}}{}]}}, "model": {{"type": "BPE", "ignore_merges": {}, "vocab": {},
      "merges": ["1 2", "Ã ©", "a B"]}}{}}})",
      steps, row.parts_digit_bytes ? R"(, {"type": "Digits", "individual_digits": true})" : "",
      row.merging == Merging::kWholeThenListed, byte_ids(), more);
}

class TokenFiles : public ScratchTest {
 protected:
  static constexpr uint64_t kRows = 272;

  TokenFiles() {
    put("config.json", "{}");
    put("model.safetensors", std::string("\x08\0\0\0\0\0\0\0{}      ", 16));
  }

  void put(const std::string& name, std::string_view contents) const {
    write_file(path(name), contents);
  }

  Vocabulary read(const std::string& pre_tokenizer = "") const {
    return read_vocabulary(Checkpoint(system_files(), path()), kRows, pre_tokenizer);
  }

  GgufMetadata keys() const {
    GgufMetadata metadata("model.gguf");
    write_vocabulary(read(), metadata);
    return metadata;
  }

  std::string key_bytes() const {
    const GgufMetadata metadata = keys();
    std::string bytes;
    for (const GgufMetadata::Entry& entry : metadata.entries()) bytes += entry.key + entry.encoded;
    return bytes;
  }

  // The text's tokens between bars. Its keys must give the same.
  std::string cut(std::string_view text) const {
    const Tokenizer tokenizer(read(), "model");
    const std::vector<Token> tokens = tokenizer.encode(text);
    EXPECT_EQ(Tokenizer(read_vocabulary(keys()), "model").encode(text), tokens) << text;
    std::string parts;
    for (const Token token : tokens) {
      parts += (parts.empty() ? "" : "|") + tokenizer.vocabulary().tokens[token];
    }
    return parts;
  }

  void expect_refusal(const std::string& name, std::string_view contents,
                      const std::string& cause) const {
    put(name, contents);
    EXPECT_THAT(failure_of(ErrorKind::kInput, [&] { read(); }),
                AllOf(HasSubstr(name + ": "), HasSubstr(cause), HasSubstr("; ")));
  }
};

}  // namespace kconv
