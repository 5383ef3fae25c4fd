// What a template may not do. tests/peers/test_jinja.py compares the results with Jinja's.
#include "formats/jinja/template.h"
#include "tests/support/files.h"

namespace kconv {
namespace {

std::string jinja_error_of(const std::string& source) {
  try {
    jinja::Template(source).render({});
    return "";
  } catch (const jinja::TemplateError& error) {
    return error.what();
  }
}

// The statement, again and again, on the list or string `n.v`.
std::string jinja_repeating(std::string_view start, std::string_view statement) {
  return fmt::format(
      "{{% set n = namespace(v={}) %}}{{% for i in range(100000) %}}{}{{% endfor %}}", start,
      statement);
}

TEST(Jinja, StopsATemplateThatTakesTooMuch) {
  for (const std::string& source :
       {jinja_repeating("'a'", "{% set n.v = n.v + n.v %}"),
        jinja_repeating("[1]", "{% set n.v = n.v + n.v %}"),
        jinja_repeating("[1]", "{% set n.v = [n.v, n.v] %}{{ n.v == n.v }}"),
        jinja_repeating("0", "{% for j in range(100000) %}{% endfor %}"),
        std::string("{% set a = [0] * 100000 %}{{ a | select('odd', *a) | list }}"),
        jinja_repeating("0", "{{ " + std::string(kMiB, 'n') + " }}"),
        std::string("{{ 'a' * 10 ** 15 }}"), std::string("{{ [1] | tojson(indent=10 ** 15) }}")}) {
    EXPECT_THAT(jinja_error_of(source), HasSubstr("too much time or memory")) << source;
  }
}

TEST(Jinja, StopsATemplateThatNestsTooDeep) {
  std::string sum = "1";
  for (int i = 0; i < 10000; ++i) sum += "+1";
  for (const std::string& source :
       {jinja_repeating("0", "{% set n.v = [n.v] %}"), "{{ " + sum + " }}",
        "{{ " + std::string(9999, '(') + std::string(9999, ')') + " }}",
        "{{ " + std::string(100000, '-') + " }}",
        std::string("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}")}) {
    EXPECT_THAT(jinja_error_of(source), HasSubstr("nests more than")) << source.substr(0, 80);
  }
}

TEST(Jinja, RefusesByNameWhatItLacks) {
  EXPECT_THAT(jinja_error_of("{% include 'other' %}"), HasSubstr(R"("include" is not supported)"));
  EXPECT_THAT(jinja_error_of("{{ 'a' | wordwrap }}"), HasSubstr(R"("wordwrap" is not supported)"));
  EXPECT_THAT(jinja_error_of("{{ cycler(1) }}"), HasSubstr(R"("cycler", which is undefined)"));
  EXPECT_THAT(jinja_error_of("{{ 2 ** 64 }}"), HasSubstr("more than 64 bits"));
}

}  // namespace
}  // namespace kconv
