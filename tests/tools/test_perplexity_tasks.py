"""HellaSwag, Winogrande and multiple choice, against numpy and against llama-perplexity."""

import csv
import gzip
import io
import json
import random
import re
import struct

import numpy as np
import pytest
from checkpoint import Checkpoint
from conftest import quern
from test_perplexity import EXACT, figures, llama_perplexity, refusal, run

KINDS = ["hellaswag", "winogrande", "multiple-choice"]
WORDS = "the mill, grinds thin grain in a dry barn é".split()


def make_tasks(kind, count):
    """Each is a question, its answers and the number of the right one."""
    rng = random.Random(count)

    def phrase(least, most):
        return " ".join(rng.choices(WORDS, k=rng.randint(least, most)))

    def task():
        if kind == "winogrande":
            ending = rng.choice([".", f" {phrase(1, 3)}."])
            options = rng.sample(["I", "we", "you", "Tom", "Tim", "millers"], 2)
            return f"{phrase(1, 6)} _{ending}", options, rng.randrange(2)
        n = 4 if kind == "hellaswag" else rng.randint(2, 7)
        answers = [f"{word} {phrase(0, 4)}".strip() for word in rng.sample(WORDS, n)]
        return phrase(1, 9), [answer + "." for answer in answers], rng.randrange(n)

    return [task() for _ in range(count)]


def encode(kind, tasks, **dialect):
    if kind == "hellaswag":
        return "".join("\n".join([q, str(right), *a, ""]) for q, a, right in tasks).encode()
    if kind == "winogrande":
        text = io.StringIO()
        rows = [[i, q, *a, right + 1] for i, (q, a, right) in enumerate(tasks)]
        csv.writer(text, lineterminator="\n", **dialect).writerows(rows)
        return text.getvalue().encode()

    def numbers(*values):
        return struct.pack(f"<{len(values)}I", *values)

    def string(text):
        return numbers(len(text.encode())) + text.encode()

    offsets, body = [], b""
    for question, answers, right in tasks:
        offsets.append(4 + 4 * len(tasks) + len(body))
        body += string(question) + numbers(len(answers)) + b"".join(map(string, answers))
        body += numbers(*(i == right for i in range(len(answers))), 1) + string("x") + numbers(1)
    return numbers(len(tasks), *offsets) + body


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    quern("convert", Checkpoint().save(folder / "model"), "-o", folder / "model.gguf")
    return folder / "model.gguf"


def scored(model, kind, data, *flags):
    (found,) = figures(model, f"--{kind}", "-f", "-", *EXACT, *flags, stdin=data)
    return found


def expected_scores(checkpoint, path, kind, question, answers):
    def tokens(text):
        return json.loads(quern("tokenize", "-m", path, "--ids", stdin=text.encode()).stdout)

    def logprobs(ids):
        x = checkpoint.logits(np.array(ids))
        return x - np.log(np.exp(x).sum(-1, keepdims=True))

    before, _, after = question.partition("_") if "_" in question else (question + " ", "", "")
    texts = [tokens(before + answer + after) for answer in answers]
    shared = next(i for i, ids in enumerate(zip(*texts, strict=False)) if len(set(ids)) > 1)
    for i, ids in enumerate(texts):
        x, first, end = logprobs(ids), shared, len(ids)
        if kind == "winogrande":
            if min(map(len, texts)) - shared > 3:
                first = len(tokens(before + answers[i]))
            elif i:
                x[first - 1] = logprobs(texts[0])[-1]
            end -= end - first > 1
        yield np.mean([x[k - 1, ids[k]] for k in range(first, end)])


@pytest.mark.parametrize("kind", KINDS)
def test_scores_are_those_of_each_answer_alone(kind, tmp_path):
    checkpoint, tasks = Checkpoint(), make_tasks(kind, 10)
    path = checkpoint.save(tmp_path / "model")
    found = scored(path, kind, encode(kind, tasks))
    assert sorted(task["index"] for task in found["tasks"]) == list(range(10))
    for task in found["tasks"]:
        question, answers, right = tasks[task["index"]]
        expected = list(expected_scores(checkpoint, path, kind, question, answers))
        assert task["logprobs"] == pytest.approx(expected, rel=1e-3)
        assert (task["choice"], task["correct"]) == (np.argmax(expected), task["choice"] == right)
    assert found["accuracy"] == np.mean([task["correct"] for task in found["tasks"]])


