from hypothesis import given
from hypothesis import strategies as st

from kvcomm.prompt.reply import ReplyText
from tests.support import tokenizer

TEXTS = st.text("ab 🙂é\n", max_size=20)


def read(ids, stop=()):
    reply, pieces = ReplyText(tokenizer().backend_tokenizer, stop), []
    for token in ids:
        pieces.append(reply.push(token))
        if reply.stopped:
            break
    pieces.append(reply.flush())
    assert "".join(pieces) == reply.text
    return pieces


@given(TEXTS, TEXTS.filter(bool).map(lambda stop: stop[:3]))
def test_pieces_join_to_the_text_before_the_stop_string(text, stop):
    assert "".join(read(tokenizer().encode(text), [stop])) == text.split(stop)[0]


@given(st.lists(st.integers(0, 400), max_size=20))
def test_any_tokens_give_the_stock_decoding(ids):
    assert "".join(read(ids)) == tokenizer().decode(ids, skip_special_tokens=True)


def test_text_is_held_only_while_it_could_become_a_stop_string():
    assert read(tokenizer().encode("bam dam fam"), [" dam gam"]) == ["bam", "", " dam fam", ""]
