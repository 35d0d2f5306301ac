"""Learned state as one safetensors file. docs/policies.md describes the format."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path
from typing import Any
from uuid import uuid4

from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save, save_file
from torch import Tensor

from kvcomm.backends.hf.weights import tensor_digest
from kvcomm.cache.layout import KV, KVLayout
from kvcomm.errors import ConfigError, first_line
from kvcomm.reuse.attention_prior import PLACES
from kvcomm.reuse.calibration import Calibration
from kvcomm.reuse.estimator import KLEstimator, Tally
from kvcomm.reuse.observation import Observation, Route, Signature
from kvcomm.reuse.regression import Moments

VERSION = 2
_FORMAT = "kvcomm learned state"
_ANCHOR_PARTS = ("signature", "change", "literal")
_loaded_sources = count(-1, -1)  # no segment has such a serial, so no stored text passes for a loaded anchor's own


@dataclass(frozen=True, eq=False)
class State:
    """What an engine has learned, apart from the engine."""

    ledgers: dict[Route, KLEstimator]
    moments: dict[Route, Moments]
    anchors: dict[Route, tuple[Observation, ...]]
    calibrations: dict[str, Calibration]
    contains: list[str] = field(default_factory=list)  # the checksums of files that were merged into it

    def only(self, wanted: Callable[[str], bool]) -> "State":
        """With the salts that are `wanted`."""

        def kept(by_route: dict[Route, Any]) -> dict[Route, Any]:
            return {route: each for route, each in by_route.items() if wanted(route.salt)}

        calibrations = {salt: each for salt, each in self.calibrations.items() if wanted(salt)}
        return State(kept(self.ledgers), kept(self.moments), kept(self.anchors), calibrations, self.contains)

    def with_salts(self, renamed: Callable[[str], str]) -> "State":
        def moved(by_route: dict[Route, Any]) -> dict[Route, Any]:
            return {route._replace(salt=renamed(route.salt)): each for route, each in by_route.items()}

        calibrations = {renamed(salt): each for salt, each in self.calibrations.items()}
        return State(moved(self.ledgers), moved(self.moments), moved(self.anchors), calibrations, self.contains)


@dataclass(frozen=True)
class Reader:
    """The model that a file is read for. Version 1 knew no variants, so its salts become scopes of the current one."""

    layout: KVLayout
    fingerprints: Callable[[int], Iterable[str]]  # as files of a given version may have them
    scope: Callable[[str], str]


def write_state(path: Path, state: State, model: str) -> str:
    """Replace the file whole, or not at all. Returns its checksum."""
    tensors, header = _contents(state, model)
    partial = path.parent / f".{uuid4().hex}.partial"
    try:
        save_file(tensors, partial, header)
        os.replace(partial, path)
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"can't write {path}: {getattr(error, 'strerror', None) or first_line(error)}") from None
    finally:
        if os.path.exists(partial):
            partial.unlink()
    return header["checksum"]


def pack_state(state: State, model: str) -> tuple[bytes, str]:
    """The file's bytes, and its checksum."""
    tensors, header = _contents(state, model)
    return save(tensors, header), header["checksum"]


def _contents(state: State, model: str) -> tuple[dict[str, Tensor], dict[str, str]]:
    tensors: dict[str, Tensor] = {}
    routes = []
    for number, route in enumerate(sorted({*state.ledgers, *state.anchors})):
        moments, anchors = state.moments.get(route), state.anchors.get(route, ())
        tensors.update((f"{number}.sums.{at}", total) for at, total in enumerate(moments.sums if moments else ()))
        tensors.update({f"{number}.regard.0": moments.regard} if moments else {})
        for index, anchor in enumerate(anchors):
            tensors[f"{number}.anchor.{index}.signature.0"] = anchor._signature.values
            for part, kv in (("change", anchor._change), ("literal", anchor._literal)):
                tensors.update((f"{number}.anchor.{index}.{part}.{at}", each) for at, each in enumerate(_flat(kv)))
        routes.append(
            {
                **route._asdict(),
                "ledger": asdict(state.ledgers[route]) if route in state.ledgers else None,
                "observations": moments.observations if moments else 0,
                "anchors": [{"uses": anchor.uses, "literal": anchor._literal_tokens.hex()} for anchor in anchors],
            }
        )
    calibrations = {salt: asdict(calibration) for salt, calibration in state.calibrations.items()}
    index_text = json.dumps({"routes": routes, "calibrations": calibrations, "contains": state.contains})
    # Copies, because safetensors refuses tensors that share an allocation.
    tensors = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    checksum = _checksum(index_text, tensors)
    return tensors, {
        "format": _FORMAT,
        "version": str(VERSION),
        "model": model,
        "index": index_text,
        "checksum": checksum,
    }


