"""What a model says, and the content, reasoning and calls that come back."""

import json
import random
import time

import pytest

from protocol.requests import Chat, Generation
from tests.tokenization.replies.models import STYLES, calls_of, tool
from tests.tokenization.rows import answer, chat, row, spell
from tokenization.answers import build_choice

INT, TEXT = {"type": "integer"}, {"type": "string"}
TOOLS = [tool("ship", boxes=INT, to=TEXT), tool("ship-all"), tool("note", **{"from": TEXT})]
OSLO, ALL = ("ship", {"boxes": 2, "to": "Oslo"}), ("ship-all", {})
JSON = '{"boxes": 2, "to": "Oslo"}'
Q = '<|"|>'
NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm, two.{NEXT}"
FINAL = "<|channel|>final<|message|>"
TO_SHIP = "<|channel|>commentary to=functions.ship <|constrain|>json<|message|>"


def xml(name, /, **arguments):
    inner = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in arguments.items())
    return f"<tool_call>\n<function={name}>\n{inner}</function>\n</tool_call>"


def gemma(call):
    return f"<|tool_call>call:{call}<tool_call|>"


GEMMA_OSLO, XML_OSLO = gemma(f"ship{{boxes:2,to:{Q}Oslo{Q}}}"), xml("ship", boxes=2, to="Oslo")
REPLIES = {  # what is said; then its reasoning, content and calls
    "harmony": [
        (f"{THOUGHT}{FINAL}Two.<|return|>", "Hm, two.", "Two.", []),
        (f"{THOUGHT}{TO_SHIP}{JSON}<|call|>never read", "Hm, two.", "", [OSLO]),
        (f" to=functions.ship<|channel|>commentary json<|message|>{JSON}", None, "", [OSLO]),
        ("<|channel|>analysis to=functions.ship-all code<|message|>\n{}", None, "", [ALL]),
        (f"<|channel|>commentary<|message|>Wait.{NEXT}{TO_SHIP}{JSON}", None, "Wait.", [OSLO]),
        (f"{TO_SHIP}{JSON}{NEXT}{TO_SHIP}{JSON}", None, "", [OSLO, OSLO]),
        (f"{THOUGHT}{THOUGHT}{FINAL}a{NEXT}{FINAL}b", "Hm, two.\nHm, two.", "a\nb", []),
        (f"<|channel|>final <|constrain|>json<|message|>{JSON}", None, JSON, []),
        (f"<|channel|>analysis<|message|>Hm.{FINAL}Two.", "Hm.", "Two.", []),
        ("<|channel|>commentary to=assistant<|channel|>final<|message|>Two.", None, "Two.", []),
        ("<|channel|>final Two.", None, "Two.", []),
        (f"<|channel|>Oh?{NEXT}{FINAL}Two.", None, "Oh?\nTwo.", []),
        ("today, two", None, "today, two", []),
        (f"{THOUGHT}<|channel|>fin", "Hm, two.", "", []),
    ],
    "gemma4": [
        ("<|channel>thought\nHm, two.\n<channel|>Two.<turn|>never read", "Hm, two.", "Two.", []),
        ("<|channel>thought\n<channel|>thought", None, "thought", []),
        ("<channel|>Two.", None, "Two.", []),
        ("One. <|channel>thought\nHm.<channel|>Two.", "Hm.", "One. Two.", []),
        ("One.<|channel>thought\nHm.<channel|> Two.", "Hm.", "One. Two.", []),
        ("<|channel>thought\n<channel|>    return x", None, "    return x", []),
        (f"<|channel>thought\nHm.<channel|>{GEMMA_OSLO}<|tool_response>more", "Hm.", "", [OSLO]),
        (f"Wait.{GEMMA_OSLO}{gemma('ship-all{}')}", None, "Wait.", [OSLO, ALL]),
        (gemma(f"ship{{ {Q}boxes{Q}: 2, to: {Q}Oslo{Q} }}"), None, "", [OSLO]),
        (
            gemma(f'note{{from:{Q}"a",b:1}}\\n\n<tool_call|>{Q},dc:x y:[{{n:-1.5}},true,None]}}'),
            None,
            "",
            [("note", {"from": '"a",b:1}\\n\n<tool_call|>', "dc:x y": [{"n": -1.5}, True, None]})],
        ),
    ],
    "qwen-xml": [
        (f"<think>\nHm.\n</think>\n\nWait.\n\n{XML_OSLO}", "Hm.", "Wait.", [OSLO]),
        ("<think>Hm.</think> \n\n    a = 1\n    b = 2", "Hm.", "    a = 1\n    b = 2", []),
        ("<think>Hm.</think> Two.", "Hm.", "Two.", []),
        (f"{XML_OSLO}\n{xml('ship-all')}", None, "", [OSLO, ALL]),
        (XML_OSLO.replace("\n", ""), None, "", [OSLO]),
        ("Wait.\n" + XML_OSLO.removeprefix("<tool_call>"), None, "Wait.", [OSLO]),
        (XML_OSLO.replace("</tool_call>", "<function=ship-all></function>"), None, "", [OSLO, ALL]),
        ('<tool_call>{"name": "ship-all"}</tool_call>', None, "", [ALL]),
        ('<tool_call>{"name": "ship-all", "arguments": null}</tool_call>', None, "", [ALL]),
        (f'<tool_call>{{"name": "ship", "arguments": {json.dumps(JSON)}}}', None, "", [OSLO]),
        (f'<tool_call>{{"name": "ship", "arguments": {JSON}}}</tool_call>', None, "", [OSLO]),
        *(
            (xml("note", **{"from": text}), None, "", [("note", {"from": text})])
            for text in ("", "\n  a\n", "<b></parameter> </function></tool_call>", '"a"', "null")
        ),
    ],
    "mistral": [
        ("[THINK]Hm, [two].[/THINK]Two.", "Hm, [two].", "Two.", []),
        ("<think>Hm.</think>\nTwo.", "Hm.", "Two.", []),
        ("[1] Two.", None, "[1] Two.", []),
        (f"[THINK]Hm.[/THINK]Wait.[TOOL_CALLS]ship[ARGS]{JSON}", "Hm.", "Wait.", [OSLO]),
        (f"[TOOL_CALLS]ship-all[ARGS]{{}}[TOOL_CALLS]ship[ARGS]{JSON}", None, "", [ALL, OSLO]),
        (f"[TOOL_CALLS]ship[CALL_ID]a1b2c3d4e[ARGS]{JSON}", None, "", [OSLO]),
        (f'Wait.[TOOL_CALLS] [{{"name": "ship", "arguments": {JSON}}}]', None, "Wait.", [OSLO]),
        (
            '[TOOL_CALLS]note[ARGS]{"from": "[TOOL_CALLS]"}',
            None,
            "",
            [("note", {"from": "[TOOL_CALLS]"})],
        ),
    ],
    "mistral-json": [
        (f'[TOOL_CALLS] [{{"name": "ship", "arguments": {JSON}, "id": "a"}}]', None, "", [OSLO]),
        ("[TOOL_CALLS][{", None, "[TOOL_CALLS][{", []),
        (f'Wait.[TOOL_CALLS][{{"name": "ship", "arguments": {JSON}}}]', None, "Wait.", [OSLO]),
    ],
    "pythonic": [("Wait.<|python_tag|>[ship-all()]", None, "Wait.", [ALL])],
    "llama": [],
}
for llama in ("pythonic", "llama"):
    REPLIES[llama] += [
        ("[ship(boxes=2, to='Oslo'), ship-all()]", None, "", [OSLO, ALL]),
        ('<|python_tag|>[\n  ship(boxes = 2, to="Oslo",),\n]\nDone.', None, "Done.", [OSLO]),
        (f'<|python_tag|>{{"name": "ship", "parameters": {JSON}}}', None, "", [OSLO]),
        ("Write [ship-all()] for that.", None, "Write [ship-all()] for that.", []),
        (
            r"""[note(from='(a), \'b\' \d\n\xe9\ud83e\udd9c日', x={'a': (1., None), 2: [true]})]""",
            None,
            "",
            [("note", {"from": "(a), 'b' \\d\né🦜日", "x": {"a": [1, None], "2": [True]}})],
        ),
    ]


