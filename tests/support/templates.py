"""The driver of the chat interface, Jinja2 as transformers sets it up, and random templates."""

import functools
import json
import random
import subprocess
from datetime import datetime

from conftest import BUILD, need_module

ARGUMENT, FORMAT, UNSUPPORTED = 1, 3, 4


def drive(jobs, vocab=None):
    done = subprocess.run(
        [BUILD / "tests/chat-driver", *([vocab] if vocab else [])],
        input="".join(json.dumps(job) + "\n" for job in jobs).encode(),
        capture_output=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    results = [json.loads(line) for line in done.stdout.split(b"\n")[:-1]]
    assert len(results) == len(jobs)
    return results


@functools.cache
def environment():
    jinja2, ext = need_module("jinja2"), need_module("jinja2.ext")

    class Generation(ext.Extension):
        tags = {"generation"}

        def parse(self, parser):
            next(parser.stream)
            body = parser.parse_statements(["name:endgeneration"], drop_needle=True)
            return jinja2.nodes.Scope(body)

    def tojson(x, ensure_ascii=False, indent=None, separators=None, sort_keys=False):
        layout = {"indent": indent, "separators": separators, "sort_keys": sort_keys}
        return json.dumps(x, ensure_ascii=ensure_ascii, **layout)

    def refuse(message):
        raise jinja2.TemplateError(message)

    # The optimizer hides some errors in expressions that are constant, as random ones often are.
    env = need_module("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[Generation, ext.loopcontrols],
        optimized=False,
    )
    env.filters["tojson"] = tojson
    env.globals |= {"raise_exception": refuse, "strftime_now": lambda f: datetime.now().strftime(f)}
    return env


@functools.lru_cache(4)
def compiled(source):
    return environment().from_string(source)


def jinja(source, variables):
    """What Jinja2 renders, or None if it raises anything."""
    environment()
    try:
        return compiled(source).render(variables)
    except Exception:
        return None


VARIABLES = {
    "s": " Héllo, wörld <b>\n'it' \"is\"\tß ",
    "w": "ab",
    "e": "",
    "n": 3,
    "m": -7,
    "f": 0.1,
    "t": True,
    "z": None,
    "l": [3, 1, 2, 1],
    "words": ["b", "A", "c", "a"],
    "d": {"b": 1, "a": [1.5, None, {}], "C": "x"},
    "people": [{"name": "Bo", "age": 31, "pet": {"kind": "cat"}}, {"name": "al", "age": 4}],
}

# Forms by the type that they give. A hole names the type that fills it, as a rule.
FORMS = {
    "S": """s ; w ; e ; 'a b' ; "," ; 'é\\n' ; <S> + <S> ; <X> ~ <X> ; <S> * <I> ; <S>[<I>:<I>] ;
        <S>[::<I>] ; <S>[<I>] ; <X>|string ; <X>|trim ; <X>|upper ; <X>|lower ; <X>|title ;
        <X>|capitalize ; <X>|tojson ; <X>|tojson(indent=n, sort_keys=<B>) ; <X>|tojson(<B>) ;
        <L>|join(<S>) ; <S>.strip(<S>) ; <S>.lstrip() ; <S>.rstrip(<S>) ; <S>.title() ;
        <S>.replace(<S>, <S>) ; <X>|replace(<S>, <X>, <I>) ; <S>|indent(<I>, <B>, <B>) ;
        <S>.center(<I>) ; <S>.zfill(<I>) ; <S>.removeprefix(<S>) ; <S>.join(<S>) ;
        <S>|reverse|join ; '%s=%4d' % (<X>, <I>) ; '{1}{0!r}'.format(<X>, <X>) ; (<X>|e)|tojson ;
        <S>|first""",
    "I": """n ; m ; 0 ; 1 ; 2 ; -1 ; <I> + <I> ; <I> - <I> ; <I> // <I> ; <I> % <I> ; - <I> ;
        <L>|length ; <X>|int ; <I>|abs ; <S>.find(<S>) ; <S>.rfind(<S>) ; <S>.count(<S>) ;
        <L>|sum""",
    "F": """f ; 2.5 ; 1e16 ; 1e-5 ; <I> / <I> ; <F> * <F> ; <F> - <I> ; <F> // <F> ; <F> % <I> ;
        <F>|round(2) ; <F>|round(1, 'ceil') ; <X>|float ; <I> * <I>""",
    "B": """t ; false ; not <X> ; <X> == <X> ; <I> < <F> <= <I> ; <S> > <S> ; <L> >= <L> ;
        <X> in <L> ; <S> not in <S> ; <X> in <D> ; <X> is defined ; <X> is not none ;
        <X> is string ; <X> is number ; <X> is mapping ; <X> is iterable ; <X> is sequence ;
        <X> is true ; <I> is odd ; <S> is lower ; <S>.startswith(<S>) ; <S>.endswith((<S>, <S>)) ;
        <S>.isalpha()""",
    "L": """l ; words ; [] ; [<X>, <X>] ; (<X>,) ; <L> + <L> ; <L>[<I>:] ; <L>[<I>:<I>:<I>] ;
        <X>|list ; <S>.split() ; <S>.split(<S>, <I>) ; <S>.rsplit(none, <I>) ;
        <S>.rsplit(<S>, <I>) ; <S>.splitlines(t) ; <S>.partition(<S>) ; <L>|sort ;
        <D>|dictsort ; <D>|items|list ; <D>.values()|list ; <L>|unique|list ; <L>|select|list ;
        <L>|reject('eq', <X>)|list ; <L>|map('string')|list ;
        people|selectattr('age', '>', <I>)|list ; range(<I>, <I>)|list ;
        people|map(attribute='pet.kind', default=<X>)|list ; <L>|batch(2, <X>)|list""",
    "D": "d ; {} ; people[0] ; {<S>: <X>, <I>: <X>} ; dict(<D>, a=<X>)",
    "X": """z ; gone ; x ; y ; <X> and <X> ; <X> or <X> ; <X> if <B> else <X> ; <X> if <X> ;
        <L>[<I>] ; <D>.a ; <D>[<S>] ; <D>.get(<S>) ; <X>|default(<X>, <B>) ; <L>|last ; <L>|max ;
        ns.v""",
    "T": """a ; {{ <X> }} ; {{ <S> }} ; <T><T> ; <T><T><T> ; [ set x = <X> ] ; [ set y = <S> ] ;
        [ set ns.v = <X> ] ; [ if <B> ]<T>[ elif <X> ]<T>[ else ]<T>[ endif ] ; {# c #} ;
        [ for x in <L> ]{{ loop.revindex }}<T>{{ loop.nextitem }}[ else ]<T>[ endfor ] ;
        [ for x, y in d|items if <B> ]<T>[ if loop.last ][ break ][ endif ]<T>[ endfor ] ;
        [ set y ]<T>[ endset ]{{ y }} ; [ filter upper ]<T>[ endfilter ] ; [ raw ] {{ [ endraw ] ;
        [ with x = <X> ]<T>[ endwith ] ; [ macro g(x, y=<I>) ]<T>[ endmacro ]{{ g(<X>) }}""",
}
FORMS = {kind: [form.strip() for form in text.split(";")] for kind, text in FORMS.items()}


def random_text(rng, kind, depth):
    if kind != "T" and rng.random() < (0.7 if kind == "X" else 0.03):
        kind = rng.choice("SIFBLD")
    form = rng.choice([f for f in FORMS[kind] if depth > 0 or "<" not in f])
    if kind == "T":
        form = with_spaces(rng, form)
    for hole in "SIFBLDXT":
        while f"<{hole}>" in form:
            inner = random_text(rng, hole, depth - rng.choice([1, 1, 2])).replace("<", "\0")
            bare = hole == "T" or rng.random() < 0.1
            form = form.replace(f"<{hole}>", inner if bare else f"({inner})", 1)
    return form.replace("\0", "<")


def with_spaces(rng, form):
    """Makes real tags of the brackets, with every kind of white space and sign around them."""
    spaces, signs = ["", "", " ", "\n", "\n\t ", " \n\n", "\r\n", "b "], ["", "", "-", "+"]
    for short, tag in ("[ ", "{%"), ("{# ", "{#"):
        form = form.replace(short, rng.choice(spaces) + tag + rng.choice(signs) + " ")
    for short, tag in (" ]", "%}"), (" #}", "#}"), (" }}", "}}"):
        sign = rng.choice(signs[:3] if tag == "}}" or "raw" in form else signs)
        form = form.replace(short, " " + sign + tag + rng.choice(spaces))
    return form


def random_templates(seed, count):
    rng = random.Random(seed)
    start = "{% set ns = namespace(v=1) %}"
    statements = [start + random_text(rng, "T", 4) + "{{ x }}{{ ns.v }}" for _ in range(count // 3)]
    values = [random_text(rng, rng.choice("SIFBLX"), 3) for _ in range(count - count // 3)]
    return statements + [start + "{% set r = " + value + " %}{{ r }}" for value in values]