def read_state(path: Path, reader: Reader, most_bytes: int) -> tuple[State, str]:
    """The file's state, checked whole, and its checksum."""
    if not os.path.isfile(path):
        raise ConfigError(f"can't read {path}: it is {'a folder' if os.path.isdir(path) else 'not there'}")
    with _explained(path), safe_open(path, "pt") as file:
        header = file.metadata() or {}
        _check_header(path, header, reader)
        _check_size(path, path.stat().st_size, most_bytes)
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (it is no dict)
        return _checked(path, header, tensors, reader, most_bytes)


def unpack_state(data: bytes, name: str, reader: Reader, most_bytes: int) -> tuple[State, str]:
    """The same for a file's bytes, from which the safetensors library reads no metadata."""
    with _explained(name):
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
        _check_header(name, header, reader)
        _check_size(name, len(data), most_bytes)
        return _checked(name, header, load(data), reader, most_bytes)


@contextmanager
def _explained(path: Path | str) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except OSError as error:
        raise ConfigError(f"can't read {path}: {error.strerror or first_line(error)}") from None
    except (SafetensorError, ValueError, LookupError, TypeError, RuntimeError) as error:
        raise ConfigError(f"{path} is damaged, or isn't kvcomm's learned state: {first_line(error)}") from None


def _checked(
    path: Path | str, header: dict[str, str], tensors: dict[str, Tensor], reader: Reader, most_bytes: int
) -> tuple[State, str]:
    if _checksum(header["index"], tensors) != header["checksum"]:
        raise ValueError("its checksum is wrong")
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise ValueError("it holds values that aren't numbers")
    state = _parse(json.loads(header["index"]), tensors, reader.layout)
    anchor_bytes = sum(anchor.nbytes for anchors in state.anchors.values() for anchor in anchors)
    _check_size(path, anchor_bytes + sum(moments.fitted_bytes for moments in state.moments.values()), most_bytes)
    return state.with_salts(reader.scope) if header["version"] == "1" else state, header["checksum"]


def _check_header(path: Path | str, header: dict[str, str], reader: Reader) -> None:
    if header.get("format") != _FORMAT:
        raise ConfigError(f"{path} is a safetensors file, but not kvcomm's learned state")
    if header["version"] not in map(str, range(1, VERSION + 1)):
        raise ConfigError(f"{path} has format version {header['version']!r:.20}; this kvcomm reads 1 to {VERSION}")
    if header["model"] not in reader.fingerprints(int(header["version"])):
        raise ConfigError(f"{path} was learned on another model: its weights, dtype or position settings differ")


def _check_size(path: Path | str, nbytes: int, most_bytes: int) -> None:
    if nbytes > most_bytes:
        raise ConfigError(
            f"{path} needs at least {nbytes:,} bytes, and learned state may take half of `memory`, {most_bytes:,}"
        )


def _checksum(index_text: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(index_text.encode())
    for name in sorted(tensors):
        digest.update(name.encode() + tensor_digest(tensors[name]))
    return digest.hexdigest()


def _parse(index: dict[str, Any], tensors: dict[str, Tensor], layout: KVLayout) -> State:
    groups: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        group, _, place = name.rpartition(".")
        groups[group][int(place)] = tensor

    calibrations = {
        salt: Calibration(each["calls"], tuple(each["recall"])) for salt, each in index["calibrations"].items()
    }
    state = State({}, {}, {}, calibrations, list(index["contains"]))
    for number, entry in enumerate(index["routes"]):
        route = Route(*(entry[name] for name in Route._fields))
        if ledger := entry["ledger"]:
            state.ledgers[route] = KLEstimator(**{**ledger, "tally": Tally(**ledger["tally"])})
        if entry["observations"]:
            found = groups[f"{number}.sums"]
            sums = (found[at].view(shape).to(device) for at, (shape, device) in enumerate(Moments.shapes(layout)))
            regard = groups[f"{number}.regard"][0].view(2, PLACES)
            state.moments[route] = Moments(tuple(sums), regard, entry["observations"])
        anchors = []
        for at, each in enumerate(entry["anchors"]):
            signature, change, literal = (groups[f"{number}.anchor.{at}.{part}"] for part in _ANCHOR_PARTS)
            values = signature[0].to(layout.layers[0].values.device)
            anchor = Observation._of(
                layout,
                Signature.from_values((next(_loaded_sources), 0), values),
                _kv(layout, change),
                bytes.fromhex(each["literal"]),
                _kv(layout, literal) if literal else None,
            )
            anchor.uses = each["uses"]
            anchors.append(anchor)
        if anchors:
            state.anchors[route] = tuple(anchors)
    return state


def _flat(kv: KV | None) -> list[Tensor]:
    return [tensor for layer in kv.layers for tensor in layer] if kv else []


def _kv(layout: KVLayout, tensors: dict[int, Tensor]) -> KV:
    kv = layout.allocate(tensors[0].shape[2])
    for at, target in enumerate(_flat(kv)):
        target.copy_(tensors[at])
    return kv
