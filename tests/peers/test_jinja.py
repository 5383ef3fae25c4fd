"""Our Jinja against transformers' own, on every template at hand and on each construct."""

import json

import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template

from programs import BIN, PEER_FILES, run
from test_chat import CONVERSATIONS, turns

TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Tells the <weather> in a 'city' & \"more\". 天气",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Its name", "enum": ["Oslo", "Rome"]},
                "days": {"type": "array", "description": "When", "items": {"type": "integer"}},
                "margin": {"type": "number", "description": "How close", "default": 0.5},
            },
            "required": ["city"],
        },
    },
}
CALL = {
    "id": "abcdefghi",
    "type": "function",
    "function": {"name": "weather", "arguments": {"city": "Oslo", "days": [1, 2], "wet": True}},
}
WITH_TOOLS = [
    *turns("Rain?"),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "name": "weather", "tool_call_id": CALL["id"], "content": '{"mm": 3}'},
]
COMMON = {"bos_token": "<s>", "eos_token": "</s>", "tools": None, "documents": None}
SETTINGS = [
    *({"messages": messages} for messages in CONVERSATIONS),
    *(
        {"messages": CONVERSATIONS[4], "enable_thinking": on, "thinking": on}
        for on in (True, False)
    ),
    {"messages": turns("Hi", "Hello"), "add_generation_prompt": False},
    {"messages": turns([{"type": "text", "text": "Hi"}])},
    {"messages": WITH_TOOLS[:1], "tools": [TOOL]},
    {"messages": WITH_TOOLS, "tools": [TOOL]},
]

