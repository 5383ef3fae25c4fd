#include "formats/text_decoder.h"

#include "formats/json.h"
#include "tests/support/files.h"

namespace kconv {
namespace {

using namespace std::string_view_literals;

// Python's str.encode() of "é\r\n😀\r.", after each mark.
constexpr std::array kEncodedTexts{
    "\xC3\xA9\r\n\xF0\x9F\x98\x80\r."sv, "\xEF\xBB\xBF\xC3\xA9\r\n\xF0\x9F\x98\x80\r."sv,
    "\xFF\xFE\xE9\0\r\0\n\0\x3D\xD8\0\xDE\r\0.\0"sv,
    "\xFE\xFF\0\xE9\0\r\0\n\xD8\x3D\xDE\0\0\r\0."sv,
    "\xFF\xFE\0\0\xE9\0\0\0\r\0\0\0\n\0\0\0\0\xF6\x01\0\r\0\0\0.\0\0\0"sv};

TEST(TextDecoder, GivesOneTextForEveryEncodingWhereverItsPartsEnd) {
  for (const std::string_view bytes : kEncodedTexts) {
    for (size_t cut = 1; cut <= bytes.size(); ++cut) {
      for (const auto& [mode, expected] :
           {std::pair{TextMode::kPlain, "é\n😀\n."}, {TextMode::kVerbatim, "é\r\n😀\r."}}) {
        TextDecoder decoder("file", mode);
        std::string text;
        decoder.decode(bytes.substr(0, cut), false, text);
        decoder.decode(bytes.substr(cut), false, text);
        decoder.decode({}, true, text);
        EXPECT_EQ(text, expected) << cut;
      }
    }
  }
  EXPECT_EQ(decode_text("", "file"), "");
  EXPECT_EQ(decode_text("+/v8-a+b", "file"), "+/v8-a+b");  // UTF-7's mark
}

TEST(TextDecoder, RefusesWhatIsNotTextWithItsLine) {
  std::string lines;
  for (int i = 0; i < 20'000; ++i) lines += "€\r\n";
  for (const auto& [bytes, cause] : std::vector<std::pair<std::string, std::string>>{
           {lines + "caf\xE9\nmore", "file: line 20001 is not UTF-8 text;"},
           {lines + "\xE2\x82", "file: line 20001 is not UTF-8 text;"},
           {"\xED\xA0\x80", "file: line 1 is not UTF-8 text;"},
           {std::string("\xFF\xFE\n\0\x3D\xD8x\0"sv), "file: line 2 is not UTF-16LE text;"},
           {std::string("H\0i\0"sv), "file: line 1 has a NUL"}}) {
    EXPECT_THAT(failure_of(ErrorKind::kInput, [&] { decode_text(bytes, "file"); }),
                HasSubstr(cause));
  }
}

TEST(Json, IsReadInUtf16) {
  EXPECT_EQ(Json::parse("\xFF\xFE{\0\"\0k\0\"\0:\0\"\0\xE9\0\"\0}\0"sv, "file")["k"].text(), "é");
}

// The lines are those that Python's json module names.
TEST(Json, GivesTheLineOfAnError) {
  for (const char* third :
       {R"("b": 2 "c": 3,)", R"("b": True,)", R"("b": "open,)", R"("b" 2,)", "'b': 2,",
        R"("b": [1,,2],)", "// note", R"("b": "C:\x",)", "\"b\": \"\t\",", "\"b\": \"\xE9\",",
        R"("b": {"c": 1,},)", R"("b": 1,5,)", R"("b": 1} x)"}) {
    const std::string text = fmt::format("{{\r\n\"a\": 1,\r\n{}\r\n\"z\": 4\r\n}}\r\n", third);
    EXPECT_THAT(failure_of(ErrorKind::kInput, [&] { Json::parse(text, "file"); }),
                HasSubstr("line 3"))
        << third;
  }
  EXPECT_THAT(failure_of(ErrorKind::kInput, [] { Json::parse("{\n\"a\": 1,\n\"b\"", "file"); }),
              HasSubstr("line 3"));
}

}  // namespace
}  // namespace kconv
