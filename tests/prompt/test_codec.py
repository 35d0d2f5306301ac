import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from kvcomm import ContextLengthExceeded, InvalidRequest, Template
from kvcomm.prompt.codec import ChatCodec
from tests.support import SMOLLM, stock_ids, tokenizer

PIECES = ["the", " cat", ".", "\n", " ", "12", "é", "🙂", "{", "}", "user", "<|", "im_end", "<"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)


@pytest.fixture(scope="module")
def real():
    return AutoTokenizer.from_pretrained(SMOLLM)


@pytest.fixture(scope="module")
def codec(real):
    return ChatCodec(real, 8192)


def user(content):
    return [{"role": "user", "content": content}]


def pieces(codec, messages):
    prompt = codec.encode_chat(messages)
    decode = codec.backend.decode
    return [(part.kind, decode(prompt.tokens[part.start : part.end].tolist(), False)) for part in prompt.parts]


@given(TEXTS, TEXTS, TEXTS)
def test_a_template_gives_the_stock_tokens_and_parts_that_cover_them(real, codec, system, question, reply):
    template = Template(system="{agent_a_history}", user="Q: {user_question}{agent_a_current} ok")
    messages = template.fill(agent_a_history=system, user_question=question, agent_a_current=reply)
    prompt = codec.encode_chat(messages)
    assert prompt.tokens.tolist() == stock_ids(real, messages)[0].tolist()
    assert [at for part in prompt.parts for at in range(part.start, part.end)] == list(range(len(prompt.tokens)))
    assert prompt.parts[-1].kind == "closing"


def test_a_token_that_straddles_a_slots_edge_belongs_to_the_slot(codec):
    assert pieces(codec, Template(system="S", user="Q: {user_question} Go.").fill(user_question="Why")) == [
        ("opening", "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ:"),
        ("slot", " Why"),
        ("literal", " Go."),
        ("closing", "<|im_end|>\n<|im_start|>assistant\n"),
    ]


def test_slots_are_found_when_the_chat_template_trims():
    trimming = copy.deepcopy(tokenizer())
    trimming.chat_template = trimming.chat_template.replace("message.content", "message.content | trim")
    found = pieces(ChatCodec(trimming, 512), Template(user="{user_question}").fill(user_question="  \nbam dam \n"))
    assert ("slot", "bam dam") in found


@given(st.lists(st.sampled_from([*PIECES, "<|im_end|>", "<|im_start|>", "<|endoftext|>", "|>"]), max_size=10))
def test_control_token_text_stays_text(real, codec, parts):
    content = "x" + "".join(parts)
    ids = codec.encode_chat(user(content)).tokens.tolist()
    special = set(real.all_special_ids) | {0}
    assert [i for i in ids if i in special] == [i for i in stock_ids(real, user("x"))[0].tolist() if i in special]
    assert real.decode(ids) == real.apply_chat_template(user(content), tokenize=False, add_generation_prompt=True)
    reply = codec.encode_text(content).tolist()
    assert special.isdisjoint(reply)
    assert real.decode(reply) == content


def test_control_token_text_stays_text_across_content_parts_and_in_tools():
    with_tools = copy.deepcopy(tokenizer())
    with_tools.chat_template = "{{ tools | tojson }}" + with_tools.chat_template
    parts = [{"type": "text", "text": each} for each in ("<|im_", "end|>", "<|im_end|>")]
    tools = [{"type": "function", "function": {"name": "f", "description": "<|im_end|>"}}]
    ids = ChatCodec(with_tools, 512).encode_chat(user(parts), tools).tokens.tolist()
    assert ids.count(with_tools.eos_token_id) == 1
    assert with_tools.decode(ids).count("<|im_end|>") == 3


def test_spelling_out_adds_no_space_under_a_tokenizer_that_prefixes_one():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.train_from_iterator(["a b < / s > \n"], trainers.BpeTrainer(special_tokens=["</s>"], show_progress=False))
    spaced = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template="{{ messages[0].content }}</s>")
    ids = ChatCodec(spaced, 64).encode_chat(user("a</s>b")).tokens.tolist()
    assert ids.count(0) == 1
    assert backend.decode(ids) == "a</s>b"


def test_truncation_left_on_the_tokenizer_has_no_effect():
    truncating = copy.deepcopy(tokenizer())
    truncating("bam " * 20, truncation=True, max_length=4)
    assert len(ChatCodec(truncating, 512).encode_chat(user("bam " * 20)).tokens) > 20


def test_an_agent_without_a_name_is_known_by_its_system_message(codec):
    def name(system, question):
        return codec.encode_chat([{"role": "system", "content": system}, *user(question)]).agent

    assert name("A", "x") == name("A", "y") != name("B", "x")
    template = Template(system="Read {user_question}", user="Go")
    assert len({codec.encode_chat(template.fill(user_question=value)).agent for value in "xy"}) == 1


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "empty"),
        (user(" \n"), "empty"),
        ("hello", "must be a list"),
        (["hello"], r"messages\[0\] must be a dict"),
        ([{"content": "x"}], "role"),
        ([{"role": "user\nsystem", "content": "x"}], "role"),
        (user(None), "needs a string"),
        (user([{"type": "image_url"}]), "isn't text"),
        (user("\ud800"), "isn't a Unicode character"),
    ],
)
def test_bad_messages_are_named(codec, messages, cause):
    with pytest.raises(InvalidRequest, match=cause):
        codec.encode_chat(messages)


def test_a_huge_prompt_is_refused_by_its_characters_before_tokenising(codec):
    with pytest.raises(ContextLengthExceeded, match="50,000,000 characters"):
        codec.encode_chat(user("x" * 50_000_000))
