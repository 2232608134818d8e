"""`validate --tasks`: problems, files, grading and the paired interval."""

import csv
import json
import math
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import islice

import jsonschema
import numpy as np
import pyarrow.parquet
import pytest
from scipy import optimize, stats
from transformers import PreTrainedTokenizerFast

from mlaquant import InputError, quantize, validate
from mlaquant.eval.tasks import problems, scoring
from mlaquant.eval.tasks.files import read_problems
from mlaquant.eval.tasks.generated import arithmetic, json_requests
from mlaquant.eval.tasks.paired import paired_interval
from tests.helpers.oracles import whole_model
from tests.helpers.sessions import forbid_work, greedy, use_sessions
from tests.helpers.toys import editing_json, json_of

SMALL = {"samples": 1, "seq_len": 8}
NUMBERED = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
QUIZ = [
    ['Which is blue; the sky, or\nthe "sun"?', "A", "sky", "sky", "None", "B"],
    ["Où est Paris | Lyon?", "1", "2", "3", "4", "D"],
]


class Scripted:
    """A model that says what `speak` gives for a prompt's text, and then its end token."""

    draft_acceptance = None

    def __init__(self, folder, speak):
        self.tokenizer, self.speak = PreTrainedTokenizerFast.from_pretrained(folder), speak
        self.prompts, self.limits, self.said = [], [], []

    def generate(self, prompts, max_tokens, *, end_tokens, finished):
        answers = []
        for index, prompt in enumerate(map(self.tokenizer.decode, prompts)):
            answers.append([])
            for token in [*self.tokenizer.encode(self.speak(prompt)), *end_tokens][:max_tokens]:
                answers[-1].append(token)
                if finished(index, answers[-1]):
                    break
            self.prompts.append(prompt)
            self.limits.append(max_tokens)
            self.said.append(self.tokenizer.decode(answers[-1]))
        return answers


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_table(path, rows, separator=",", encoding="utf-8", newline="\n"):
    with path.open("w", encoding=encoding, newline=newline) as file:
        csv.writer(file, delimiter=separator, lineterminator="\n").writerows(rows)
    return path


def content(path):
    return [(problem.prompt, problem.kind, problem.answer) for problem in read_problems(path)]


@pytest.mark.parametrize("gained, lost, total", [(0, 0, 10), (1, 7, 21), (3, 0, 5), (12, 30, 200), (0, 1, 1000)])
def test_the_interval_ends_where_a_score_test_rejects(gained, lost, total):
    """The chances under each end come from a numerical fit, and Pearson's statistic is the score test."""
    counts = np.array([gained, lost, total - gained - lost])
    for end in paired_interval(gained, lost, total):

        def chances(loss, end=end):
            return np.array([loss + end, loss, 1 - 2 * loss - end])

        fit = optimize.minimize_scalar(
            lambda loss: -counts @ np.log(chances(loss)), bounds=(max(0, -end), (1 - end) / 2), options={"xatol": 1e-12}
        )
        assert stats.chisquare(counts, total * chances(fit.x)).statistic == pytest.approx(3.8415, abs=2e-3)


@pytest.mark.parametrize("total", [5, 20, 60])
def test_the_interval_covers_the_truth(total):
    outcomes = [
        (gained, lost, total - gained - lost) for gained in range(total + 1) for lost in range(total + 1 - gained)
    ]
    low, high = np.array([paired_interval(gained, lost, total) for gained, lost, _ in outcomes]).T
    coverage = [
        stats.multinomial.pmf(outcomes, total, [gain, loss, 1 - gain - loss])
        @ ((low <= gain - loss) & (gain - loss <= high))
        for gain in (0, 0.01, 0.05, 0.15)
        for loss in (0.01, 0.05, 0.1, 0.3)
    ]
    assert min(coverage) > 0.92 and np.mean(coverage) > 0.95 and low.min() == -1 and high.max() == 1


