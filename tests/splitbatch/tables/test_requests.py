"""Templates and job-wide fields."""

import json
import math
import re
from decimal import Decimal

import pyarrow as pa
import pytest

from protocol.errors import UsageError
from splitbatch._cli.job_options import _job_options
from tests.splitbatch.tables.samples import as_csv, as_jsonl, as_parquet, prompts, requests

RECORD = {"text": "<é>", "First Name": "Al", "range": "1-2", "items": "x", "tags": ["a", "é"]}
RECORD |= {"n": 3, "gap": None, "evil": "{{ 7 * 7 }}"}


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("{{ text }}, {{ n }}, {{ tags }}{{ gap }}\n", "<é>, 3, ['a', 'é']"),
        ("{{ row['First Name'] }} {{ first_name }} {{ row.text }}", "Al Al <é>"),
        ("{{ range }} {{ row.items }} {{ evil }}", "1-2 x {{ 7 * 7 }}"),
        ("{{ gap | upper }}{{ tags | tojson }} {{ n + 1 }}", '["a", "é"] 4'),
        ("{{ row.text.upper() }}{{ row.get('absent', 1) }}{{ row.n.real }}", "<É>13"),
        ("{% for i in range(n) %}{{ i }}{% endfor %}", "012"),
        ("{% for name, cell in row.items() if cell == 3 %}{{ name }}{% endfor %}", "n"),
        ("{{ row.get('first_name') }}{{ row.get('absent') }}", "Al"),
        ("{{ row.first_name }} {{ row | length }}", "Al 8"),
        ("{{ [text, none] | join(',') }}{% for x in [none] %}{{ x }}{% endfor %}", "<é>,"),
        ("{% set key = 'n' %}{{ row[key] }}{{ row['text'] }}", "3<é>"),
    ],
)
def test_a_template_is_rendered_alike_on_the_plain_path_and_by_jinja(opened, template, prompt):
    for source in (template, "{% if true %}{% endif %}" + template):
        assert prompts(opened("t.jsonl", as_jsonl([RECORD]), source)) == [prompt]


@pytest.mark.parametrize(("kind", "numbers"), [("int", ["4", "0"]), ("float", ["4.5", "0.0"])])
def test_a_cell_that_is_no_number_does_not_become_zero(opened, kind, numbers):
    content = 'id,n\n1,4.5\n2,\n3,"1,200"'
    *good, (code, message) = prompts(opened("t.csv", content, f"{{{{ n | {kind} }}}}"))
    assert (good, code) == (numbers, "template_error") and "'1,200' is not a number" in message
    assert prompts(opened("t.csv", content, f"{{{{ n | {kind}(-1) }}}}"))[1:] == ["-1", "-1"]
    is_none = f"{{{{ n | {kind}(none) is none }}}}"
    assert prompts(opened("t.csv", content, is_none)) == ["False", "True", "True"]


def test_text_in_bytes_and_decimals_read_as_they_would_be_typed(opened):
    texts = pa.array(["café".encode(), None, b"\xff"])
    table = pa.table({"text": texts, "n": pa.array([Decimal(0)] * 3, pa.decimal128(20, 8))})
    *good, (code, message) = prompts(opened("t.parquet", as_parquet(table), "{{ text }} {{ n }}"))
    assert (good, code) == (["café 0.00000000", " 0.00000000"], "template_error")
    assert "bytes that are not UTF-8" in message


def test_bytes_that_are_no_text_fail_a_row_only_if_they_are_shown(opened):
    content = as_parquet(pa.table({"title": ["a"], "png": [b"\x89P"], "m": [{"k": b"v"}]}))
    template = "{{ row.get('title') }} {% if png %}{{ png.hex() }}{% endif %} {{ m.k }}"
    assert prompts(opened("t.parquet", content, template)) == ["a 8950 v"]
    assert prompts(opened("t.parquet", content, "{{ row | tojson }}"))[0][0] == "template_error"


