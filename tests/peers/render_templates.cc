// For test_jinja.py. Reads "cases", a list of {"source", "variables"} from the file that is named,
// and prints a list of {"text"} or {"error"}.
#include <fstream>
#include <iostream>
#include <sstream>

#include "formats/jinja/template.h"
#include "formats/json_writer.h"

int main(int argc, char** argv) {
  using namespace kconv;
  if (argc != 2) return 2;
  std::ostringstream input;
  input << std::ifstream(argv[1]).rdbuf();
  const Json cases = Json::parse(input.str(), argv[1]);
  JsonWriter results;
  results.begin_array();
  for (const Json& each : cases["cases"].items()) {
    jinja::Variables variables;
    for (const std::string& name : each["variables"].keys()) {
      variables[name] = jinja::Value::of(each["variables"][name]);
    }
    try {
      const jinja::Text text = jinja::Template(each["source"].text()).render(variables);
      results.begin_object().member("text", text.bytes()).end();
    } catch (const jinja::TemplateError& error) {
      results.begin_object().member("error", std::string_view(error.what())).end();
    }
  }
  std::cout << results.finish();
}
