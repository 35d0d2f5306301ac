"""Responses, plain completions and Anthropic's messages, through their makers' clients."""

import json

import anthropic
import openai
import pydantic
import pytest
import torch
from openai.types.responses import Response, ResponseStreamEvent

from kvcomm.serve.apis import history
from tests.formats import CALLS, FAMILIES, TEXT, TOOLS, WHY, family_chat, make_say
from tests.serve.conftest import NO_CERTIFICATES
from tests.support import chat, text, tokenizer

FUNCTIONS = [{"type": "function", "parameters": None, "strict": False, **each["function"]} for each in TOOLS]
CLAUDE_TOOLS = [{"name": each["name"], "input_schema": each["parameters"] or {"type": "object"}} for each in FUNCTIONS]
ASKED = [{"role": "user", "content": text(1)}]


class Verdict(pydantic.BaseModel):
    right: bool


@pytest.fixture
def calling(serve, make_llm, monkeypatch):
    """A server whose model reasons, speaks and makes two calls."""
    llm = family_chat(make_llm, "qwen3")
    make_say(monkeypatch, llm.tokenizer.encode(FAMILIES["qwen3"].reply + llm.tokenizer.eos_token))
    return serve(llm)


def claude(served, key="unused"):
    http = anthropic.DefaultHttpxClient(verify=NO_CERTIFICATES)
    return anthropic.Anthropic(base_url=served.url.removesuffix("/v1"), api_key=key, max_retries=0, http_client=http)


def events(served, path, **body):
    blocks = served.http.post(path, json={"stream": True, **body}).text.strip().split("\n\n")
    found = [json.loads(block.partition("data: ")[2]) for block in blocks]
    assert [block.partition("\n")[0] for block in blocks] == [f"event: {each['type']}" for each in found]
    return found


def test_a_response_has_reasoning_text_and_calls_whole_or_streamed(calling):
    options = {"model": "tiny", "input": text(1), "tools": FUNCTIONS}
    with calling.client().responses.stream(**options) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        streamed = stream.get_final_response()
    for response in (calling.client().responses.create(**options), streamed):
        thought, _, *calls = response.output
        assert (thought.content[0].text, response.output_text, "".join(deltas)) == (WHY, TEXT, TEXT)
        assert [(each.name, json.loads(each.arguments)) for each in calls] == CALLS
        assert response.status == "completed"
    Response.model_validate(calling.http.post("/responses", json=options).json())
    found = list(
        map(pydantic.TypeAdapter(ResponseStreamEvent).validate_python, events(calling, "/responses", **options))
    )
    assert [each.sequence_number for each in found] == list(range(len(found)))
    assert (found[0].response.output, found[-1].type) == ([], "response.completed")