def test_get_finds_a_key_that_some_objects_lack(opened):
    content = as_jsonl([{"m": {"k": "v"}}, {"m": {}}, {"m": None}])
    assert prompts(opened("t.jsonl", content, "<{{ m.get('k') }}>")) == ["<v>", "<>", "<>"]


def test_a_column_may_be_named_row(opened):
    assert prompts(opened("t.csv", "row,a\n1,2", "{{ row }}")) == ["1"]
    assert prompts(opened("t.csv", "row,a\n1,2", "{{ row.row }}{{ row['a'] }}")) == ["12"]


def test_a_null_within_a_cell_is_empty_and_a_method_is_never_shown(opened):
    records = [{"m": {"title": "a"}}, {"m": {"title": None}}, {"m": None}, {"m": "text"}]
    *texts, (code, message) = prompts(opened("t.jsonl", as_jsonl(records), "<{{ m.title|upper }}>"))
    assert texts == ["<A>", "<>", "<>"]
    assert code == "template_error" and "no attribute 'title'" in message


@pytest.mark.parametrize("printed", ["2023", "'text'", "text.title | upper", "self", "a-b"])
def test_a_column_that_jinja_would_take_for_something_else_is_spelled_out(opened, printed):
    content = "text,2023,text.title,self,a-b\nx,x,x,x,x"
    with pytest.raises(UsageError, match="write the column") as refusal:
        opened("t.csv", content, "{{ text }}{{ " + printed + " }}").requests()
    assert prompts(opened("t.csv", content, str(refusal.value).partition(" as ")[2])) == ["x"]


def test_the_whole_row_loses_no_column_and_doubts_a_title(opened, caplog):
    assert prompts(opened("t.csv", "a,a\n1,2", "{{ row | tojson }}")) == ['{"a": "1", "a_2": "2"}']
    assert not caplog.text
    opened("t.csv", "Report,\na,b\n1,2", "{{ row | tojson }}").requests()
    assert "--skip-rows" in caplog.text


@pytest.mark.parametrize("template", ["{{ text.__class__.__mro__ }}", "{{ tags.append(1) }}"])
def test_a_template_is_sandboxed(opened, template):
    [[code, message]] = prompts(opened("t.jsonl", as_jsonl([RECORD]), template))
    assert code == "template_error" and "unsafe" in message


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"template": "{{ row['txt'] }}"}, "--template names 'txt', but"),
        ({"template": "{% if a %}{{ text }}{% endif %}"}, "--template names 'a', but"),
        ({"template": "{{ first name }}"}, "not valid Jinja, on line 1"),
        ({"template": "{{ text | loud }}"}, "No filter named 'loud'"),
        ({"template": "Rate {text}"}, "write {text} as {{ text }}"),
        ({"system": "{{ topic }}"}, "--system names 'topic'"),
        ({"id_column": "key"}, "--id-column names 'key'"),
        ({"fields": {"custom_id": "a"}}, "each row has its own"),
        ({"fields": {"url": "/v1/completions"}, "system": "a"}, "takes no system message"),
        ({"fields": {"echo": True}}, "echo=True on this route"),
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
    ],
)
def test_options_that_cannot_work_are_refused(opened, options, cause):
    with pytest.raises(UsageError, match=re.escape(cause)):
        opened("t.csv", as_csv(), **options).requests()


def test_a_record_gets_the_system_message_the_examples_and_the_fields(opened):
    shots = [{"role": "user", "content": "{{ q }}"}, {"role": "assistant", "content": "yes"}]
    fields = {"messages": shots, "max_new_tokens": 3, "enable_thinking": False}
    options = {"system": "On {{ id }}.", "choices": ("yes", "no"), "id_column": "id"}
    first, second = requests(opened("t.csv", "id,text\n007,a\n,b", fields=fields, **options))
    assert first == {
        "custom_id": "007",
        "messages": [
            {"role": "system", "content": "On 007."},
            *shots,
            {"role": "user", "content": "a"},
        ],
        "max_tokens": 3,
        "chat_template_kwargs": {"enable_thinking": False},
        "structured_outputs": {"choice": ["yes", "no"]},
    }
    assert second["custom_id"] == "row-2"


