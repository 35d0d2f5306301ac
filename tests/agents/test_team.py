import pytest

from kvcomm import ConfigError
from kvcomm_agents.team import Team


def load(tmp_path, content):
    (tmp_path / "team.yaml").write_text(content)
    return Team.find(str(tmp_path / "team.yaml"))


@pytest.mark.parametrize(("name", "last"), [("math", "judge"), ("Review", "manager")])
def test_shipped_teams_are_found_by_name(name, last):
    assert Team.find(name).order()[-1].name == last


def test_agents_run_after_those_they_read_and_later_rounds_see_earlier_replies(tmp_path, llm):
    team = load(
        tmp_path,
        """
        Rounds: 3
        answer: 1
        agents:
          - {name: judge, user: "{agent_1_current}|{agent_judge_history}"}
          - {Name: 1, user: "{user_question}|{agent_judge_history}"}
        """,
    )
    prompts = []

    def speak(agent, messages, request):
        prompts.append(messages[0]["content"])
        return llm.replay(messages, f"{{r{len(prompts)}}}", agent=agent.name, request=request)

    outcome = team.run(llm, "{agent_1_current}", speak)
    assert prompts[:2] == ["{agent_1_current}|", "{r1}|"]
    assert prompts[4:] == ["{agent_1_current}|{r2}\n\n{r4}", "{r5}|{r2}\n\n{r4}"]
    assert outcome.answer == "{r5}"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("agents: [{name: a, user: '{agent_b_current}'}, {name: b, user: '{agent_a_current}'}]", "cycle: a -> b -> a"),
        ("agents: [{name: a, user: '{agent_a_current}'}]", "cycle: a -> a"),
        ("agents: [{name: a, user: '{agent_b_history}'}]", "unknown agent 'b'"),
        ("agents: [{name: a, user: '{question}'}]", "agents #1: unknown placeholder {question}"),
        ("agents: [{name: a, user: '{condition_a_current}'}]", "no tools"),
        ("agents: [{name: a, user: {user_question}}]", "put it in quotes"),
        ("agents: [{name: a, user: hello}]", "no agent reads"),
        ("agents: [{name: a}, {name: a}]", "2 agents are named 'a'"),
        ("agents: [{name: a b}]", "'a b'"),
        ("agents: [{name: a, sytem: x}]", "agents #1: unknown key 'sytem'; the keys are name, system"),
        ("agent: [{name: a}]", "unknown key 'agent'"),
        ("agents: [{name: a}]\nanswer: b", "answer names the unknown agent"),
        ("agents: [{name: a}]\nengine: {size: 1}", "engine: unknown key 'size'"),
        ("agents: [{name: a, user: '{user_question}{agent_a_history}'}]", "set `rounds`"),
        ("agents: []", "at least one agent"),
        ("", "'agents' is missing"),
    ],
)
def test_a_wrong_team_is_one_line_that_names_the_cause(tmp_path, content, cause):
    with pytest.raises(ConfigError) as raised:
        load(tmp_path, content)
    assert cause in str(raised.value)
    assert "\n" not in str(raised.value)
