"""Whether code that was written for one listing of the public surface works with another."""

import ast
import re
from dataclasses import dataclass
from inspect import Parameter

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_REQUIRED = Parameter.empty
# Keys that kvcomm writes and users only read, so a new one needs no default.
_WRITTEN = ("key start ", "key result ", "key call ", "key span ")


@dataclass(frozen=True)
class Entry:
    """What a line says of one name."""

    line: str
    parameters: tuple[Parameter, ...] | None = None
    bases: frozenset[str] = frozenset()
    default: str | None = None
    required: bool = False
    variable: str | None = None  # of the environment


def breaks(released, current):
    """A line for each thing that would stop working."""
    old, new = _entries(released), _entries(current)
    found = []
    for name, was in old.items():
        now = new.get(name) or _inherited(name, new)
        found += [f"{name}: {each}" for each in (_changes(name, was, now) if now else ["it is gone"])]
    for name, now in new.items():
        if name not in old and now.required and not name.startswith(_WRITTEN) and _owner_is_in(old, name):
            found.append(f"{name}: it is new and required")
    return found


def _owner_is_in(entries, name):
    kind, _, rest = name.partition(" ")
    if kind == "member":
        return f"class {rest.rpartition('.')[0]}" in entries
    owner = rest.rpartition(" ")[0]
    return f"command {owner}" in entries if kind == "flag" else any(e.startswith(f"key {owner} ") for e in entries)


def _entries(lines):
    entries = {}
    for line in lines:
        for name, entry in _flag(line, entries) if line.startswith("flag ") else _other(line):
            entries[name] = entry
    return entries


def _flag(line, earlier):
    """Each spelling is a name of its own, and arguments are known by their place."""
    pattern = r"(.+?) (ARGUMENT|-\S+)(?: = (.*?))?( \(required\))?(?: \(([A-Z_]+)\))?"
    command, spellings, default, required, variable = re.fullmatch(pattern, line).groups()
    if spellings == "ARGUMENT":
        spellings += str(1 + sum(name.startswith(f"{command} ARGUMENT") for name in earlier))
    names = [f"{command} {each}" for each in spellings.split("/")]
    return [(name, Entry(line, default=default, required=bool(required), variable=variable)) for name in names]


def _other(line):
    if line.endswith(" (required)"):
        return [(line.removesuffix(" (required)"), Entry(line, required=True))]
    if line.startswith(("class ", "def ", "member ", "returned ")) and not re.match(r"\S+ [\w.]+ = ", line):
        name, signature, bases = re.fullmatch(r"(\S+ [\w.]+)(\(.*\))?(?: < (.*))?", line).groups()
        return [(name, Entry(line, signature and _parameters(signature), frozenset(re.findall(r"\w+", bases or ""))))]
    name, _, default = line.partition(" = ")
    return [(name, Entry(line, default=default or None, required=line.startswith("key ") and not default))]


def _parameters(signature):
    """Defaults are kept as text."""
    source = re.sub(r"=(<[^>]*>)", lambda found: f"={found[1]!r}", signature)
    listed = ast.parse(f"def _{source}: ...").body[0].args
    defaults = [None] * (len(listed.posonlyargs + listed.args) - len(listed.defaults)) + listed.defaults
    kinds = [Parameter.POSITIONAL_ONLY] * len(listed.posonlyargs) + [Parameter.POSITIONAL_OR_KEYWORD] * len(listed.args)
    found = [
        *zip(listed.posonlyargs + listed.args, kinds, defaults, strict=True),
        *zip(listed.kwonlyargs, [Parameter.KEYWORD_ONLY] * len(listed.kwonlyargs), listed.kw_defaults, strict=True),
        *((each, kind, None) for each, kind in zip((listed.vararg, listed.kwarg), _VARIADIC, strict=True) if each),
    ]
    return tuple(
        Parameter(each.arg, kind, default=ast.unparse(default) if default else _REQUIRED)
        for each, kind, default in found
    )


def _inherited(name, entries):
    """A class doesn't list the members that it has from a public base."""
    owner, _, member = name.partition(" ")[2].rpartition(".")
    if not name.startswith("member ") or f"class {owner}" not in entries:
        return None
    endings = tuple(f".{base}.{member}" for base in entries[f"class {owner}"].bases)
    return next((each for key, each in entries.items() if key.startswith("member ") and key.endswith(endings)), None)


def _changes(name, was, now):
    if name.startswith("format ") or (name.endswith(" version") and name.startswith(_WRITTEN)):
        if int(now.default) < int(was.default):
            yield f"its version fell from {was.default} to {now.default}"
        return
    if now.required and not was.required:
        yield "it is now required"
    elif now.default != was.default and not was.required and not _same_but_for_new_fields(was.default, now.default):
        yield f"its default or value was {was.default}, and is {now.default}"
    if was.variable not in (None, now.variable):
        yield f"it no longer reads {was.variable}"
    yield from (f"it is no longer a {base}" for base in sorted(was.bases - now.bases))
    if (was.parameters is None) != (now.parameters is None):
        yield f"it was `{was.line}`, and is `{now.line}`"
    elif was.parameters is not None:
        yield from _changed_parameters(was.parameters, now.parameters)


def _same_but_for_new_fields(was, now):
    """Of defaults that are themselves settings, such as `Options(a=1)`."""
    old, new = (re.fullmatch(r"[A-Z]\w*\((\w+=.*)\)", each or "") for each in (was, now))
    return bool(old and new) and set(old[1].split(", ")) <= set(new[1].split(", "))


def _changed_parameters(old, new):
    places, names = [each for each in new if each.kind in _POSITIONAL], {e.name: e for e in new if e.kind in _NAMED}
    kept = set()
    for at, was in enumerate(old):
        if was.kind in _VARIADIC:
            if not any(each.kind == was.kind for each in new):
                yield f"{was} is gone"
            continue
        in_place = places[at] if at < len(places) else None
        now = in_place if was.kind == Parameter.POSITIONAL_ONLY else names.get(was.name)
        if now is None:
            yield f"{was.name} is gone"
            continue
        kept.add(now.name)
        if was.kind in _POSITIONAL and now is not in_place:
            yield f"{was.name} is no longer argument {at + 1}"
        if was.default not in (_REQUIRED, now.default):
            yield f"{was.name} no longer defaults to {was.default}"
    for each in (each for each in new if each.name not in kept and each.kind not in _VARIADIC):
        if each.default is _REQUIRED:
            yield f"{each.name} is new and required"
        elif each.kind in _POSITIONAL and any(was.kind == Parameter.VAR_POSITIONAL for was in old):
            yield f"{each.name} takes an argument that went to *"