@pytest.mark.parametrize(
    ("name", "says", "reasoning", "text", "calls"),
    [(name, *reply) for name, replies in REPLIES.items() for reply in replies],
)
def test_a_reply_is_split(models, name, says, reasoning, text, calls):
    choice = answer(models[name], row(chat(tools=TOOLS)), says)
    assert (choice.reasoning, choice.text, calls_of(choice)) == (reasoning, text, calls)
    assert choice.finish_reason == ("tool_calls" if calls else "stop")


MALFORMED = {
    "harmony": [
        f"{TO_SHIP}[1]",
        f'{TO_SHIP}{{"boxes": NaN}}',
        f"{TO_SHIP}{{boxes: 2}}",
        "<|channel|>commentary to=functions.shipping<|message|>{}",
        "<|channel|>analysis to=python code<|message|>print(2)",
        "<|channel|>commentary to=functions.sh",
    ],
    "gemma4": [
        gemma("other{}"),
        gemma("ship{to:Oslo,boxes:2}"),
        gemma(f"ship{{to:{Q}Oslo}}"),
        gemma("ship{boxes:2 to:3}"),
        gemma("ship{boxes:" + "[" * 3000),
    ],
    "qwen-xml": [
        xml("other"),
        XML_OSLO.replace("</parameter>\n", "", 1),
        XML_OSLO.replace("</function>", ""),
        "Write <function=ship-all></function> for that.",
        '<tool_call>{"name": "ship", "arguments": {"boxes": 2}, "to": "Oslo"}</tool_call>',
        '<tool_call>{"name": "ship", "arguments": "{} to Oslo"}</tool_call>',
        XML_OSLO.replace("<parameter=boxes>", "two <parameter=boxes>"),
    ],
    "mistral": [
        "[TOOL_CALLS]other[ARGS]{}",
        "[TOOL_CALLS]ship[ARGS]",
        "[TOOL_CALLS]ship[ARGS][2]",
        '[TOOL_CALLS]ship[ARGS]{"to": "\\ud800"}',
    ],
    "pythonic": [
        "[]",
        "[ship(2)]",
        '{"name": "ship-all"}',
        '{"name": "ship", "description": "Ships.", "parameters": {"type": "object"}}',
        "[ship(to=city)]",
        "[ship(boxes=1 + 1)]",
        "[ship(boxes=2), other()]",
        r"[ship(to='\xzz')]",
    ],
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_call_comes_back_as_text(models, name):
    for says in MALFORMED[name]:
        choice = answer(models[name], row(chat(tools=TOOLS)), says, max_tokens=9999)
        assert (choice.text, choice.tool_calls, choice.finish_reason) == (says, (), "stop")


def test_an_open_xml_call_that_repeats_is_read_quickly(models):
    says, started = "<tool_call><function=ship><parameter=to>Oslo" * 1500, time.thread_time()
    assert models["qwen-xml"].reply_format.parse_calls(says, chat(tools=TOOLS)) == (says, ())
    assert time.thread_time() - started < 1.5


CALLS = {  # the call, and what follows once it is whole
    "harmony": (TO_SHIP + JSON, ""),
    "gemma4": (GEMMA_OSLO.removesuffix("<tool_call|>"), "<tool_call|>"),
    "qwen-xml": (XML_OSLO.removesuffix("\n</tool_call>"), "\n</tool_call>"),
    "mistral": (f"[TOOL_CALLS]ship[ARGS]{JSON}", ""),
    "pythonic": ("[ship(boxes=2, to='Oslo')]", ""),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_that_is_cut_off_anywhere_comes_back_as_text(models, name):
    tokenizer, (call, closing) = models[name], CALLS[name]
    tokens = spell(tokenizer, call + closing)
    for count in range(1, len(tokens) + 1):
        choice = answer(tokenizer, row(chat(tools=TOOLS)), tokens, max_tokens=count)
        said = tokenizer.decode(tokens[:count])
        assert choice.finish_reason == "length"
        if said.startswith(call):
            assert (choice.text, calls_of(choice)) == ("", [OSLO])
        elif name != "harmony" or "to=" in said:  # before that, its header says nothing
            assert (choice.text, choice.tool_calls) == (said, ())


@pytest.mark.parametrize("name", CALLS)
def test_calls_are_found_only_where_tools_are_allowed(models, name):
    says = "".join(CALLS[name])
    for prompt in (chat(), chat(tools=TOOLS, tool_choice="none")):
        assert answer(models[name], row(prompt), says).text == says
    kept = answer(models[name], row(chat(tools=TOOLS), skip_special_tokens=False), says)
    assert (kept.text, calls_of(kept)) == ("", [OSLO])


THOUGHTS = {
    "harmony": ("<|channel|>analysis<|message|>one two<|end|>", f"<|start|>assistant{FINAL}"),
    "gemma4": ("<|channel>thought\none two<channel|>", ""),
    "mistral": ("[THINK]one two[/THINK]", ""),
}


@pytest.mark.parametrize("name", THOUGHTS)
def test_thinking_is_counted_and_stop_strings_spare_it(models, name):
    tokenizer, (thought, header) = models[name], THOUGHTS[name]
    choice = answer(tokenizer, row(chat(), stop=("two", "n")), f"{thought}{header}three two")
    assert (choice.reasoning, choice.text, choice.stop_reason) == ("one two", "three ", "two")
    count = len(spell(tokenizer, thought))
    assert choice.reasoning_tokens == count
    cut = answer(tokenizer, row(chat()), thought, max_tokens=count - 1)
    assert (cut.reasoning, cut.text, cut.reasoning_tokens) == ("one two", "", count - 1)


@pytest.mark.parametrize("name", THOUGHTS)
def test_a_completion_has_no_reply_format(models, name):
    says = "".join(THOUGHTS[name] + CALLS[name])
    tokens = spell(models[name], says)
    special = models[name].vocabulary.special
    plain = models[name].decode([token for token in tokens if token not in special])
    assert answer(models[name], row(), says).text == plain
    assert answer(models[name], row(skip_special_tokens=False), says).text == says


@pytest.mark.parametrize("name", ["gemma4", "mistral", "qwen-xml"])
def test_a_call_counts_in_a_thought_only_if_the_reply_ends_there(models, name):
    tags, call = models[name].reply_format.thoughts[0], "".join(CALLS[name])
    says, request = f"{tags.opening.decode()}Hm.{call}", row(chat(tools=TOOLS))
    ended = answer(models[name], request, says)
    assert (ended.reasoning, calls_of(ended), ended.finish_reason) == ("Hm.", [OSLO], "tool_calls")
    closed = answer(models[name], request, says + tags.closing.decode())
    cut = answer(models[name], request, says, max_tokens=len(spell(models[name], says)))
    for choice in (closed, cut):
        assert (choice.reasoning, choice.tool_calls) == (f"Hm.{call}", ())


@pytest.mark.parametrize(
    ("begun", "text"), [("It opens with <think> and", " ends."), ("<think>Hm", "")]
)
def test_only_a_continued_message_that_starts_with_the_tag_has_a_thought(models, begun, text):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": begun}]
    request = row(Chat(messages, ending="continued"))
    assert answer(models["qwen-xml"], request, " ends.").text == text


def test_gemmas_template_may_open_or_close_the_thought(models):
    opened, closed = {"open_thought": True}, {"enable_thinking": False}
    for kwargs, says in [(opened, "one"), (closed, "<|channel>thought\none")]:
        choice = answer(models["gemma4"], row(chat(template_kwargs=kwargs)), says + "<channel|>two")
        assert (choice.reasoning, choice.text) == ("one", "two")


def test_harmonys_markers_may_be_spelled_out_in_a_message(models):
    tokenizer = models["harmony"]
    tokens = [
        token for part in (FINAL, "a<|e", "nd|>b<|return|>") for token in spell(tokenizer, part)
    ]
    assert answer(tokenizer, row(chat()), tokens).text == "a<|end|>b"


@pytest.mark.parametrize(
    ("ending", "says"), [("continued", " three"), ("closed", f"<|start|>assistant{FINAL} three")]
)
def test_harmony_goes_on_from_where_the_prompt_ends(models, ending, says):
    messages = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}]
    assert answer(models["harmony"], row(Chat(messages, ending=ending)), says).text == " three"


