import pytest
from hypothesis import settings

from kvcomm import LLMChat
from kvcomm_agents.cli import main
from tests import support
from tests.programs import RedisServer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture
def make_llm():
    """Makes chats on tiny models, and closes them after the test."""
    chats = []

    def make(model=None, tokenizer=None, **options):
        chats.append(
            LLMChat(support.tiny_model() if model is None else model, tokenizer or support.tokenizer(), **options)
        )
        return chats[-1]

    yield make
    for chat in chats:
        chat.close()


@pytest.fixture
def llm(make_llm):
    return make_llm()


@pytest.fixture
def kvcomm(capsys):
    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return (status, *capsys.readouterr())

    return run


@pytest.fixture
def redis_server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(params=["disk", "redis"])
def location(request, tmp_path):
    """A store that outlives an engine."""
    return str(tmp_path / "store") if request.param == "disk" else request.getfixturevalue("redis_server").url


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    support.tiny_model().save_pretrained(folder)
    support.tokenizer().save_pretrained(folder)
    return str(folder)
