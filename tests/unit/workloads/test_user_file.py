import csv
import datetime
import io
import json
from contextlib import suppress

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from execubench.errors import ExecubenchError
from execubench.workloads import user_file
from execubench.workloads.offline import grade_file
from execubench.workloads.user_file import grade_reply, read_questions
from execubench.workloads.verdicts import Unscored
from tests.support.quality import converse, grade, plan, totals

CLEAN = 'prompt,answer\n"Say ""café"",\nonce",café\nA dozen hundreds less 2400?,-1200\n'
OBJECTS = [
    {"prompt": 'Say "café",\nonce', "answer": "café"},
    {"prompt": "A dozen hundreds less 2400?", "answer": -1200},
]


def with_delimiter(delimiter):
    return CLEAN.replace("t,a", f"t{delimiter}a").replace('",c', f'"{delimiter}c').replace("?,", f"?{delimiter}")


SAVED = {
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "crlf.CSV": CLEAN.replace("\n", "\r\n"),
    "unicode text.txt": with_delimiter("\t").encode("utf-16"),
    "semicolons.csv": with_delimiter(";"),
    "sep.csv": "sep=;\n" + with_delimiter(";"),
    "title.csv": 'My 5" quiz,\n,\n' + CLEAN,
    "empty rows.csv": CLEAN.replace("café\n", "café\n,\n\n") + " , \n",
    "names.csv": CLEAN.replace("prompt,answer", " Question , Expected Output,"),
    "joined.csv": CLEAN.replace("café\n", "café\nprompt,answer\n"),
    "point.csv": CLEAN.replace("-1200", "-1200.0"),
    "exponent.csv": CLEAN.replace("-1200", "-1.2E+03"),
    "full width.csv": CLEAN.replace("-1200", "\uff0d\uff11\uff12\uff10\uff10\uff0e\uff10"),
    "groups.csv": CLEAN.replace("-1200", '"\N{MINUS SIGN}1,200"'),
    "index.csv": ',prompt,answer\n0,"Say ""café"",\nonce",café\n1,A dozen hundreds less 2400?,-1200\n',
    "lines.jsonl": "\r\n\r\n".join(map(json.dumps, OBJECTS)).encode("utf-8-sig"),
    "array.json": json.dumps(OBJECTS, indent=2).replace("prompt", "INPUT"),
}