@pytest.mark.parametrize("kind", KINDS)
def test_scores_do_not_depend_on_how_tasks_are_batched(model, kind):
    data = encode(kind, make_tasks(kind, 40))
    expected = scored(model, kind, data)
    for flags in [["-np", 1], ["-c", 3, "-b", 5], ["-np", 200, "-t", 2, "-ub", 9], ["-c", 200]]:
        assert scored(model, kind, data, *flags) == expected


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
def test_windows_and_recurrent_states_are_shared_too(family, tmp_path):
    """Only the first answer goes on in the question's own sequence."""
    kind, path = "multiple-choice", Checkpoint(family).save(tmp_path)
    tasks = [(question * 5, *rest) for question, *rest in make_tasks(kind, 12)]
    backwards = [(question, answers[::-1], right) for question, answers, right in tasks]
    found = scored(path, kind, encode(kind, tasks))["tasks"]
    alone = scored(path, kind, encode(kind, backwards), "-np", 1)["tasks"]
    assert [task["logprobs"] for task in found] == [task["logprobs"][::-1] for task in alone]


def test_hellaswag_draws_as_the_standard_generator_does(model):
    """numpy's is MT19937 too. 700 draws pass the end of its first 624 words."""
    words = np.random.RandomState(1).randint(0, 1 << 32, 700, dtype=np.uint32).tolist()
    left = list(range(1000))
    expected = [left.pop(word * len(left) >> 32) for word in words]
    data = b"q\n0\na\nb\nc\nd\n" * 1000
    for flags, count in [([], 400), (["--hellaswag-tasks", 700], 700)]:
        drawn = scored(model, "hellaswag", data, *flags)["tasks"]
        assert [task["index"] for task in drawn] == expected[:count]


@pytest.mark.parametrize("kind", KINDS[:2])
def test_files_as_people_save_them(model, kind):
    tasks = make_tasks(kind, 6)
    data = encode(kind, tasks)
    variants = [data[:-1], data + b"\n \n", b"\xef\xbb\xbf" + data, gzip.compress(data)]
    variants += [data.replace(b"\n", b"\r\n"), data.replace(b"\n", b"\r")]
    if kind == "winogrande":
        variants += [encode(kind, tasks, quoting=csv.QUOTE_ALL), data + b",,,,\n"]
        variants += [b"id,sentence,option_1,option_2,answer\n" + data]
    expected = scored(model, kind, data)
    assert expected["n_tasks"] == 6
    for variant in variants:
        assert scored(model, kind, variant) == expected
    assert "UTF-16" in refusal(model, f"--{kind}", "-f", "-", stdin=data.decode().encode("utf-16"))


def test_quotes_within_a_field_are_text(model):
    quoted = scored(model, "winogrande", b'0,"He said ""go, Tim"" to _ in the barn.",us,them,1')
    assert quoted == scored(model, "winogrande", b'0,He said "go, Tim" to _ in the barn.,us,them,1')


def test_answers_that_leave_little_to_score(model):
    tasks = [("the", ["mill", "mill"], 0), ("the", ["mill", "mills"], 1), ("a", ["b"], 0)]
    tasks += [("the", [f"mill {i}" for i in range(100)], 0)]
    same, _, lone, many = scored(model, KINDS[2], encode(KINDS[2], tasks))["tasks"]
    assert same["logprobs"][0] == same["logprobs"][1] and same["choice"] == 0
    assert lone["correct"] and len(set(many["logprobs"])) == 100
    rows = b"0,_ grinds.,Tom,we,1\n1,so _,millers,bakers,2\n2,_.,a,b,1\n3,so _.,a,a,1\n"
    found = scored(model, "winogrande", rows)["tasks"]
    assert len(found) == 4 and all(x < 0 for task in found for x in task["logprobs"])


