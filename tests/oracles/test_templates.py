"""The Jinja interpreter, against Jinja2. test_chat_templates.py has the published ones."""

# ruff: noqa: E501
# A template is one line here, however long.

import copy
import math
import random
import struct

import pytest
from conftest import FULL
from templates import ARGUMENT, FORMAT, UNSUPPORTED, VARIABLES, drive, jinja, random_templates


def render(sources, variables=VARIABLES):
    return drive([{"source": source, "variables": variables} for source in sources])


def lines(text):
    return text.strip("\n").split("\n")


EXPRESSIONS = r"""
1_000, 0x1F, 0o17, 0b11, 1e3, 1.5E-7, 1_0.2_5, -0.0, 1e22, 123456789012345680.0, true, None
'a' "b" '\x41\u00e9\U0001F600\101\q\'', "it's", 'a"b', '\'"', '\0\x7f\xa0\u200b\u2028'
1 + 2 * 3 ** 2, 2 ** 3 ** 2, 2 ** -1, 7 // -2, -7 % 3, 7.5 // 2, 1e16 // 3, -7.5 % 2, 1 / 4, t + t, -t, +t
1 ~ 2 * 3, 'a' + 1 ~ 2, -n|abs, not n == 4, 1 < n < 3, n != 3.0, [1, 2] < [1, 3], (1,) == [1]
0 or e or 'x', n and z, 'y' if gone, 'a' if e else 'b' if z else 'c', (), (1,), {'a': {'b': 1}}
l.0, people.0.name, l[-1], l[9], d['a'][0], d.nope, z.a, z[0], s[2], s[-2], s[99], l[t], d[l]
l[1:], l[:-1], l[::-1], l[5:1:-2], l[-9:9], s[2:5], s[::-3], s[-3:], s[4:2], (1, 2, 3)[1:], l[z:z]
d.items(), d.keys(), d.values(), d.keys()|length, d.get('b'), d.get('x'), d.get('x', 2), d.copy()
{'items': 1}['items'], {'items': 1}.items is callable, {}['items'] is defined, {'pop': 1}.pop
l.index(1), l.count(1), l.append is defined, l * 2, 2 * w, w * -1, l + l, 'b' in d, 1 in gone
range(3), range(5, 0, -2), range(2, 9, 3)|list, range(4)[-1], range(9)[2:4]|list, range(2)|list + l, 2 in range(3)
{'a': 1} == {'a': 1}, {'a': 1} == {'a': 2}, {'a': 1} == {'b': 1}, [d, d]|map(attribute='a.0')|list
dict(a=1), dict([('a', 1)], b=2), namespace(d), namespace(a=1)['a'], namespace(_a=1)._a
s.strip(), s.lstrip(' H'), s.rstrip('ß '), '\x1c\u3000a\x85'.strip(), 'éaè'.strip('è'), w.strip('')
s.split(), s.split(','), s.split(none, 1), s.rsplit(none, 1), s.rsplit('l', 1), e.split(), e.split('a')
'a\r\nb\n\nc\x0bd\u2028'.splitlines(), s.splitlines(true), s.partition('l'), s.rpartition('?')
s.find('w'), s.rfind('l'), s.find('l', 5), s.index('ö'), s.rindex('l', 0, 5), s.count('l'), w.count('')
w.startswith('a'), w.endswith(('x', 'b')), w.startswith('b', 1), w.removeprefix('a'), w.removesuffix('b')
s.replace('l', 'L', 2), w.replace('', '-'), e.replace('', 'x'), '-'.join(words), 121|replace(1, 2)
w.ljust(4, 'é'), w.rjust(4), w.center(5, '*'), 'a'.center(4), '-1'.zfill(4), w|center(7)
s.upper(), s.lower(), s.title(), s|title, 'éCOLE'.capitalize(), 'İ ΟΔΟΣ Σ'.lower(), 'ﬁ ǆ ŉ'.upper(), 'ßa ǆ'.title()
'12'.isdigit(), e.isdigit(), w.isalpha(), 'a1'.isalnum(), ' \n'.isspace(), 'A1'.isupper(), '1'.islower(), s.isascii()
'%s %r %5d|%-5s|%05.1f %x %+d %% %.2s %e %g' % (z, w, n, w, -f, 255, n, s, f, 1e-9), '%(b)s' % d, '%s' % l
'{} {}'.format(1, w), '{1}{0}{{}}'.format(1, 2), '{a!r} {b:.2f} {c:03d} {a:>4}|{a:4}|'.format(a=w, b=f, c=n)
'%s-%d'|format(w, 2.9), '%(a)s'|format(a=1)
gone|default, gone|d(1), z|default(1), z|default(1, true), gone|length, gone|list, gone|string, gone|trim
d|tojson, d|tojson(indent=2), d|tojson(sort_keys=true, separators=(',', ':')), l|tojson(indent='\t')
s|tojson, '\x01\x7f😀/'|tojson, '\x7fé😀'|tojson(ensure_ascii=true), {1: 2, z: 3, f: 4}|tojson, []|tojson(indent=0)
('nan'|float, '-inf'|float)|tojson, w|safe, (w|safe) + '<', '<' + (w|safe), '<' ~ (w|safe), s|e|e
'a\n\nb\n'|indent, 'a\n\nb'|indent(2, true, true), 'a\nb'|indent('> ', first=true), s|trim(' ß')
' 12 '|int, '1_0'|int, '2.7'|int, 'x'|int, 'x'|int(5), 'ff'|int(base=16), -2.7|int, z|int, '1e3'|float, '0x1'|float
2.5|round, 2.675|round(2), 3|round, 2.11|round(1, 'ceil'), -2.11|round(0, 'floor'), m|abs, -f|abs
l|first, l|last, []|first, s|length, d|count, d|first, w|list, w|reverse, l|reverse|list, l|sum, l|min
words|sort, words|sort(true), words|sort(case_sensitive=true), people|sort(attribute='name'), words|max, people|sort(attribute='none')
d|dictsort, d|dictsort(true, reverse=true), {'a': 2, 'b': 1}|dictsort(by='value'), d|items|list, gone|items|list
words|unique|list, l|batch(3)|list, l|batch(3, 0)|list, people|sum('age', 1), people|join('/', 'name')
people|map(attribute='pet.kind', default='-')|list, words|map('replace', 'a', 'x')|list, z|map('upper')|list
l|select('odd')|list, l|reject('in', [1])|list, people|selectattr('pet')|list, people|rejectattr('age', 'lt', 9)|list
not ([]|select), l|select is iterable, l|select is sequence, d.keys() is sequence, gone is sequence
n is divisibleby 3, n is not even, z is sameas none, n is sameas true, t is number, t is integer, f is float
t is boolean, 1 is true, w is lower, s is upper, n is ge(3), n is in l, d is mapping, gone is undefined
strftime_now('%%') ~ strftime_now(''), strftime_now('%d %b %Y')|length
"""

