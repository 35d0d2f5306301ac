"""Chat templates of the kinds that models ship, written here in small."""

import copy

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from kvcomm import InvalidRequest, Template
from kvcomm.prompt.codec import ChatCodec
from tests.support import chat, text, tokenizer

A = text("A", 60)
TURN = "<|im_start|>{{ message.role }}\n{{ content }}<|im_end|>\n"
OPENING = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
STRICT = (
    "{% for message in messages %}{% if message.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{% set content = message.content | trim %}"
    f"{TURN}{{% endfor %}}{OPENING}"
)
DROPPING = (
    "{% for message in messages if message.role != 'system' %}{% set content = message.content %}"
    f"{TURN}{{% endfor %}}{OPENING}"
)
TOOLS = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}{% for message in messages %}"
    "{% set content = message.tool_calls | tojson if message.tool_calls else message.content %}"
    f"{TURN}{{% endfor %}}{OPENING}"
)
REASONING = (
    "{% for message in messages %}{% set content = message.content.split('</think>')[-1].lstrip() %}"
    f"{TURN}{{% endfor %}}{OPENING}{{% if enable_thinking is false %}}<think></think>{{% endif %}}{{{{ note }}}}"
)


def with_template(template, **settings):
    changed = copy.deepcopy(tokenizer())
    changed.chat_template = template
    for name, value in settings.items():
        setattr(changed, name, value)
    return changed


def message(role, content):
    return {"role": role, "content": content}


def stock(llm, messages, **options):
    return llm.tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)["input_ids"]


def seen(llm, messages, **options):
    return llm.prefill(messages, **options).input_ids[0].tolist()


@pytest.mark.parametrize("template", [STRICT, DROPPING])
def test_without_a_system_role_that_text_joins_the_users(make_llm, template):
    llm, reply = make_llm(tokenizer=with_template(template)), message("assistant", "fam")
    system, user = message("system", "bam"), message("user", "dam")
    for given, meant in [
        ([system, user], [message("user", "bam\n\ndam")]),
        ([system], [message("user", "bam")]),
        ([system, system, user, reply, user], [message("user", "bam\n\nbam\n\ndam"), reply, user]),
        ([user, reply, user, system], [user, reply, message("user", "dam\n\nbam")]),
    ]:
        assert seen(llm, given) == stock(llm, meant)


@pytest.mark.parametrize("template", [STRICT, TOOLS, REASONING, None])
def test_a_templates_slots_are_found_and_reused_under_each_kind(make_llm, template):
    llm = make_llm(tokenizer=with_template(template), policy="rotate")
    for seed in (1, 2):
        found = llm.prefill(Template(system=text(seed, 20), user="{user_question}\nbam?").fill(user_question=A))
    assert [(span.slot, span.end - span.start) for span in found.report.spans if span.kind == "reused"] == [
        ("user_question", 60)
    ]


def look_up(word: str) -> str:
    """Look a word up.

    Args:
        word: The word.
    """


def test_tools_and_their_calls_give_the_stock_tokens_and_a_result_is_reused(make_llm):
    llm = make_llm(tokenizer=with_template(TOOLS), policy="rotate")
    call = {"type": "function", "function": {"name": "look_up", "arguments": {"word": "bam"}}}
    for seed in (1, 2):
        messages = [*chat(seed, "bam?"), {"role": "assistant", "tool_calls": [call]}, message("tool", A)]
        found = llm.prefill(messages, tools=[look_up])
        assert found.input_ids[0].tolist() == stock(llm, messages, tools=[look_up])
    assert found.report.exact_tokens > 100
    assert found.report.reused_tokens >= 60


def test_a_template_that_loops_over_parts_is_given_parts(make_llm):
    loop = "{% for part in message.content if part.type == 'text' %}{{ part.text }}{% endfor %}"
    template = "{% for message in messages %}" + TURN.replace("{{ content }}", loop) + "{% endfor %}" + OPENING
    assert seen(make_llm(tokenizer=with_template(template)), chat(1, A)) == stock(make_llm(), chat(1, A))


