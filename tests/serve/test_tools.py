"""Templates in the styles of three families, and a model that is made to say a given reply."""

import copy
import json

import openai
import pytest

from tests.formats import make_say
from tests.support import tokenizer

CALLS = "{% for each in message.tool_calls %}{% set call = each.function %}"
STYLES = {
    "tagged": CALLS
    + '<tool_call>\n{"name": "{{ call.name }}", "arguments": {{ call.arguments | tojson }}}\n</tool_call>{% endfor %}',
    "bare": CALLS + '{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}{% endfor %}',
    "listed": "{% if message.tool_calls %}<|im_start|> [" + CALLS + "{{ call | tojson }}{% endfor %}]{% endif %}",
    "other": CALLS + "<function={{ call.name }}>{{ call.arguments.word }}</function>{% endfor %}",
}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "time")]
ASKED = [{"role": "user", "content": "bam dam"}]
WEATHER, TIME = '{"name": "weather", "arguments": {"city": "Bern {}"}}', '{"name": "time", "arguments": {}}'
BOTH = [("weather", {"city": "Bern {}"}), ("time", {})]


@pytest.fixture
def saying(serve, make_llm, monkeypatch):
    def start(style, reply):
        own = copy.deepcopy(tokenizer())
        own.chat_template = (
            "{% if tools %}{{ tools | tojson }}{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}\n"
            "{{ message.content }}" + STYLES[style] + "<|im_end|>\n{% endfor %}<|im_start|>assistant{{ '\\n' }}"
        )
        make_say(monkeypatch, [*own.encode(reply), own.eos_token_id])
        return serve(make_llm(tokenizer=own))

    return start


def calls(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]


@pytest.mark.parametrize(
    ("style", "reply", "content", "wanted"),
    [
        (
            "tagged",
            f"Let me look.\n<tool_call>\n{WEATHER}\n</tool_call>\n<tool_call>\n{TIME}\n</tool_call>",
            "Let me look.",
            BOTH,
        ),
        ("bare", WEATHER.replace("arguments", "parameters"), None, BOTH[:1]),
        ("listed", f"<|im_start|> [{WEATHER}, {TIME}]", None, BOTH),
        ("tagged", "Use a < b, <tool or {x}. ", "Use a < b, <tool or {x}. ", []),
        ("tagged", '<tool_call>\n{"name": "weather", "arguments": {"ci', ..., []),
        ("bare", '{"name": "Ada", "arguments": {}}', ..., []),
        ("tagged", f"I will not run {WEATHER} unless you agree.", ..., []),
        ("bare", f"I will not run {WEATHER} unless you agree.", ..., []),
        ("bare", f"I will not run\n{WEATHER}\nunless you agree.", ..., []),
        ("tagged", '<tool_call>{"name": "other", "arguments": {}}</tool_call>', None, [("other", {})]),
        ("tagged", f"<think>Or <tool_call>{WEATHER}</tool_call>?</think>\nNo.", "No.", []),
    ],
)
def test_calls_are_read_as_the_template_writes_them_whole_or_streamed(saying, style, reply, content, wanted):
    served = saying(style, reply)
    options = {"model": "tiny", "messages": ASKED, "tools": TOOLS}
    with served.client().chat.completions.stream(**options) as stream:
        streamed = stream.get_final_completion()
    for response in (served.client().chat.completions.create(**options), streamed):
        message = response.choices[0].message
        assert (message.content or None, calls(message)) == (reply if content is ... else content, wanted)
        assert response.choices[0].finish_reason == ("tool_calls" if wanted else "stop")


def test_text_with_braces_keeps_streaming(saying):
    chunks = saying("tagged", "Use the set {1, 2} and " + "bam dam " * 40).create(
        ASKED, tools=TOOLS, max_tokens=200, stream=True
    )
    assert max(len(chunk.choices[0].delta.content or "") for chunk in chunks) < 10


def test_reasoning_comes_apart_and_logprobs_are_the_contents(saying):
    served = saying("tagged", f"<think>\nbam é\n</think>\n\ndam é fam\n<tool_call>\n{TIME}\n</tool_call>")
    response = served.create(ASKED, tools=TOOLS, max_tokens=200, logprobs=True)
    message, entries = response.choices[0].message, response.choices[0].logprobs.content
    assert (message.reasoning_content, message.reasoning, message.content) == ("bam é", "bam é", "dam é fam")
    assert bytes(byte for each in entries for byte in each.bytes).decode() == message.content
    assert response.usage.completion_tokens_details.reasoning_tokens == len(tokenizer().encode("bam é"))


def test_a_call_and_its_result_go_back_as_the_model_wrote_it(saying):
    served = saying("tagged", f"<tool_call>\n{WEATHER}\n</tool_call>")
    first = served.create(ASKED, tools=TOOLS, max_tokens=200)
    message = first.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "rain"}
    second = served.create([*ASKED, message, result], tools=TOOLS, max_tokens=1)
    assert second.usage.prompt_tokens_details.exact_tokens == first.usage.total_tokens - 1


def test_the_choice_of_tools_is_honoured(saying):
    served = saying("bare", WEATHER + TIME)
    one = served.create(ASKED, tools=TOOLS, parallel_tool_calls=False, max_tokens=200)
    none = served.create(ASKED, tools=TOOLS, tool_choice="none", max_tokens=200)
    assert calls(one.choices[0].message) == BOTH[:1]
    assert (none.choices[0].message.content, none.choices[0].message.tool_calls) == (WEATHER + TIME, None)
    assert none.usage.prompt_tokens < one.usage.prompt_tokens


def test_a_template_whose_calls_are_in_no_known_form_is_refused(saying):
    with pytest.raises(openai.BadRequestError, match="no tool calls that kvcomm can read"):
        saying("other", "").create(ASKED, tools=TOOLS)