STATEMENTS = [
    *lines(r"""
{% for x in l %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first }}{% endfor %}
{% for x in w %}{{ loop.last, loop.length, loop.previtem, loop.nextitem, loop.cycle(1, 2), loop.depth }}{% endfor %}
{% for x in l if x > 1 %}{{ loop.index }}/{{ loop.length }}{% else %}-{% endfor %}{% for x in gone %}{% else %}-{% endfor %}
{% for k, v in d.items() %}{{ k }}{{ v }}{% endfor %}{% for a, (b, c) in [(1, 'xy')] %}{{ c }}{% endfor %}
{% for x in l %}{% if x == 1 %}{% continue %}{% elif x == 2 %}{% break %}{% endif %}{{ x }}{% endfor %}
{% for x in l %}{% break %}{% else %}never finished{% endfor %}
{% for x in w %}{% for y in l if loop.first %}{{ loop.index }}{% endfor %}{{ loop.index }}{% endfor %}
{% set ns = namespace(go=true) %}{% for x in l if ns.go %}{{ x }}{% set ns.go = x != 1 %}{% endfor %}
{% set x = 1 %}{% for i in l %}{{ x }}{% set x = x + i %}{{ x }}{% endfor %}{{ x }}{{ i }}
{% if t %}{% set n = n + 1 %}{% endif %}{{ n }}{% set a, b = 1, 2 %}{{ b }}{% set c = 1, %}{{ c }}
{% set x | upper | trim %} a{% set n = 0 %}{{ n }} {% endset %}{{ x }}{{ n }}
{% set a = w + 'c' %}{% set b = a + 'd' %}{% set c = a + 'e' %}{{ a, b, c, b + b, b ~ 1 }}
{% set a = l + [0] %}{% set b = a + [1] %}{% set c = a + [2] %}{{ a, b, c, b + b }}
{% set g = l|select %}{{ g|first }}{{ g|list }}{{ g|list }}
{% macro f(a, b=a ~ 1, c=2) %}{{ a }}{{ b }}{{ c }}{{ x }}{% endmacro %}{% set x = 5 %}{{ f(1) ~ f(c=0) }}
{% macro f(n) %}{{ n }}{{ f(n - 1) if n }}{% endmacro %}{% for x in [40] %}{{ f(x)|length }}{% endfor %}
{% macro f(n=n, a=w, w=1) %}{{ n, a }}{% endmacro %}{{ f(), f(w=2) }}
{% macro f() %}{{ x }}{{ loop is defined }}{% endmacro %}{% for x in w %}{{ f() }}{% endfor %}
{% filter replace('a', 'b')|upper %}a{{ w }}{% endfilter %}{% with n = 1, k = n %}{{ n }}{{ k }}{% endwith %}{{ n }}
{% generation %}{{ w }}{% set n = 0 %}{% endgeneration %}{{ n }}{% raw %}{{ {% if %}{% endraw %}
{% if z %}{{ w|unheard_of }}{% endif %}{{ w|unheard_of if z }}{% if t: %}{ }} %} #}{% endif %}
"""),
    "  {% if t %}\n  a\n\t{% endif %}  \n {{ w }}\n  {# c #}\nx {% if t %} {% endif %}\n\n",
    " {%+ if t +%}\n a \n{%- endif -%} \n b {{- w -}} \n {#- c -#} c\r\nd\re\r\n",
    "{{ 'a\r\nb\\\nc' }}\n {% raw %}\n a\n {% endraw %}\n {%- raw -%} a {%- endraw -%} b",
    "{% if e %}" + "{% elif z %}" * 600 + "{% else %}last{% endif %}",
    "",
]

