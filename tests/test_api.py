import re
from pathlib import Path

from tests.support import SAMPLES
from tests.surface import PROTOCOLS, surface

LISTED = (SAMPLES / "api.txt").read_text().splitlines()


def test_what_is_public_is_what_is_listed():
    found = list(surface())
    assert not [line for line in LISTED if line not in found], "these were public, and must keep working"
    assert not [line for line in found if line not in LISTED], "make these private, or run `make api` and document them"


def test_every_public_name_is_in_the_docs():
    page = re.sub(r"(?s)```.*?```", "", (Path(__file__).parents[1] / "docs/api.md").read_text())
    words = set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`]+)`", page))))
    wanted = set()
    for kind, name in (line.split(" ", 1) for line in LISTED):
        if kind in ("class", "member", "def", "constant", "returned", "command", "flag", "route"):
            bare = re.sub(r"=\([^)]*\)|=[^,)]*| < .*|\(required\)|ARGUMENT", "", name)  # without defaults and bases
            wanted.update(re.findall(r"[A-Za-z_-][\w-]*", bare.partition(".")[2] if kind == "returned" else bare))
    assert sorted(wanted - words - {*PROTOCOLS}) == [], "name these in docs/api.md"