def test_a_base_model_can_be_given_the_text_as_its_prompt(opened):
    [row] = requests(opened("t.csv", "text\na", fields={"url": "/v1/completions", "echo": True}))
    assert (row["prompt"], "messages" in row) == ("a", False)


def test_a_batch_row_keeps_what_it_gives_under_any_name(opened):
    user, system = {"role": "user", "content": "a"}, {"role": "system", "content": "own"}
    own = {"messages": [system, user], "max_new_tokens": 5, "regex": "a", "enable_thinking": True}
    rows = [{"body": {"messages": [user], "temperature": None}}, own, {"body": 3}]
    fields = {"temperature": 0, "max_completion_tokens": 9, "chat_template_kwargs": {"a": 1}}
    source = opened("t.jsonl", as_jsonl(rows), None, fields=fields, choices=["x"], system="Hi")
    plain, full, broken = requests(source)
    constraint = {"structured_outputs": {"choice": ["x"]}}
    assert plain["body"] == {"messages": [user], "system": "Hi", **fields, **constraint}
    assert full == {
        "custom_id": "row-2",
        "messages": [system, user],
        "max_tokens": 5,
        "guided_regex": "a",
        "temperature": 0,
        "chat_template_kwargs": {"a": 1, "enable_thinking": True},
    }
    assert broken["body"] == 3


def test_a_rows_own_effort_wins_over_the_jobs_switch(opened):
    rows = [{"messages": [{"role": "user", "content": "a"}]}] * 2
    rows[0] = rows[0] | {"reasoning_effort": "high"}
    source = opened("t.jsonl", as_jsonl(rows), None, fields={"enable_thinking": False})
    variables = [row["chat_template_kwargs"] for row in requests(source)]
    assert variables == [{}, {"enable_thinking": False}]


def test_a_batch_rows_nan_does_not_become_the_default(opened):
    [row] = requests(opened("t.jsonl", '{"prompt": "a", "top_p": NaN}', None, fields={"n": 2}))
    assert math.isnan(row["top_p"])


@pytest.mark.parametrize("options", [{"system": "{{ text }}"}, {"id_column": "a"}, {"sheet": "a"}])
def test_batch_rows_refuse_what_only_a_table_takes(opened, options):
    with pytest.raises(UsageError, match="--template"):
        opened("t.jsonl", '{"prompt": "a"}', None, **options).requests()


def test_choices_and_values_are_read_as_a_user_would_type_them(tmp_path):
    choices = ["a b", "c, d", "[e]"]
    (tmp_path / "lines").write_text("a b\r\nc, d\n\n[e]\n", "utf-8-sig")
    (tmp_path / "list").write_text(json.dumps(choices, indent=2))
    for value in ('a b, "c, d",[e]', f"@{tmp_path}/lines", f"@{tmp_path}/list"):
        assert _job_options(choices=value).choices == choices
    fields = _job_options(fields=["a=0.5", "b=x=y", 'c=["\\n"]', "d="]).fields
    assert fields == {"a": 0.5, "b": "x=y", "c": ["\n"], "d": ""}


def test_choices_in_another_spelling_never_become_other_choices(capsys):
    assert _job_options(choices="[1, 2.50, true]").choices == ["1", "2.50", "true"]
    assert _job_options(choices="[yes],[no]").choices == ["[yes]", "[no]"]
    for value in ("['a', 'b']", "[a, b]"):
        with pytest.raises(UsageError, match="not valid JSON"):
            _job_options(choices=value)
    _job_options(choices="a;b")
    assert "'a;b', the only choice" in capsys.readouterr().err


@pytest.mark.parametrize("option", ["template", "system", "choices"])
def test_a_files_name_is_not_taken_for_its_text(tmp_path, option):
    (path := tmp_path / "text.txt").write_text("a")
    with pytest.raises(UsageError, match=f"--{option} @"):
        _job_options(**{option: str(path)})
