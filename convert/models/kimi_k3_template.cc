#include "convert/models/kimi_k3.h"

namespace kconv {

// The notice's words are part of the format that the model was trained on.
const std::string_view kKimiK3ChatTemplate = R"jinja(
{%- if tools -%}
  {{- raise_exception("This template has no tool calls; give llama.cpp its own Kimi-K3.jinja with --chat-template-file") -}}
{%- endif -%}
{%- set thinks = thinking is not defined or thinking -%}
{%- macro part(tag, text) -%}
  {{- "<|open|>" + tag + "<|sep|>" + text + "<|close|>" + tag + "<|sep|>" -}}
{%- endmacro -%}
{%- macro attribute(key, value) -%}
  {{- " " + key + '="' + value | replace("&", "&amp;") | replace('"', "&quot;") + '"' -}}
{%- endmacro -%}
{%- macro turn(attributes, body) -%}
  {{- "<|open|>message" + attributes + "<|sep|>" + body + "<|close|>message<|sep|><|end_of_msg|>" -}}
{%- endmacro -%}
{%- if thinks -%}
  {{- turn(' role="system" type="thinking-effort"',
           "`thinking_effort` guides on how much to think in your thinking channel (not including the response channel), "
           + "supported values include `low`, `medium`, `high`, and `max`.\nNow the system is invoked with `thinking_effort="
           + (thinking_effort or "max") + "`.") -}}
{%- endif -%}
{%- for message in messages -%}
  {%- set attributes = attribute("role", message.role) + (attribute("name", message.name) if message.name else "") -%}
  {%- set text = message.content or "" -%}
  {%- if message.role == "assistant" -%}
    {{- turn(attributes, (part("think", message.reasoning_content or "") if thinks else "") + part("response", text)) -}}
  {%- else -%}
    {{- turn(attributes, text) -}}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- '<|open|>message role="assistant"<|sep|><|open|>' + ("think" if thinks else "response") + "<|sep|>" -}}
{%- endif -%}
)jinja";

}  // namespace kconv