MISTAKES = r"""
{{ gone.a }}
{{ gone + 'a' }}
{{ w + 1 }}
{{ 'a' in z }}
{{ z|length }}
{{ l|select|length }}
{{ 1 // 0 }}
{{ w < 1 }}
{{ l.append(1) }}
{{ d.update(a=1) }}
{{ gone|tojson }}
{{ w.split('') }}
{{ w|trim(1, 2) }}
{{ w[::0] }}
{{ {(1, l): 2} }}
{{ range(100001) }}
{% for x in z %}{% endfor %}
{% set a, b = l %}
{% set d.a = 1 %}
{% macro f(a) %}{% endmacro %}{{ f(1, a=2) }}
{% if t %}
{% endif %}
{% for x in l %}{% endif %}
{{ (1 }}
{{ 'a }}
{{ 1 2 }}
{{ }}
{{ w ? 1 }}
{# a
{% raw %}a
{% break %}
{% set true = 1 %}
"""


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_each_construct_matches_jinja2():
    sources = ["{{ " + line + " }}" for line in lines(EXPRESSIONS)] + STATEMENTS
    for source, ours in zip(sources, render(sources), strict=True):
        theirs = jinja(source, VARIABLES)
        assert theirs is not None and ours.get("text", ours) == theirs, source


