"""Telling a user how to get what an extra brings."""

import re
import shlex
import sys
from importlib.metadata import requires
from importlib.util import find_spec


def lacking(extra: str, *modules: str) -> str | None:
    """If one of `modules` isn't installed: its name, and the command that installs `extra`.

    The command names this interpreter and the extra's own requirements. kvcomm isn't on PyPI, so another environment's
    pip, asked for it by name, would find nothing or a stranger's package.
    """
    if not (missing := [name for name in modules if not find_spec(name)]):
        return None
    declared = (each.partition(";") for each in requires("kvcomm") or ())
    wanted = [requirement.strip() for requirement, _, marker in declared if re.search(f"extra == .{extra}.$", marker)]
    command = shlex.join([sys.executable, "-m", "pip", "install", *wanted])
    return f"{missing[0]}, of the extra kvcomm[{extra}]; install that with: {command}"