def solve(prompt):
    """An arithmetic problem's answer, from its words alone."""
    question = prompt.partition("\n")[0]
    numbers = [int(digits) for digits in re.findall(r"\d+", question)]
    if found := re.fullmatch(r"What is (.*)\?", question):
        return round(eval(found[1].replace("% of", "/ 100 *")), 6)
    if "boxes" in question:
        return math.prod(numbers[:2]) - numbers[2]
    return numbers[0] - numbers[1] + numbers[2] if "sells" in question else sum(numbers)


def test_generated_problems_are_right_varied_and_seeded():
    sums = list(islice(arithmetic(0), 500))
    assert all(solve(problem.prompt) == int(problem.answer) > 0 for problem in sums)
    for generate in (arithmetic, json_requests):
        first, again, other = ([x.prompt for x in islice(generate(seed), 200)] for seed in (0, 0, 1))
        assert first == again and len(set(first)) > 190 and len({*first} & {*other}) < 20


def test_generated_schemas_can_be_met_but_not_by_echoing_them():
    def example(name, part):
        sizes = [int(x) for x in re.findall(r"\{(\d)\}", part.get("pattern", "{0}{0}"))]
        return {
            "title": "x",
            "active": True,
            "status": part.get("enum", [0])[0],
            "code": f"{'Q' * sizes[0]}-{'7' * sizes[1]}",
            "tags": ["x"] * part.get("minItems", 0),
            "owner": dict.fromkeys(part.get("required", []), "x"),
        }.get(name, part.get("minimum"))

    for problem in islice(json_requests(0), 30):
        schema = json.loads(problem.prompt.rpartition("\n")[2])
        jsonschema.Draft202012Validator.check_schema(schema)
        right = {name: example(name, part) for name, part in schema["properties"].items()}
        replies = (right, schema, right | {"more": 1}, dict.fromkeys(right))
        assert [problem.kind.is_right(json.dumps(x), problem.answer) for x in replies] == [True, False, False, False]


@pytest.mark.parametrize(
    "kind, answer, right, wrong",
    [
        (
            "NUMBER",
            "1200",
            [" 1200.", ": **1,200** jars", " $1,200.00", " 40 * 30 = 1200", "\n\n1200\n7", " 1200 (40 * 30 = 120)"],
            ["", " 12000", " -1200", " 1200.5", " 1200 + 1 = 1201", " 7. Or 1200", " 1,2000"],
        ),
        (
            "WORKED",
            "-18",
            ["3 - 21 = -18", "So 9.\n**Answer:** -$18\nQuestion: 5?", "#### -18", r"\boxed{-18} in 3 days"],
            ["Answer: 18", "-18, so\nAnswer: 4", "20-18", "none"],
        ),
        (
            "CHOICE",
            "A",
            [" A", " (A) one", " **A.**", " The answer is A.", " A\nB", " I think the answer is: A"],
            [" B. A cat", " A cat sat", " Apple", "", " a"],
        ),
        ("TEXT", ["New York", "7"], ["new  york.", "**New York**\nIt is big.", "3 + 4 is 7.0"], ["York", "", "17"]),
        (
            "SCHEMA",
            NUMBERED,
            ['{"n": 1}', 'See [1]:\n```json\n{"n": 1}\n```\nDone {', 'Here: {"n": 1, "s": "```"} and more'],
            ['{"n": "1"}', '{"n": 1,}', '{"a": {"n": 1}', '{"n": 1, "x": NaN}', "[" * 5000, "", "7"],
        ),
        ("SCHEMA", {"type": "string"}, ['"a {b}"', '```json\n"x"\n```'], ["x", "{}"]),
    ],
)
def test_grading(kind, answer, right, wrong):
    kind = getattr(problems, kind)
    assert [reply for reply in right + wrong if kind.is_right(reply[: kind.end(reply)], answer)] == right