def test_a_turn_goes_on_from_its_items_or_its_id_and_is_all_cached(calling):
    create, options = calling.client().responses.create, {"model": "tiny", "tools": FUNCTIONS, "instructions": "bam"}
    first = create(input=ASKED, **options)
    results = [{"type": "function_call_output", "call_id": each.call_id, "output": "rain"} for each in first.output[2:]]
    by_id = create(input=results, previous_response_id=first.id, max_output_tokens=1, **options)
    by_items = create(input=[*ASKED, *first.output, *results], max_output_tokens=1, **options)
    assert by_id.usage.input_tokens_details.cached_tokens == first.usage.total_tokens - 1
    assert by_items.usage.input_tokens_details.cached_tokens == by_id.usage.input_tokens - 1
    assert (by_id.status, by_id.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_earlier_responses_are_private_and_bounded(serve, monkeypatch):
    served, options = serve(api_keys=("a", "b")), {"model": "tiny", "max_output_tokens": 1}
    own, other = served.client("a").responses, served.client("b").responses
    kept, deleted, unstored = (own.create(input="bam", store=store, **options) for store in (True, True, False))
    own.delete(deleted.id)
    monkeypatch.setattr(history, "MOST_BYTES", 10_000)
    oldest, *_, newest = (other.create(input=text(seed, 200), **options) for seed in range(8))
    for client, gone in ((other, kept), (own, deleted), (own, unstored), (other, oldest)):
        with pytest.raises(openai.NotFoundError, match="isn't kept here"):
            client.create(input="dam", previous_response_id=gone.id, **options)
    assert (own.retrieve(kept.id).id, other.retrieve(newest.id).id) == (kept.id, newest.id)


def test_typed_results_in_each_api(served):
    client, options = served.client(), {"model": "tiny", "temperature": 0}
    found = [
        client.chat.completions.parse(messages=ASKED, response_format=Verdict, **options).choices[0].message.parsed,
        client.responses.parse(input=ASKED, text_format=Verdict, **options).output_parsed,
        claude(served).messages.parse(model="tiny", messages=ASKED, output_format=Verdict, max_tokens=99).parsed_output,
    ]
    assert all(isinstance(each, Verdict) for each in found)


def test_a_plain_completion_is_the_stock_models(served):
    create, prompts = served.client().completions.create, ["<|im_start|>" + text(1), text(2)]
    ids = [tokenizer().encode(each) for each in prompts]
    said = [served.llm.model.generate(torch.tensor([each]), max_new_tokens=16)[0, len(each) :] for each in ids]
    wanted, options = (
        [tokenizer().decode(each, skip_special_tokens=True) for each in said],
        {"model": "tiny", "temperature": 0},
    )
    for given, count in ((prompts[0], 1), (ids[0], 1), (prompts, 2), (ids, 2)):
        response = create(prompt=given, n=2, extra_body={"policy": "prefix"}, **options)
        assert [each.text for each in response.choices] == [each for each in wanted[:count] for _ in range(2)]
        assert response.usage.prompt_tokens == sum(map(len, ids[:count]))
    chunks = create(prompt=prompts[1], stream=True, echo=True, **options)
    assert "".join(each.choices[0].text for each in chunks) == prompts[1] + wanted[1]
    scored = create(prompt=prompts[1], logprobs=2, **options).choices[0].logprobs
    true = served.llm.model(torch.tensor([ids[1]])).logits[0, -1].log_softmax(0).max().item()
    assert (scored.token_logprobs[0], scored.text_offset[0]) == (pytest.approx(true, abs=1e-4), len(prompts[1]))


def test_a_message_has_thinking_text_and_calls_and_its_next_turn_is_cached(calling):
    messages, options = claude(calling).messages, {"model": "tiny", "tools": CLAUDE_TOOLS, "system": "bam"}
    with messages.stream(messages=ASKED, max_tokens=900, **options) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, messages.create(messages=ASKED, max_tokens=900, **options)):
        thought, said, *calls = message.content
        assert (thought.thinking, said.text, [(each.name, each.input) for each in calls]) == (WHY, TEXT, CALLS)
        prompt = message.usage.input_tokens + message.usage.cache_read_input_tokens
        assert (message.stop_reason, prompt) == (
            "tool_use",
            messages.count_tokens(messages=ASKED, **options).input_tokens,
        )
    results = [{"type": "tool_result", "tool_use_id": each.id, "content": "rain"} for each in calls]
    turns = [*ASKED, {"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    second = messages.create(messages=turns, max_tokens=1, **options)
    assert (second.usage.cache_read_input_tokens, second.stop_reason) == (
        prompt + message.usage.output_tokens - 1,
        "max_tokens",
    )
    assert events(calling, "/messages", messages=ASKED, max_tokens=3)[-1] == {"type": "message_stop"}


def test_a_message_continues_the_assistants_and_names_its_stop_sequence(served):
    turns, options = [*ASKED, {"role": "assistant", "content": "bam dam"}], {"model": "tiny", "max_tokens": 20}
    wanted = served.create(turns, max_tokens=20, extra_body={"continue_final_message": True}).choices[0].message.content
    stop = max(wanted.split()[2:], key=len)
    found = claude(served).messages.create(
        messages=turns, stop_sequences=[stop], extra_body={"temperature": 0}, **options
    )
    assert (found.content[0].text, found.stop_reason, found.stop_sequence) == (
        wanted.partition(stop)[0],
        "stop_sequence",
        stop,
    )


def test_anthropics_clients_give_their_key_and_get_their_errors(serve):
    served, options = serve(api_keys=("a",)), {"model": "tiny", "messages": ASKED, "max_tokens": 1}
    assert claude(served, "a").messages.create(**options).usage.output_tokens == 1
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        claude(served, "b").messages.create(**options)
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "authentication_error")


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("responses", {"input": "a", "tools": [{"type": "web_search"}]}, "type function"),
        (
            "responses",
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0] has content that isn't text",
        ),
        ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, "input[0] must be a whole item"),
        ("responses", {"input": "a", "background": True}, "background"),
        ("responses", {"input": "a", "conversation": "a"}, "conversation isn't supported"),
        (
            "responses",
            {"input": "a", "text": {"format": {"type": "json_schema", "schema": {"not": {"type": "null"}}}}},
            "isn't supported",
        ),
        ("responses", {}, "messages"),
        ("completions", {"prompt": [99_999]}, "only those that the model has"),
        ("completions", {"prompt": ""}, "at least one token"),
        ("completions", {"prompt": "a", "suffix": "b"}, "suffix isn't supported"),
        ("completions", {"prompt": "a", "echo": True, "logprobs": 1}, "don't go together"),
        ("messages", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "isn't text"),
        ("messages", {"messages": ASKED, "tools": [{"type": "bash_20250124", "name": "bash"}]}, "type custom"),
        ("messages", {"messages": ASKED, "tool_choice": {"type": "all"}}, "tool_choice"),
        ("messages", {"messages": chat(1, text(1, 2100))}, "longer than the model's context"),
    ],
)
def test_what_cannot_be_honoured_is_a_400(served, path, body, cause):
    response = served.http.post(f"/{path}", json=body)
    assert (response.status_code, cause in response.json()["error"]["message"]) == (400, True), response.text