VALUES = {
    "s": " Aß ǆ\tb'c \u3000",
    "d": {"b": 1, "items": [2.0, None], "A": "é\n😀"},
    "l": [3, 1, 2],
}
EXPRESSIONS = r"""
1 + 2 * 3 ** 2 ~ 4 ; -7 // 2, -7 % 2, 7 % -2, 7 / 2, 7.5 // 2, -7.5 % 2, 2 ** -1, -2 ** 2 ; 1 / 0
1e16, 1e15, 1.5e-5, 0.1 + 0.2, 1_000, -0.0, True + 1 ; 1 < 2 < 3, 3 > 2 >= 2 != 2, 1 == 1.0
1 < 'a'
'a' "b" 'c\x41\u00e9\101\\' ; (1,), (), [1, 2,], {'a': (1, 2)} ; 'ab' * 2, 2 * [1], [1] + [2]
u, u ~ 'a', u or 1, u | length, u == u, u in l, 1 in u ; u.a ; u + 1 ; u[0] ; none.a ; 'a' + 1 ; -s
u is iterable, u is sequence, u is defined, u is none, s is string, d is mapping, l is sequence
1 is odd, 2 is even, 9 is divisibleby 3, 1 is in l, 1 is not eq(1), true is number, true is integer
1 is sameas true, none is sameas none, 'A' is upper, 'a1' is lower, 1.0 is float, d.get is callable
0 if l else 1 if s else 2, (1 if not l) ; not 1 in l, 5 not in l, 'b' in d, 'ß' in s, [] and 1
0 or ''
l[-1], l[5], l.0, l[1:], l[::-1], l[-9:9:2], l[2:0:-1], s[2], s[1:-2], s[::-2], s[9:2] ; l[::0]
1 in s
d.b, d['items'], d.c, d.get('c'), d.get('c', 2), d.keys() | list, d.values() | list
d.items() | list
d.pop('b') ; l.append(1) ; l.index(1), l.count(2) ; d ; [s, "'\"", '\x00\x7f\xa0\u200b'] ; [u]
s.strip(), s.lstrip(), s.rstrip(), s.strip(' A\u3000'), s.upper(), s.lower(), 'a1b c'.title()
s.split(), s.split(None, 1), s.split(' '), s.split('b', 0), s.rsplit(' ', 1), s.rsplit(None, 1)
s.split('')
s.startswith(('x', ' A')), s.endswith('c'), s.startswith('A', 1), s.find('b'), s.find('z')
s.rfind(' ')
s.find(' ', 2), s.count(' '), s.replace(' ', '_', 2), 'ab'.replace('', '-')
'a\r\nb\n\nc'.splitlines()
'12'.isdigit(), ''.isspace(), 'é'.isalpha(), 'ab'.removeprefix('a'), 'ab'.removesuffix('a')
','.join(l)
'{} {{}} {}'.format(1, s), '{1}{0}{a}{b:02d}{c:.2f}'.format(1, 2, a=none, b=3, c=0.125)
'{}'.format()
'%s %d%% %r %05.1f' % (l, 2.7, s, 2), '%s' % l, '%s-%s' | format(1, 2) ; '%s' % (1, 2)
d | tojson ; d | tojson(indent=2) ; d | tojson(true, sort_keys=true, separators=(',', ':'))
u | tojson
{1: [], none: {}} | tojson(indent=0), '\b\f\x01\x7f</' | tojson, (1, 2) | tojson
s | trim, s | trim(' '), s | length, s | list, s | first, s | last, s | reverse, 'aB' | capitalize
"it's a-b (c" | title, s | upper, s | replace('A', 1), none | string, none | trim, 1 | lower
'<' + '<' | safe + '&', '<"' | e, '<' ~ '<' | safe ; 'a\n\nb\n' | indent
'a\n\nb' | indent('>', true, true)
' 12 ' | int, '1.9' | int, 'x' | int(7), none | int, -2.9 | int, '1e3' | float, 'x' | float
-2 | abs ; u | int
2.5 | round, 2.675 | round(2), 2.1 | round(0, 'ceil'), 3 | round, u | default(1), '' | d(1)
'' | d(1, true)
l | sort, l | sort(reverse=true), ['b', 'A', 'a'] | sort, ['b', 'A', 'a'] | unique | list
l | reverse | list
l | min, l | max, [] | max, l | sum, l | join('-'), l | first, [] | first, l | last, d | dictsort
d | items | list
l | select('odd') | list, l | reject('>', 1) | list, [0, 1] | select | list
l | map('string') | list
[d, {'b': 0}] | selectattr('b') | list, [d] | rejectattr('b', 'eq', 1) | list
[d] | map(attribute='items.0') | list
[d, {}] | map(attribute='b', default=5) | sum, [d] | sum(attribute='b'), [d] | join(attribute='A')
1 if [] | select else 0, u | items | list, none | select | list ; l | select | length
none | length ; l | nothing
range(3) | list, range(5, 0, -2) | list, dict(a=1), dict(d, b=2), dict(*[d], **{'c': 1})
dict([(1, 2)]), strftime_now('%Y') ; range(10 ** 6)
"""
STATEMENTS = [
    "a\n  {% if 1 %}\n b {% endif %}  \n\t{# c #}\n {{ 1 }}\n {%+ if 1 +%}\n{% endif %}\r\n\r\n",
    "a \n{{- 1 -}} \n b {#- c -#} d {%- if 1 -%} e {% endif %} {% if 1 %}\n {% endif %}{ {{+ 2 }}",
    "{% raw %}\n{{ a }} {% if %}\n {% endraw %}\nb {%- raw -%} c {%- endraw -%} d{{ {1: {2: 3}} }}",
    "{% for x in l %}{{ [loop.index, loop.revindex0, loop.first, loop.last] }}{{ loop.previtem }}"
    "{{ loop.nextitem }}{{ loop.length }}{% endfor %}{{ x }}",
    "{% for k, v in d.items() if v != 1 %}{{ loop.index0 }}{{ k }}{% else %}none{% endfor %}",
    "{% for x in [] %}{% else %}none{% endfor %}"
    "{% for a, (b, c) in [(1, 'xy')] %}{{ c }}{% endfor %}",
    "{% for x in l %}{% if x == 1 %}{% continue %}{% elif x == 2 %}{% break %}{% endif %}{{ x }}"
    "{% endfor %}{% for x in l %}{% break %}{% else %}none{% endfor %}",
    "{% set a = 1 %}{% for x in l %}{{ a }}{% set a = x %}{{ a }}{% endfor %}{{ a }}",
    "{% set n = namespace(a=0) %}{% for x in l %}{% set n.a = n.a + x %}{% endfor %}{{ n.a }}",
    "{% set a, b = 1, 2 %}{% set c | upper %} x{{ a }}{% endset %}{{ b ~ c }}",
    "{% filter trim | upper %} a {% endfilter %}{% with a = 1, b = l %}{{ b }}{% endwith %}{{ b }}",
    "{% macro m(a, b=a + 1, c=none) %}{{ a }}{{ b }}{{ c }}{{ g }}{{ x }}{% endmacro %}"
    "{% set g = 7 %}{% for x in l %}{{ m(x) }}{% endfor %}{{ m(1, c=2) | length }}",
    "{% macro f(n) %}{{ n }}{{ f(n - 1) if n }}{% endmacro %}{{ f(20) }}",
    "{% set n = namespace(a=0) %}{% for x in l if n.a < 2 %}{% set n.a = n.a + 1 %}{{ x }}"
    "{% endfor %}{% for x in l if x > 1 %}{{ loop.last }}{% endfor %}",
    "{% set g = l | select %}{{ g | first }}{{ g | list }}{{ g | list }}",
    "{{ ('<' | safe | upper) + '<' }}{{ 'a=b=c'.partition('='), 'a'.partition('=') }}",
    "{% generation %}a{% set z = 1 %}{% endgeneration %}{{ z }}",
    "{% macro m() %}{% endmacro %}{{ m(1) }}",
    "{% set l.a = 1 %}",
    "{% set a, b = l %}",
    "{% for x in none %}{% endfor %}",
    "{% if 1 %}",
    "{% endif %}",
    "{% break %}",
    "{{ 1 + }}",
    "{{ 'a }}",
    "{# a",
    "{% include 'a' %}",
]


def expect_same(cases, tmp_path):
    """Returns how many of them render."""
    listed = [{"source": source, "variables": variables} for source, variables in cases]
    (tmp_path / "cases.json").write_text(json.dumps({"cases": listed}))
    results = json.loads(run(BIN / "render_templates", tmp_path / "cases.json").stdout)
    for (source, variables), ours in zip(cases, results, strict=True):
        try:
            theirs = {"text": _compile_jinja_template(source).render(**variables)}
        except Exception as error:
            is_raised = type(error).__name__ == "TemplateError"
            theirs = {"error": str(error)[:500] if is_raised else ours.get("error", repr(error))}
        assert ours == theirs, source[:200]
    return sum("text" in result for result in results)


@pytest.mark.parametrize("folder", ["models/templates", "trl/chat_templates"])
def test_published_templates(folder, tmp_path):
    paths = sorted((PEER_FILES / folder).glob("*.jinja"))
    settings = [COMMON | {"add_generation_prompt": True} | each for each in SETTINGS]
    rendered = sum(
        expect_same([(path.read_text(), each) for each in settings], tmp_path) for path in paths
    )
    assert rendered > len(paths) * len(settings) * 0.7


def test_expressions(tmp_path):
    codes = [code for line in EXPRESSIONS.strip().splitlines() for code in line.split(" ; ")]
    assert expect_same([("{{ " + code + " }}", VALUES) for code in codes], tmp_path) > 40


def test_statements(tmp_path):
    assert expect_same([(source, VALUES) for source in STATEMENTS], tmp_path) == 17