def save(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize("name", SAVED)
def test_the_same_content_gives_the_same_job(tmp_path, name):
    assert plan(save(tmp_path, name, SAVED[name])) == plan(save(tmp_path, "clean.csv", CLEAN))


def test_other_content_is_another_cell(tmp_path):
    [one], [other] = (plan(save(tmp_path, "a.csv", text)).buckets for text in (CLEAN, CLEAN.replace("1200", "1201")))
    assert one.name != other.name
    assert one.dataset.sha256 != other.dataset.sha256


def test_a_job_holds_no_path_and_needs_no_file(tmp_path):
    path = save(tmp_path, "Secret_Quiz.csv", "id,system,prompt,answers\nx,Be brief.,Capital?,Rome|Roma\ny,,Six?,6\n")
    spec = plan(path)
    path.unlink()
    assert "secret" not in spec.model_dump_json().lower()
    assert tmp_path.name not in spec.model_dump_json()
    replies = {"x": ["It is Roma."], "y": [None]}
    roles = [[message["role"] for message in each.exchanges[0].messages] for each in converse(spec, replies)]
    assert roles == [["system", "user"], ["user"]]
    verdicts = grade(spec, replies)
    assert [(name, totals(verdicts, name)) for name in verdicts[0].scores] == [
        ("contains", (1, 2)),
        ("exact", (0, 2)),
        ("numeric", (0, 1)),
    ]


@pytest.mark.parametrize(
    "text",
    [
        'prompt,answers\nQ,"[""a"", 2]"',
        "prompt,answers\nQ,\"['a', '2']\"",
        "prompt,answers\nQ,a | 2",
        "prompt,answer,Answer 2,answer3\nQ,a,2,",
        '{"prompt": "Q", "answer": ["a", 2.0, "a"]}',
    ],
)
def test_several_accepted_answers(tmp_path, text):
    assert read_questions(save(tmp_path, "a.txt", text))[0].answers == ["a", "2"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CLEAN.replace("Say", "S\0ay"), "NUL bytes"),
        ("a.xlsx", b"PK", "is not a workbook that can be read"),
        ("a.ods", b"PK", "Save it as .xlsx"),
        ("a.csv", "", "no header row"),
        ("a.csv", "prompt,notes\nQ,A", "no header row.*'answer'"),
        ("a.csv", "prompt,answer\n", "has 0 rows"),
        ("a.csv", "prompt,answer\nOne, two?,3", ":2: this row has more cells"),
        ("a.csv", 'prompt,answer\nQ,A\n"Q,A\nQ,A', ":3: the quotes of this row do not pair up"),
        ("a.csv", CLEAN + "Q,\n", ":5: the answer is empty"),
        ("a.csv", "id,prompt,answer\n1,Q,A\n1.0,R,B", ":3: the id '1' was used before"),
        ("a.csv", "prompt,Prompt,answer\nQ,R,A", "two fields are named 'prompt'"),
        ("a.csv", "instruction,input,output\nQ,R,A", "input and instruction could each be the prompt"),
        ("a.csv", "prompt;answer\nQ;1,234", ":2: the answer 1,234 can be read as more than one number"),
        ("a.csv", "prompt;answer\nQ;1.200", ":2: the answer 1.200 can be read as more than one number"),
        ("a.csv", "prompt,answer,notes\nQ,A,x\nHello, who?,A", ":3: a ',' in this row may belong to its text"),
        ("a.csv", "prompt,answer,system\nTwelve hundred?,1,200", ":2: a ',' in this row"),
        ("a.csv", "prompt,answer,answer 2\nHalf of 1,200 is?,600", ":2: a ',' in this row"),
        ("a.csv", "prompt,answer\nQ,Rome|Roma", "Name the column 'answers'"),
        ("a.jsonl", '{"prompt": "Q", "answer": "A", "answer": "B"}', "two fields are named 'answer'"),
        ("a.csv", "prompt,answer\nQ,(5)", "more than one number"),
        ("a.csv", "prompt,answer\nQ,\"['a', 'b']\"", "may be one answer or several"),
        ("a.jsonl", '{"prompt": "Q", "reply": "A"}', "has the fields prompt, reply"),
        ("a.jsonl", '{"prompt": "Q", "answer": NaN}', ":1: the answer is empty"),
        ("a.jsonl", '{"prompt": [{"role": "user"}], "answer": "A"}', "the prompt must be text"),
        ("a.jsonl", '{"prompt": "\\ud83d", "answer": "A"}', "half of a Unicode character"),
        ("a.jsonl", '{"prompt": "Q", "answer": "A"}\n"text"', ":2: this is not a JSON object"),
        pytest.param("a.jsonl", '{"prompt":' * 100_000, "nests too deep", id="deep"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(ExecubenchError, match=message):
        plan(save(tmp_path, name, content))


@pytest.mark.parametrize(("limit", "message"), [("MAX_FILE_BYTES", "over the limit"), ("MAX_ROWS", "from 1 to 1,")])
def test_size_limits(tmp_path, monkeypatch, limit, message):
    monkeypatch.setattr(user_file, limit, 1)
    with pytest.raises(ExecubenchError, match=message):
        read_questions(save(tmp_path, "a.csv", CLEAN))


def test_a_very_long_cell_is_read(tmp_path):
    assert len(read_questions(save(tmp_path, "a.csv", f"prompt,answer\n{'x' * 500_000},A"))[0].prompt) == 500_000


CELL = st.text("ab é,;\t|\"'\n\u2028").map("<{}>".format)


@given(
    st.lists(st.tuples(CELL, CELL), min_size=1, max_size=4), st.sampled_from(",;\t|"), st.sampled_from(["\n", "\r\n"])
)
def test_any_text_survives_csv_and_json(tmp_path_factory, rows, delimiter, line_end):
    table = io.StringIO()
    folder = tmp_path_factory.mktemp("rows")
    csv.writer(table, delimiter=delimiter, lineterminator=line_end).writerows([("prompt", "answer"), *rows])
    lines = line_end.join(json.dumps({"prompt": p, "answer": a}, ensure_ascii=False) for p, a in rows)
    for path in (save(folder, "a.csv", table.getvalue()), save(folder, "a.jsonl", lines)):
        assert [(each.prompt, *each.answers) for each in read_questions(path)] == rows


@given(st.sampled_from(["", "prompt,answers\n", '{"prompt": "Q", "answers": ']), st.text('[]{}",:|\n\\ a1.-e+\0'))
def test_any_file_is_read_whole_or_refused_in_words(tmp_path_factory, start, rest):
    with suppress(ExecubenchError):
        questions = read_questions(save(tmp_path_factory.mktemp("noise"), "a.txt", start + rest))
        assert all(each.id and each.prompt and each.answers and all(each.answers) for each in questions)


@pytest.mark.parametrize(
    ("reply", "answer", "contains", "exact", "numeric"),
    [
        ("**paris.**", "Paris", True, True, None),
        ("It is Paris, of course.", "Paris", True, False, None),
        ("A Parisian.", "Paris", False, False, None),
        ("<think>Paris?</think>Rome", "Paris", False, False, None),
        ("यह कमी है।", "कम", False, False, None),
        ("यह कम।", "कम", True, False, None),
        ("I don't know", "No", False, False, None),
        ("It is a cat.", "A", False, False, None),
        ("The answer is (A).", "A", True, False, None),
        ("首都是北京。", "北京", True, False, None),
        ("cafe\u0301", "café", True, True, None),
        ("150 people", "15%", False, False, None),
        ("2.15%", "15%", False, False, None),
        ("Agent 7", "007", False, False, None),
        ("", "?", False, False, None),
        ("1,200.00", "1200", True, True, True),
        ("It lost money: -$5.", "-5", True, False, True),
        ("-$5", "5", False, False, False),
        ("\N{EN DASH}€5", "-5", True, True, True),
        ("From 3-$5", "5", True, False, True),
        (".5", "0.5", True, True, True),
        (".5", "5", False, False, False),
        ("It ends.5 are left", "0.5", False, False, False),
        ("1/2", "2", False, False, False),
        ("It is \\frac{1}{2}", "0.5", True, False, True),
        ("2½ cups", "2.5", True, False, True),
        ("2 1/2", "2", False, False, False),
        ("0.75", "3/4", True, True, True),
        ("Python 3.1", "3.10", False, False, True),
        ("Python 3.10.", "3.10", True, False, True),
        ("-3.10", "3.10", False, False, False),
        ("5 plus 1 is 6", "5", True, False, False),
        ("It is \N{MINUS SIGN}5.", "-5", True, False, True),
        ("-5, 15, 5.5, 0.5 or 5,000", "5", False, False, False),
    ],
)
def test_scores(reply, answer, contains, exact, numeric):
    scores = grade_reply(reply, [answer]).scores.values()
    assert [None if isinstance(each, Unscored) else each.hits for each in scores] == [contains, exact, numeric]


def test_a_fraction_and_a_signed_amount_are_read_whole():
    assert not grade_reply("1/2", ["2"]).scores["contains"].hits
    assert grade_reply("-$5", ["-5"]).scores["numeric"].hits


@pytest.mark.parametrize(
    ("text", "answers"),
    [
        ("prompt, answer, notes\nQ, A, easy\nR, B,", ["A", "B"]),
        ('prompt,answer,notes\n"Hello, who?",A,"easy, really"\nR,"1",200 words', ["A", "1"]),
        ("prompt,answer,points\nOne?,1,100\nTwo?,2,200", ["1", "2"]),
        ('id, prompt, answer, notes\n1,"Q, R", A, x\n2, Q, B, y', ["A", "B"]),
        ("prompt,answer,notes\nQ,A, padded \nR,B,x", ["A", "B"]),
        ("prompt;answer\nPi?;3.142\nHalf?;0.5", ["3.142", "0.5"]),
        ("prompt,answer\nQ,P(A|B)", ["P(A|B)"]),
    ],
)
def test_what_only_looks_unclear_is_read(tmp_path, text, answers):
    assert [each.answers[0] for each in read_questions(save(tmp_path, "a.csv", text))] == answers


def test_the_cases(cases):
    folder = cases / "questions"
    messages = {
        "thousands-dot.csv": "more than one number",
        "unquoted-comma-notes.csv": r"\.csv:2: ",
        "unquoted-comma-system.csv": r"\.csv:2: ",
        "bar-in-answer.csv": "'answers'",
        "dupkey.jsonl": "two fields",
    }
    for name, message in messages.items():
        with pytest.raises(ExecubenchError, match=message):
            read_questions(folder / name)
    assert [each.answers for each in read_questions(folder / "version.csv")] == [["3.10"], ["1.0"]]


def workbook(folder, rows, formats=(), change=lambda book: None):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for place, number_format in formats:
        book.active[place].number_format = number_format
    change(book)
    book.save(folder / "Quiz.XLSX")
    return folder / "Quiz.XLSX"


def test_a_workbook_gives_the_same_job_as_its_csv(tmp_path):
    rows = [
        ["My quiz"],
        [],
        [" Question", "Answer"],
        [OBJECTS[0]["prompt"], "café ", None, "an aside"],
        [],
        [*OBJECTS[1].values()],
    ]
    path = workbook(tmp_path, rows, change=lambda book: book.create_sheet("Notes", 0).append(["Read me"]))
    assert plan(path) == plan(save(tmp_path, "clean.csv", CLEAN))


def test_a_workbooks_cells_are_read_as_excel_shows_them(tmp_path):
    values = [3.1, 7, 0.15, 0.1 + 0.2, True, datetime.date(2024, 3, 1)]
    formats = [("B2", "0.00"), ("B3", "000"), ("B4", "0%"), ("B7", "yyyy-mm-dd")]
    path = workbook(tmp_path, [["prompt", "answer"], *(["Q", each] for each in values)], formats)
    assert [each.answers[0] for each in read_questions(path)] == ["3.10", "007", "15%", "0.3", "TRUE", "2024-03-01"]


@pytest.mark.parametrize(
    ("answer", "change", "message"),
    [
        (datetime.date(2024, 1, 2), lambda book: None, ":2: Excel holds a cell as a date"),
        ("#DIV/0!", lambda book: None, ":2: a formula has the error"),
        ("A", lambda book: book.copy_worksheet(book.active), "Hide all but one"),
    ],
)
def test_an_unclear_workbook_is_refused(tmp_path, answer, change, message):
    with pytest.raises(ExecubenchError, match=message):
        read_questions(workbook(tmp_path, [["prompt", "answer"], ["Q", answer]], [("B2", "d-mmm")], change))


def test_a_category_has_scores_of_its_own_and_grade_takes_the_file(tmp_path):
    path = save(tmp_path, "a.csv", "prompt,answer,Category\nQ,Rome,Places\nR,4,sums\nS,Oslo,places \nT,x,")
    verdicts = grade(plan(path), {"1": ["Rome"], "2": ["4"], "3": ["Bergen"], "4": ["x"]})
    assert [each.scores["contains:Places"].hits for each in verdicts if "contains:Places" in each.scores] == [1, 0]
    (graded,) = grade_file(str(path), save(tmp_path, "replies.jsonl", '{"id": 2, "response": "It is 4."}'), None)
    assert graded["verdict"] == {"contains": True, "exact": False, "numeric": True}
    assert graded["extra"] == {"category": "sums"}
