import pytest

from kvcomm import InvalidRequest
from kvcomm_agents.questions import read_questions


def read(tmp_path, content, limit=None):
    (tmp_path / "q.jsonl").write_bytes(content)
    return [(question.text, question.expected) for question in read_questions(tmp_path / "q.jsonl", limit)]


@pytest.mark.parametrize(
    "content",
    [
        '{"question": "é\u2028?", "answer": "2+2 = <<2+2=4>>4\\n#### 4"}\n{"question": "b"}\n',
        '\ufeff\r\n{"Question": "é\u2028?", "ANSWER": 4}\r\n  \r\n{"question ": "b", "id": {"a": [1]}}',
    ],
)
def test_json_lines_as_people_save_them(tmp_path, content):
    assert read(tmp_path, content.encode()) == [("é\u2028?", "4"), ("b", None)]


def test_a_limit_reads_no_further(tmp_path):
    assert read(tmp_path, b'{"question": "a"}\nbroken', limit=1) == [("a", None)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"question": "a"}\n\n{"question": ', "line 3: expected one JSON object"),
        (b'[{"question": "a"}]', "line 1: expected one JSON object"),
        (b'{"prompt": "a"}', "the keys here are .'prompt'."),
        (b'{"question": " "}', "isn't empty"),
        (b'{"question": "a", "question": "b"}', "given twice"),
        ('{"question": "é"}'.encode("utf-16"), "save it as UTF-8"),
        (b"\n", "no questions"),
    ],
)
def test_a_wrong_file_is_named_with_its_line(tmp_path, content, cause):
    with pytest.raises(InvalidRequest, match=cause):
        read(tmp_path, content)
