// The parts of read_vocabulary(). The readers fill a vocabulary whose tokens start out unused, and
// recognise a pre-tokenizer only if it has none yet. `origin` names the file in errors.
#pragma once

#include "formats/vocabulary/tokenizer_settings.h"
#include "formats/vocabulary/vocabulary.h"

namespace kconv {

// The ids that a post-processor puts around every text.
struct Framing {
  std::optional<uint32_t> first;
  std::optional<uint32_t> last;
};

// `settings` comes from read_tokenizer_settings().
void read_tiktoken(const InputFile& input, const Json& settings, Vocabulary& vocabulary);
// The ids after its ranks that no added token has taken.
void name_reserved_tokens(Vocabulary& vocabulary);
void read_sentence_piece(const InputFile& input, const Json& settings, Vocabulary& vocabulary);
// Takes scores from a tokenizer.model beside it, if that agrees with it.
Framing read_tokenizer_json(const Checkpoint& checkpoint, const InputFile& input,
                            const Json& settings, Vocabulary& vocabulary);
// vocab.json and the merges.txt beside it.
void read_vocab_and_merges(const Checkpoint& checkpoint, const InputFile& input,
                           const Json& settings, Vocabulary& vocabulary);

// Whether a tiktoken.model is loaded by Kimi's class.
bool is_kimis(const Checkpoint& checkpoint, const Json& settings);
// Allows `unused_ids` between the last rank and the first special token.
void refuse_cut_ranks(const InputFile& input, size_t rank_count, const Json& settings,
                      size_t unused_ids);

// tokenizer.json's list.
void read_added_tokens(const Json& list, const std::string& origin, Vocabulary& vocabulary);
// Beside a tokenizer.json these two leave no gaps between ids, as in transformers.
void read_added_tokens_decoder(const Checkpoint& checkpoint, const Json& settings,
                               bool has_tokenizer_json, Vocabulary& vocabulary);
// added_tokens.json, and the special tokens that the settings only name.
void read_loose_tokens(const Checkpoint& checkpoint, const Json& settings, bool has_tokenizer_json,
                       Vocabulary& vocabulary);
// The config's numbers count before the settings' names only if `config_first`.
void choose_special_ids(const Checkpoint& checkpoint, const Json& settings, bool config_first,
                        Vocabulary& vocabulary);
// The tokens that end a reply, and those that are never in one.
void read_generation_settings(const Checkpoint& checkpoint, const Json& settings,
                              Vocabulary& vocabulary);
std::map<std::string, std::string> read_chat_templates(const Checkpoint& checkpoint,
                                                       const Json& settings);
std::vector<std::string> differences_in_llama_cpp(const Vocabulary& vocabulary);

// A whole number, however it is spelled.
std::optional<uint64_t> token_id_of(const Json& value);
// By its spelling or its id, if the model has it.
std::optional<uint32_t> find_token(const Vocabulary& vocabulary, const Json& token);
void set_token(Vocabulary& vocabulary, const std::string& origin, std::optional<uint64_t> id,
               std::string text, int32_t type);
// From an object of tokens and their ids.
void set_normal_tokens(Vocabulary& vocabulary, const std::string& origin, const Json& ids);
// Refuses a merge whose parts or result are not tokens.
void check_merges(const Vocabulary& vocabulary, const std::string& origin);
// Of a merge that is listed twice, the tokenizers library takes the later rank.
void drop_repeated_merges(Vocabulary& vocabulary);
// If so, looking a word up whole before merging changes nothing.
bool merges_make_every_token(const Vocabulary& vocabulary);
// Makes a token one of SentencePiece's user-defined pieces.
void set_whole_piece(Vocabulary& vocabulary, uint32_t id);
// Makes it a SentencePiece vocabulary, with the score of an unused token throughout.
void start_sentence_piece(Vocabulary& vocabulary, const std::string& origin);

}  // namespace kconv
