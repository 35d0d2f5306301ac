import pytest

from kvcomm import ConfigError, KVCommConfig


@pytest.mark.parametrize(
    ("memory", "size"), [(5, 5), (2e9, 2 * 10**9), ("2GB", 2 * 10**9), ("1.5 gb", 15 * 10**8), ("512MiB", 2**29)]
)
def test_memory_is_bytes_or_a_size(memory, size):
    assert KVCommConfig(memory=memory).memory == size


@pytest.mark.parametrize("memory", [-1, "-1GB", "lots", "2 apples", "1,5GB", "2GB 500MB", True, [1], float("inf")])
def test_a_wrong_size_is_named(memory):
    with pytest.raises(ConfigError, match="memory"):
        KVCommConfig(memory=memory)


@pytest.mark.parametrize(
    "content", [b"memory: 1MB", b"version: 1\nmemory: 1000000\n", b"\xef\xbb\xbf# mine\r\n\r\nMemory: 1 mb\r\n"]
)
def test_yaml_as_people_save_it(tmp_path, content):
    (tmp_path / "c.yaml").write_bytes(content)
    assert KVCommConfig.from_yaml(tmp_path / "c.yaml") == KVCommConfig(memory="1MB")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"memroy: 1", "unknown key 'memroy'; the keys are memory"),
        (b"version: 2", "format version 2"),
        (b"memory: 1\nmemory: 2", "line 2.*given twice"),
        (b"memory: 1\nMEMORY: 2", "given twice"),
        (b"memory: [", "not valid YAML"),
        (b"memory: !!python/object/apply:os.getcwd []", "not valid YAML"),
        (b"- memory", "key: value"),
        (b"memory: \xff", "c.yaml"),
    ],
)
def test_a_wrong_file_is_one_line_that_names_the_cause(tmp_path, content, cause):
    (tmp_path / "c.yaml").write_bytes(content)
    with pytest.raises(ConfigError, match=cause) as raised:
        KVCommConfig.from_yaml(tmp_path / "c.yaml")
    assert "\n" not in str(raised.value)