@pytest.mark.parametrize(
    ("kind", "data", "cause"),
    [
        *((kind, b"", "has no tasks") for kind in KINDS),
        ("hellaswag", b'{"ctx": "a"}\n' * 6, "line 2: is not a label"),
        ("hellaswag", b"q\n4\na\nb\nc\nd\n", "line 2: is not a label"),
        ("hellaswag", b"q\n0\na\nb\nc\nd\nq\n1\na\n", "line 7 has 1 of its 4"),
        ("hellaswag", b"q\n0\na\nb\nc\nd\n" * (2**18 + 1), "limit of 262144 tasks"),
        ("hellaswag", b"q" * 2**20 + b"\n0\na\nb\nc\nd\n", "limit of 1048576 bytes"),
        ("winogrande", b"0;a _ b;c;d;1\n", "line 1: has 1 of 5 fields"),
        ("winogrande", b"0,a _ b,c,d,1\n1,a b,c,d,1\n", "line 2: the sentence has no _"),
        ("winogrande", b"0,a _ b,c,d,\n", "line 1: the answer is not 1 or 2"),
        ("winogrande", b'0,"a _ b,c,d,1\n1,a _ b,c,d,1\n', "line 1: a quote is not closed"),
        ("winogrande", b"0,_,c,d,1\n", "task 1: too short"),
        ("multiple-choice", b"What is a mill?\n", "the limit is 262144"),
        ("multiple-choice", encode(KINDS[2], [("q", ["a", ""], 0)]), "an answer is empty"),
        ("multiple-choice", encode(KINDS[2], [("q", ["a"] * 101, 0)]), "has 101 answers"),
        ("multiple-choice", encode(KINDS[2], [("q", ["a", "b"], 0)] * 2)[:-1], "end of task 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_refused_with_the_cause(model, kind, data, cause):
    assert cause in refusal(model, f"--{kind}", "-bf", "-", stdin=data)


@pytest.mark.parametrize("kind", KINDS)
def test_several_models_get_a_table_whatever_fails(model, kind, tmp_path):
    broken = Checkpoint()
    broken.tensors["model.norm.weight"][0] = np.nan
    path = tmp_path / "some.tasks"
    path.write_bytes(encode(kind, make_tasks(kind, 5)))
    models = ["missing", model, broken.save(tmp_path / "broken"), model]
    done = run(*models, f"--{kind}", "-f", path, *EXACT, status=1)
    assert b"missing: No such" in done.stderr and b"broken: its logits are not" in done.stderr
    header, _, first, second = done.stdout.decode().splitlines()
    accuracy = scored(model, kind, path.read_bytes())["accuracy"]
    assert first == second and f" {100 * accuracy:.2f}% ± " in first and len(header) == len(first)


def test_a_task_beyond_the_model_s_positions_is_refused(tmp_path):
    gpt2, data = Checkpoint("gpt2").save(tmp_path), b"x" * 300 + b"\n0\na\nb\nc\nd\n"
    assert "only 256 positions" in refusal(gpt2, "--hellaswag", "-f", "-", stdin=data)


@pytest.mark.parametrize("count", [101, 120])
@pytest.mark.parametrize("kind", KINDS)
def test_llama_perplexity_gives_the_same_lines(model, kind, count, tmp_path):
    def numbers(text):
        lines = re.findall(r"(?m)^\d+\t.*|Final .*|Random .*|task\t.*", text)
        shapes = [re.sub(r" *-?[\d.]+", "#", line) for line in lines]
        return shapes, [float(x) for x in re.findall(r"-?[\d.]+", " ".join(lines))]

    # It overlooks Winogrande's last row, unless an empty line follows.
    whole = kind == "winogrande" and count == 120
    path = tmp_path / "many.tasks"
    path.write_bytes(encode(kind, make_tasks(kind, 120)) + b"\n" * whole)
    flags = ["-m", model, f"--{kind}", f"--{kind}-tasks", count, "-np", 8, *EXACT]
    flags += ["-bf" if kind == "multiple-choice" else "-f", path]
    last = rf"(?m)^{count}\t.*\]\n|Final Wino.*\n|Random chance.*\n"
    shapes, theirs = numbers(llama_perplexity(*flags, "-fa", "off", last=last))
    ours = numbers(run(*flags).stdout.decode())
    assert len(shapes) >= count and ours == (shapes, pytest.approx(theirs, rel=1e-4, abs=2e-4))