def test_what_jinja2_refuses_is_refused():
    for source, ours in zip(lines(MISTAKES), render(lines(MISTAKES)), strict=True):
        assert jinja(source, VARIABLES) is None and ours["error"].startswith("line 1: "), source


def test_random_templates_match_jinja2():
    sources = random_templates(1, 30000 if FULL else 750)
    rendered = 0
    for source, ours in zip(sources, render(sources), strict=True):
        if ours.get("status") != UNSUPPORTED:
            # Jinja2's indent appends to a list before it fails on it.
            assert ours.get("text") == jinja(source, copy.deepcopy(VARIABLES)), (source, ours)
            rendered += "text" in ours
    assert rendered > len(sources) * 0.6


def test_floats_print_as_in_python():
    rng = random.Random(2)
    floats = [struct.unpack("d", rng.randbytes(8))[0] for _ in range(500)]
    floats += [2.0**i for i in range(-1074, 1024)] + [10.0**i for i in range(-9, 24)]
    floats = [x for x in floats if math.isfinite(x)]
    assert render(["{{ x }}"], {"x": floats})[0]["text"].split() == repr(floats).split()


def test_a_byte_order_mark_is_not_text():
    assert render(["\ufeff{{ w }}"])[0]["text"] == "ab"


def test_errors_name_the_construct_and_its_line():
    cases = {
        "{% include 'a' %}": (UNSUPPORTED, "quern lacks the tag 'include'"),
        "{% call f() %}{% endcall %}": (UNSUPPORTED, "quern lacks the tag 'call'"),
        "{% for x in l recursive %}{% endfor %}": (UNSUPPORTED, "quern lacks recursive loops"),
        "{{ w|wordwrap }}": (UNSUPPORTED, "quern lacks the filter 'wordwrap'"),
        "{% if w is escaped %}{% endif %}": (UNSUPPORTED, "quern lacks the test 'escaped'"),
        "{{ w.swapcase() }}": (UNSUPPORTED, "quern lacks the function 'swapcase'"),
        "{{ range(*l) }}": (UNSUPPORTED, "quern lacks arguments with * or **"),
        "{{ 2 ** 64 }}": (UNSUPPORTED, "quern lacks integers of over 64 bits"),
        "{% macro f() %}{{ kwargs }}{% endmacro %}": (
            UNSUPPORTED,
            "quern lacks 'kwargs' in macros",
        ),
        "{% if t %}{% endfor %}": (FORMAT, "expected 'endif', not 'endfor'"),
        "{{ d.nope.a }}": (ARGUMENT, "'nope' is undefined"),
        "{{ raise_exception('No ' ~ w) }}": (ARGUMENT, "No ab"),
        "{{ raise_exception('a' ~ 'é' * 999) }}": (ARGUMENT, "a" + "é" * 349 + "?"),
    }
    results = render(["{# a\nb #}\n{{ 'c\n' -}}\n" + source + "\n\n" for source in cases])
    for (status, message), ours in zip(cases.values(), results, strict=True):
        assert ours == {"status": status, "error": "line 5: " + message}


def repeated(start, step, times, end=""):
    loop = f"{{% for i in range({times}) %}}{{% set ns.v = {step} %}}{{% endfor %}}"
    return f"{{% set ns = namespace(v={start}) %}}{loop}{end}"