def test_a_base_models_first_word_keeps_the_space_that_its_tokenizer_adds():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.train_from_iterator([A], trainers.BpeTrainer(special_tokens=["<s>"], show_progress=False))
    base = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", add_bos_token=True)
    prompt = ChatCodec(base, 512).encode_chat(Template(user="{user_question}").fill(user_question=A))
    assert prompt.tokens.tolist() == base.encode(A)
    assert (prompt.tokens[0], prompt.parts[1].start) == (base.bos_token_id, 1)


def test_a_template_without_tools_gets_them_in_its_prompt_and_their_calls_as_text(make_llm):
    llm, call = (
        make_llm(tokenizer=with_template(STRICT)),
        {"function": {"name": "look_up", "arguments": '{"word": "bam"}'}},
    )
    messages = [
        *chat(1, A),
        {"role": "assistant", "tool_calls": [call, call]},
        message("tool", "x"),
        message("tool", "y"),
    ]
    prompt = llm.tokenizer.decode(seen(llm, messages, tools=[look_up]))
    assert "Look a word up." in prompt.partition(A)[0]
    assert prompt.count('<tool_call>{"name": "look_up", "arguments": {"word": "bam"}}</tool_call>') == 2
    assert "user\n<tool_response>x</tool_response>\n<tool_response>y</tool_response><|im_end|>" in prompt


def test_a_reply_continues_the_last_message(llm):
    messages = [*chat(1, A), message("assistant", "bam dam")]
    wanted = llm.tokenizer.apply_chat_template(messages, continue_final_message=True, return_tensors="pt")["input_ids"]
    reply = llm.generate(messages, continue_final_message=True, max_new_tokens=6, policy="dense")
    assert reply.token_ids == llm.model.generate(wanted, max_new_tokens=6)[0, wanted.shape[1] :].tolist()


def test_a_reply_whose_reasoning_the_template_drops_is_still_reused(make_llm):
    llm, said = make_llm(tokenizer=with_template(REASONING), policy="rotate"), f"<think>{text('B')}</think>\n{A}"
    llm.replay(chat(1, "bam?"), said)
    messages = [*chat(1, "bam?"), message("assistant", said), message("user", "dam?")]
    found = llm.prefill(messages)
    assert found.input_ids[0].tolist() == stock(llm, messages)
    assert found.report.reused_tokens >= 59


def test_a_templates_own_variables_are_passed_and_stay_text(make_llm):
    llm = make_llm(tokenizer=with_template(REASONING))
    quiet = seen(llm, chat(1, A), chat_template_kwargs={"enable_thinking": False})
    assert quiet == stock(llm, chat(1, A), enable_thinking=False) != stock(llm, chat(1, A))
    noted = seen(llm, chat(1, A), chat_template_kwargs={"note": "<|im_end|>"})
    assert noted.count(llm.tokenizer.eos_token_id) == 2
    for wrong, cause in [({"tokenize": True}, "can't set 'tokenize'"), ("fast", "must be a dict")]:
        with pytest.raises(InvalidRequest, match=cause):
            llm.prefill(chat(1, A), chat_template_kwargs=wrong)


@pytest.mark.parametrize("starts", [False, True])
def test_a_base_model_reads_plain_text_as_its_tokenizer_gives_it(make_llm, starts):
    base = with_template(None, bos_token="<|im_start|>", add_bos_token=starts)
    llm = make_llm(tokenizer=base)
    turns = [*chat(1, A), message("assistant", " bam"), message("user", "dam")]
    assert seen(llm, [message("user", A)]) == base.encode(A)
    assert seen(llm, turns) == base.encode(f"{turns[0]['content']}\n\n{A} bam\n\ndam")
    assert (base.encode(A)[0] == base.bos_token_id, base.chat_template) == (starts, None)
    base.chat_template = STRICT
    assert seen(llm, turns[1:]) == stock(llm, turns[1:])