def test_every_form_of_mmlu_gives_the_same_problems(tmp_path):
    hub = [{"question": q, "subject": "x", "choices": choices, "answer": ord(a) - 65} for q, *choices, a in QUIZ]
    clean = content(write_lines(tmp_path / "hub.jsonl", hub))
    assert [answer for *_, answer in clean] == ["B", "D"]
    assert clean[1][0].startswith("Où est Paris | Lyon?\nA. 1\nB. 2\nC. 3\nD. 4\n")

    (tmp_path / "hub.JSON").write_text(json.dumps([*hub, {}], indent=1), "utf-16")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(hub), tmp_path / "hub.parquet")
    for name, write in (("json", json.dumps), ("pandas", repr)):
        rows = [[x["question"], write(x["choices"]), x["answer"]] for x in hub]
        write_table(tmp_path / f"{name}.csv", [["question", "choices", "answer"], *rows])
    write_table(tmp_path / "last.csv", [["question", "answer", *"ABCD"], *([q, a, *x] for q, *x, a in QUIZ)])
    write_table(tmp_path / "bare.tsv", QUIZ, "\t")
    for index, style in enumerate([(",", "utf-8", "\n"), (";", "utf-8-sig", "\r\n"), ("\t", "utf-16", "\r\n")]):
        rows = [[""] * 6, QUIZ[0], [], [*QUIZ[1][:5], " d "], [""] * 6]
        write_table(tmp_path / f"bare{index}.csv", rows, *style)
        write_table(tmp_path / f"named{index}.csv", [[" Question", *"abcd", "ANSWER"], *rows], *style)
    for path in tmp_path.iterdir():
        assert content(path) == clean, path.name


def test_gsm8k_answers_and_schemas(tmp_path):
    worked = [{"question": "How many?\r\nSay.", "answer": "2 * 600 = <<2*600=1200>>1200\r\n#### 1,200"}]
    ((prompt, kind, answer),) = content(write_lines(tmp_path / "gsm8k.jsonl", worked))
    assert prompt.startswith("How many?\nSay.\n") and "600" not in prompt and kind.is_right("Answer: 1200", answer)

    rows = [{"prompt": "2 + 2?", "answer": 4}, {"prompt": "Count.", "schema": NUMBERED}]
    table = [["prompt", "answer", "schema"], ["2 + 2?", 4, ""], ["Count.", "", json.dumps(NUMBERED)]]
    plain, shaped = content(write_lines(tmp_path / "own.jsonl", rows))
    assert [plain, shaped] == content(write_table(tmp_path / "own.csv", table))
    assert plain == ("2 + 2?", problems.TEXT, ["4"]) and shaped[2] == NUMBERED and '"required"' in shaped[0]


@pytest.mark.parametrize(
    "row, words",
    [
        ("text", "not an object"),
        ({"question": "q", "solution": "s"}, "no 'answer' or 'schema', only 'question', 'solution'"),
        ({"question": " ", "answer": "a"}, "no 'prompt' or 'question'"),
        ({"question": "q", "prompt": "p", "answer": "a"}, "both 'prompt' and 'question'"),
        ({"question": "q", "answer": "a", "Answer": "b"}, "'answer' twice"),
        ({"question": ["q"], "answer": "a"}, "in 'question'"),
        ({"question": "q", "answer": "#### many"}, "'many' after '####'"),
        ({"question": "q", "answer": "12"}, "though line 1 has"),
        ({"question": "q", "choices": ["x", "y"], "answer": 2}, "index from 0 to 1"),
        ({"question": "q", "choices": ["x", "y"], "answer": "C"}, "from A to B"),
        ({"question": "q", "choices": ["x", None], "answer": 0}, "None in 'choices'"),
        ({"question": "q", "choices": "['x' 'y']", "answer": 0}, "list of 2 to 26"),
        ({"question": "q", "A": "x", "B": "y", "answer": 1}, "from 0 or from 1"),
        ({"question": "q", "A": "x", "B": "y", "C": "", "D": "z", "answer": "A"}, "nothing for choice C"),
        ({"prompt": "p", "schema": "{"}, "not valid JSON"),
        ({"prompt": "p", "schema": {"type": "text"}}, "invalid schema: at $.type"),
        ({"prompt": "p", "schema": {"pattern": "("}}, "invalid schema: at $.pattern"),
        ({"prompt": "p", "schema": {"$ref": "#"}}, "without end"),
        ({"prompt": "p", "schema": {"items": {"$ref": "#/$defs/gone"}}}, "refers to '#/$defs/gone'"),
        ({"prompt": "\ud800", "schema": NUMBERED}, "half of a character"),
        ({"prompt": "x" * 512, "schema": NUMBERED}, "context of 512"),
    ],
)
def test_a_bad_record_is_named_before_any_work(toy, tmp_path, run, monkeypatch, row, words):
    forbid_work(monkeypatch)
    path = write_lines(tmp_path / "bad.jsonl", [{"question": "q", "answer": "#### 1"}, row])
    message = run("validate", toy(), "--reference", toy(), "--tasks", path, code=2).json["error"]
    assert f"{path}, line 2" in message and words in message