def test_limits():
    big = "{% set big = 'a' * 1000 * 4000 %}"
    cases = {
        "x" * (1 << 20) + "x": "has 1048577 bytes",
        "{{" + "(" * 9999 + "}}" + ")" * 9999 + "}}": "depth",
        "{{" + "not " * 9999 + "1}}": "depth",
        "{{" + "-" * 9999 + "1}}": "depth",
        "{{ 1" + "+1" * 9999 + "}}": "depth",
        "{% if 1 %}" * 9999: "depth",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}": "depth",
        "{% set ns = namespace() %}{% set ns.v = ns %}{{ ns }}": "depth",
        repeated("[]", "[ns.v]", 9999, "{{ ns.v|tojson }}"): "depth",
        repeated("[]", "[ns.v]", 9999, "{{ ns.v == ns.v }}"): "depth",
        repeated("'a'", "ns.v + ns.v", 99): "16 MiB of text",
        big + "{% for i in range(9) %}{{ big }}{% endfor %}": "16 MiB of text",
        big + repeated(0, "'b' + big", 9999): "256 MiB of memory",
        big + repeated(0, "'b' in big", 9999): "steps",
        "{% for i in range(99999) %}" * 3 + "{% endfor %}" * 3: "steps",
        "{{ strftime_now('%9999999Y') }}": "bytes in a date",
    }
    if FULL:
        cases |= {
            repeated("[]", "[ns.v, ns.v]", 99, "{{ ns.v == ns.v }}"): "steps",
            "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}": "limit",
            "{{ [1] * 10 ** 18 }}": "limit",
            "{{ w.center(10 ** 18) }}": "limit",
            "{{ l|batch(10 ** 18, 0) }}": "limit",
            "{{ range(99999)|unique }}": "steps",
            big + repeated(0, "big|format", 99): "steps",
            "{% set f = '%' ~ '0' * 999999 ~ 's' %}" + repeated(0, "f % 1", 99999): "steps",
            big + "{{ big.rfind(big[:9999] + 'b') }}": "steps",
            big + "{{ big.strip('b' * 99999 + 'a') }}": "steps",
        }
    for (source, limit), ours in zip(cases.items(), render(cases), strict=True):
        assert ours["status"] == UNSUPPORTED and limit in ours["error"], source[:80]


def test_long_sums_fit_in_memory():
    sums = [
        repeated(start, f"ns.v + {more}", 50000, "{{ ns.v|length }}")
        for start, more in [("''", "w"), ("[]", "l")]
    ]
    assert [ours["text"] for ours in render(sums)] == ["100000", "200000"]


def test_damaged_templates_get_an_answer():
    rng = random.Random(3)
    sources = ["{{ " + line + " }}" for line in lines(EXPRESSIONS)] + STATEMENTS[:-2]

    def damaged():
        a, b = rng.choice(sources), rng.choice(sources)
        cut, start = rng.randrange(len(a)), rng.randrange(len(b))
        return a[:cut] + b[start : start + rng.randrange(4)] + a[cut + rng.choice([0, 1, 3, 999]) :]

    for ours in render([damaged() for _ in range(100000 if FULL else 3000)]):
        assert "text" in ours or ours["error"].startswith("line "), ours


def test_origins_follow_the_bytes():
    cases = {
        "'<' + w + '>'": ".^^.",
        "('<' ~ w ~ '>')[2:]": "^.",
        "('<' ~ w)|reverse": "^^.",
        "(' <' ~ w ~ ' ')|trim|upper": ".^^",
        "('ß' ~ s[-2]).title()": "..^^",
        "w.replace('a', '--')": "..^",
        "'-+'.replace('+', w)": ".^^",
        "('-,' ~ w).split(',')|join('+')": "..^^",
        "w|list|map('lower')|sort|join": "^^",
        "{'k': s[17:19]}|tojson": ".......^^^..",
        "d|first": "^",
        "[w]": "..^^..",
        "'%s|%r' % (w, w)": "^^..^^.",
        "'({})'.format(w)": ".^^.",
        "s[14]|e": "^^^^",
        "(w ~ '\n' ~ w)|indent(1)": "^^..^^",
        "strftime_now(w)": "^^",
    }
    sources = ["{% macro f() %}{{ " + case + " }}{% endmacro %}{{ f() }}" for case in cases]
    for (case, origins), ours in zip(cases.items(), render(sources), strict=True):
        assert ours["origins"] == origins, (case, ours)
