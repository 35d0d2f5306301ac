"""The incremental detokeniser, against the tokenizer's own decoding."""

from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE

from kvcomm.prompt.reply import ReplyText, Vocabulary, plain_text
from tests.support import tokenizer

TEXTS = st.text("ab 🙂é\n", max_size=20)
PIECES = ["a", "Hi", "▁bye", "▁", "<0x0A>", "<0xF0>", "<0x9F>", "<0x99>", "<0x82>", "<0xC3>", "<0xA9>", "</s>"]


@cache
def byte_fallback():
    """As Llama 2's, Mistral's and Gemma's."""
    backend = Tokenizer(BPE({piece: at for at, piece in enumerate(PIECES)}, [], byte_fallback=True))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    backend.decoder = decoders.Sequence(list(steps))
    backend.add_special_tokens(["</s>"])
    return backend


def read(ids, stop=(), backend=None, **options):
    reply, pieces = ReplyText(Vocabulary(backend or tokenizer().backend_tokenizer), stop, **options), []
    for token in ids:
        pieces.append(plain_text(reply.push(token)))
        if reply.stopped:
            break
    pieces.append(plain_text(reply.flush()))
    assert "".join(pieces) == reply.text
    return pieces


@given(TEXTS, TEXTS.filter(bool).map(lambda stop: stop[:3]))
def test_pieces_join_to_the_text_before_the_stop_string(text, stop):
    assert "".join(read(tokenizer().encode(text), [stop])) == text.split(stop)[0]


@given(st.lists(st.integers(0, 400), max_size=20))
def test_any_tokens_give_the_stock_decoding(ids):
    assert "".join(read(ids)) == tokenizer().decode(ids, skip_special_tokens=True)


@given(st.lists(st.integers(0, len(PIECES) - 1), max_size=20))
def test_so_do_they_under_byte_fallback(ids):
    assert "".join(read(ids, backend=byte_fallback())) == byte_fallback().decode(ids)


def test_a_wrong_byte_spoils_only_its_run_and_a_stop_string_in_bytes_ends_the_reply_at_once():
    ids = [PIECES.index(each) for each in ("Hi", "<0x0A>", "<0xF0>", "▁bye")]
    assert "".join(read(ids, backend=byte_fallback())) == "Hi\ufffd\ufffd bye"
    assert read(ids, ["\n"], byte_fallback()) == ["Hi", "", ""]


def test_a_continuation_keeps_its_first_space():
    assert [read([2], backend=byte_fallback(), continues=each)[0] for each in (False, True)] == ["bye", " bye"]


def test_text_is_held_only_while_it_could_become_a_stop_string():
    assert read(tokenizer().encode("bam dam fam"), [" dam gam"]) == ["bam", "", " dam fam", ""]


@pytest.mark.parametrize(
    ("stop", "wanted"),
    [("<|im_start|>", "bam"), ("m<|im_start|> d", "ba"), ("<|im_start|>x", "bam dam"), ("<", "bam dam"), ("m d", "ba")],
)
def test_a_stop_string_may_have_a_special_token(stop, wanted):
    assert "".join(read(tokenizer().encode("bam<|im_start|> dam"), [stop])) == wanted