@pytest.mark.parametrize(
    "name, text, words",
    [
        ("a.csv", "q,1,2,3,4,A\n\nq, too,1,2,3,4,A\n", "line 3 has 7 cells"),
        ("a.csv", "q,1,2,3,4,A\nq,1,2,3,4,E\n", "line 2 has the answer 'E'"),
        ("a.csv", "My,own,quiz\nquestion,answer,note\nq,a,n\n", "line 2 has no 'prompt' or 'question', only 'My'"),
        ("a.csv", "question,answer\n", "has no problems"),
        ("a.jsonl", '{"question": "q", "answer": "a"}\n{', "line 2 is not valid JSON"),
        ("a.txt", "q a", "must end in one of"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name}.*{words}"):
        read_problems(tmp_path / name)


def test_references_stay_inside_the_schema(tmp_path):
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    local = {"$defs": {"n": NUMBERED}, "type": "array", "items": {"$ref": "#/$defs/n"}}
    ((_, kind, schema),) = content(write_lines(tmp_path / "local.jsonl", [{"prompt": "p", "schema": local}]))
    assert kind.is_right('[{"n": 1}]', schema) and not kind.is_right("[{}]", schema)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        remote = {"$ref": f"http://127.0.0.1:{server.server_port}/n.json"}
        try:
            for schema in (remote, {"items": {"$ref": "#/parts/n"}, "parts": {"n": {"items": remote}}}):
                with pytest.raises(InputError, match="Nothing is fetched"):
                    read_problems(write_lines(tmp_path / "remote.jsonl", [{"prompt": "p", "schema": schema}]))
        finally:
            server.shutdown()
    assert not asked


def test_scores_flips_and_the_record(toy, out, run, monkeypatch):
    def speaker(wrong):
        return Scripted(toy(), lambda prompt: f" {solve(prompt) + wrong(solve(prompt)):g}.\nAnd so on")

    reference, checkpoint = speaker(lambda x: x % 5 == 0), speaker(lambda x: x % 3 != 0)
    use_sessions(monkeypatch, reference, checkpoint)
    monkeypatch.setattr(scoring, "PROMPTS_A_CALL", 16)
    quantize(toy(), out)
    done = run("validate", out, "--reference", toy(), "--samples", 1, "--tasks", "Arithmetic", "--task-samples", 50)

    (report,), answers = done.json["tasks"], np.array([solve(prompt) for prompt in reference.prompts])
    expected, got = answers % 5 != 0, answers % 3 == 0
    lost, gained = int((expected & ~got).sum()), int((got & ~expected).sum())
    assert (report["samples"], report["reference_score"], report["score"]) == (50, expected.mean(), got.mean())
    assert (report["lost"], report["gained"], report["cut_off"]) == (lost, gained, 0) and lost > gained > 0
    assert report["difference"] == pytest.approx(got.mean() - expected.mean())
    assert (report["difference_low"], report["difference_high"]) == paired_interval(gained, lost, 50)
    assert re.search(rf"arithmetic +50 +{expected.mean():.1%} +{got.mean():.1%} .* {lost} +{gained}  worse", done.err)
    assert all(said.endswith(".\n") for said in checkpoint.said) and reference.prompts[0].endswith("\nThe answer is")
    flip = report["flips"][0]
    assert flip["reference_reply" if flip["lost"] else "reply"] == f" {solve(flip['prompt']):g}.\n"
    assert json_of(out / "mlaquant.json")["validations"][0]["result"]["tasks"] == [report | {"flips": []}]


def test_names_files_and_samples(toy, tmp_path, run, monkeypatch):
    def chosen(*flags):
        done = run("validate", toy(), "--reference", toy(), "--samples", 1, "--seq-len", 8, *flags)
        return {task["name"]: task["samples"] for task in done.json["tasks"]}

    use_sessions(monkeypatch, model := Scripted(toy(), lambda _: "x"), Scripted(toy(), lambda _: "x"))
    rows = [{"prompt": str(index), "answer": "x"} for index in range(100)]
    (tmp_path / "more").mkdir()
    first, second = write_lines(tmp_path / "a,b.jsonl", rows), write_lines(tmp_path / "more/a,b.jsonl", rows[:2])
    assert chosen("--tasks", first, "--tasks", second, "--task-samples", 9) == {"a,b.jsonl": 9, "a,b.jsonl (2)": 2}
    assert max(map(int, model.prompts)) > 50
    assert chosen("--tasks") == {"arithmetic": 200, "json": 200}
    assert chosen("--tasks", "json, arithmetic", "--tasks", "json", "--task-samples", 2) == {"json": 2, "arithmetic": 2}
    assert "'arithmetic'?" in run("validate", toy(), "--reference", toy(), "--tasks", "aritmetic", code=2).json["error"]


def test_chat_templates_thoughts_and_limits(source, tmp_path, monkeypatch):
    with editing_json(source / "tokenizer_config.json") as settings:
        settings["chat_template"] = (
            "{{ strftime_now('%Y') }}<u>{{ messages[0].content }}{% if add_generation_prompt %}<a>{% endif %}"
            "{% if enable_thinking is not false or 'Pick' in messages[0].content %}<think>{% endif %}"
        )
    replies = {"Pick": " B. y", "Name": "<think>Lyon\n</think>\nParis", "Muse": "<think>Paris", "Long": "Paris" * 9}
    model = Scripted(source, lambda prompt: replies[prompt[7:11]])
    use_sessions(monkeypatch, model, Scripted(source, lambda _: ""))
    rows = [{"question": "Pick", "choices": ["x", "y"], "answer": 1}]
    rows += [{"question": question, "answer": "Paris"} for question in ("Name", "Muse", "Long" + "." * 490)]
    result = validate(source, source, tasks=write_lines(tmp_path / "own.jsonl", rows), **SMALL)

    assert model.prompts[0].endswith("<a><think></think>\n\nAnswer:") and model.prompts[1] == "2025<u>Name<a>"
    assert model.limits == [12, 256, 256, 512 - 504]
    (report,) = result.tasks
    assert [flip.place for flip in report.flips] == ["line 1", "line 2"] and report.reference_cut_off == 1
    assert any("--task-max-tokens" in warning for warning in result.warnings)


def test_through_the_runtime(toy, out, tmp_path):
    """The answers are what transformers has the reference say, so only the checkpoint can get one wrong."""
    model, tokenizer, rows = whole_model(toy()), PreTrainedTokenizerFast.from_pretrained(toy()), []
    for prompt in (letter * (1 + ord(letter) % 5) for letter in "abcdefghijklmnopqrstuvwxyzABCDEF"):
        tokens = greedy(model, tokenizer.encode(prompt), 3)
        if re.search("[^ .!*`\"'0-9]", answer := tokenizer.decode(tokens)) and 0 not in tokens and "\n" not in answer:
            rows.append({"prompt": prompt, "answer": answer})
    quantize(toy(), out, scope="all")
    path = write_lines(tmp_path / "own.jsonl", rows)
    (report,) = validate(out, toy(), tasks=[path], task_max_tokens=3, batch_size=3, **SMALL).tasks
    assert report.samples > 3 and report.reference_score == 1 and 0 < report.score < 1 and not report.gained