@pytest.mark.parametrize("name", STYLES)
def test_any_tokens_are_read_alike_together_and_one_by_one(models, name):
    """Stop strings are found one by one, and their place is then used to cut the whole."""
    tokenizer, rng = models[name], random.Random(0)
    parts = [spell(tokenizer, says) for says, *_ in REPLIES[name]]
    request = row(chat(tools=TOOLS), ignore_eos=True)
    prompt_ids = tokenizer.encode_prompt(request.prompt, 0)
    for _ in range(60):
        tokens = [t for part in rng.choices(parts, k=3) for t in part if rng.random() < 0.95]
        together, singly = (tokenizer.reply_format.reader(request, prompt_ids) for _ in range(2))
        text = b"".join(singly.push(token) or b"" for token in tokens) + singly.flush()
        assert (together.read(tokens)[0], together.reasoning()) == (text, singly.reasoning())
        choice = build_choice(tokenizer, request, prompt_ids, 999, 0, Generation(tokens))
        assert all(isinstance(arguments, dict) for _, arguments in calls_of(choice))


def one_argument(tokenizer, schema, says):
    """As JSON text, so that 1 differs from 1.0 and from true."""
    definition = tool("f", x=schema)
    definition["function"]["parameters"]["$defs"] = {"N": INT}
    (call,) = answer(tokenizer, row(chat(tools=[definition])), says).tool_calls
    return json.dumps(json.loads(call.arguments)["x"])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (TEXT, "101", "101"),
        (TEXT, '{"a": 1}', '{"a": 1}'),
        (INT, " 05 ", 5),
        (INT, "2.0", 2),
        (INT, "2.5", "2.5"),
        (INT, "two", "two"),
        (INT, "9" * 30, int("9" * 30)),
        ({"type": "number"}, "-.5", -0.5),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "false", False),
        ({"$ref": "#/$defs/N"}, "3", 3),
        ({"anyOf": [TEXT, {"type": "null"}]}, "None", None),
        ({"anyOf": [TEXT, {"type": "null"}]}, "3", "3"),
        ({"type": ["string", "integer"]}, "3", 3),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"allOf": [{"type": ["string", "integer"]}, TEXT]}, "3", "3"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"type": "array", "items": TEXT, "uniqueItems": True}, "['a', 1.50]", ["a", "1.50"]),
        ({"properties": {"a": INT}}, '{"a": "1", "b": "2"}', {"a": 1, "b": "2"}),
        ({"type": "object"}, '{"a": ', '{"a": '),
        ({}, "[1, null]", [1, None]),
        ({"type": "float"}, "1.5", 1.5),
    ],
)
def test_an_xml_parameter_takes_its_schemas_type(models, schema, text, value):
    assert one_argument(models["qwen-xml"], schema, xml("f", x=text)) == json.dumps(value)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (INT, '"2"', 2),
        (INT, '"two"', "two"),
        (TEXT, "101", "101"),
        (TEXT, "null", None),
        ({"type": ["string", "integer"]}, '"3"', "3"),
        ({}, '"3"', "3"),
        ({"type": "array", "items": {"type": "boolean"}}, '["true", false]', [True, False]),
        ({"type": "array", "items": INT}, '"[1, 2]"', [1, 2]),
    ],
)
def test_an_argument_of_another_type_takes_its_schemas(models, schema, written, value):
    for name, says in {
        "harmony": f'<|channel|>commentary to=functions.f<|message|>{{"x": {written}}}',
        "mistral": f'[TOOL_CALLS]f[ARGS]{{"x": {written}}}',
        "gemma4": gemma("f{x:" + written.replace('"', Q) + "}"),
        "pythonic": f"[f(x={written})]",
        "llama": f'{{"name": "f", "parameters": {{"x": {written}}}}}',
    }.items():
        assert one_argument(models[name], schema, says) == json.dumps(value), name


def test_json_arguments_that_fit_keep_their_text(models):
    written = '{"boxes" : 2, "x": 1e999, "to": "\\u00e9"}'
    choice = answer(models["mistral"], row(chat(tools=TOOLS)), f"[TOOL_CALLS]ship[ARGS]{written}")
    assert choice.tool_calls[0].arguments == written


def test_an_xml_parameter_that_the_schema_lacks_is_a_string(models):
    choice = answer(models["qwen-xml"], row(chat(tools=TOOLS)), xml("ship", boxes=2, floor=3))
    assert calls_of(choice) == [("ship", {"boxes": 2, "floor": "3"})]
