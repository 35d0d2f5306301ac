import copy
import json

import pytest

from kvcomm import ConfigError, InvalidRequest, Template


@pytest.mark.parametrize(
    "name", ["user_question", "agent_1_current", "agent_my_judge_history", "condition_a_current", "condition_2_history"]
)
def test_every_placeholder_is_filled(name):
    messages = Template(system="S", user=f"<{{{name}}}>").fill(**{name: "value"})
    assert json.loads(json.dumps(messages)) == [
        {"role": "system", "content": "S"},
        {"role": "user", "content": "<value>"},
    ]


def test_braces_and_placeholders_in_a_value_stay_text():
    value = "{agent_a_current} {{x}} {0} } \\1 {"
    filled = Template(user="{user_question}|{agent_a_current}").fill(
        user_question=value, agent_a_current="{user_question}"
    )
    assert filled[0]["content"] == value + "|{user_question}"


def test_braces_around_anything_but_a_name_are_text_and_doubled_braces_escape_a_name():
    filled = Template(user='{"a": {"b": 1}} \\boxed{} {{answer}} {user_question}').fill(user_question="q")
    assert filled[0]["content"] == '{"a": {"b": 1}} \\boxed{} {answer} q'


def test_slots_survive_a_deep_copy():
    content = copy.deepcopy(Template(user="ab {user_question}").fill(user_question="cd"))[0]["content"]
    assert content.slots == ((3, 5, "user_question"),)


@pytest.mark.parametrize("name", ["question", "agent_a_next", "User_Question"])
def test_an_unknown_placeholder_is_named(name):
    with pytest.raises(ConfigError, match=f"unknown placeholder .{name}."):
        Template(user=f"{{{name}}}")
    with pytest.raises(ConfigError, match=name):
        Template(user="{user_question}").fill(user_question="q", **{name: "x"})


@pytest.mark.parametrize("values", [{}, {"user_question": None}])
def test_a_missing_value_is_named(values):
    with pytest.raises(InvalidRequest, match="user_question"):
        Template(user="{user_question}").fill(**values)


@pytest.mark.parametrize("text", ["{ user_question }", "{agent_a_current }", "{{ user_question }}"])
def test_a_placeholder_with_spaces_in_its_braces_is_not_taken_for_text(text):
    with pytest.raises(ConfigError, match="spaces"):
        Template(user=text)
