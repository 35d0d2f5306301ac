"""What a model computes depends on its adapters and, under LongRoPE, on the sequence's length."""

import re
import threading
from dataclasses import dataclass, replace
from typing import Any

from kvcomm.backends.hf.adapters import AdapterChoice, Adapters, unwrapped
from kvcomm.backends.hf.configs import check_causal, context_length, rope_switch
from kvcomm.backends.hf.forward import Forward
from kvcomm.backends.hf.graphs import Graphs
from kvcomm.backends.hf.linear import state_of
from kvcomm.backends.hf.probe import ModelCapabilities, probe
from kvcomm.backends.hf.tuning import Tuning
from kvcomm.backends.hf.views import long_view, view
from kvcomm.backends.hf.weights import is_offloaded
from kvcomm.cache.layout import KVLayout


@dataclass(frozen=True, eq=False)
class Variant:
    """One function from tokens to KV. No KV passes between variants with different tags."""

    tag: str  # empty for the plain model
    forward: Forward
    layout: KVLayout
    longest: int  # of its sequences
    beyond: "Variant | None" = None  # for longer ones
    graphs: Graphs | None = None


def is_portable(tag: str) -> bool:
    """False once adapters were unloaded, and perhaps merged first: no tag says what the weights are then."""
    return not re.search(r"(^| )unloaded-\d+( long)?$", tag)


class Variants:
    """Those of one model. Safe for any thread."""

    def __init__(self, model: Any) -> None:
        self.model = unwrapped(model)
        check_causal(self.model)
        self._length, self._switch = context_length(self.model.config), rope_switch(self.model.config)
        self.findings: ModelCapabilities = probe(self._runnable(), self._switch or self._length)
        self._long = probe(long_view(self.model, self._switch), self._length) if self._switch else self.findings
        if not self._long.layout.layers:  # a reply may cross the switch, and its sequence can't change its kind
            self.findings = replace(self._long, resumes=self._long.resumes and self.findings.resumes)
        self._lock, self._tuning = threading.Lock(), Tuning()
        self.forget()

    @property
    def name(self) -> str:
        return str(getattr(self.model, "name_or_path", "") or type(self.model).__name__)

    def forget(self) -> None:
        """Take the model as it is now for the plain one. Its views are made anew."""
        with self._lock:
            self._known: dict[tuple[str, ...] | None, tuple[object, Variant]] = {}  # by adapters, with signatures
            self._loaded: tuple[str, ...] = ()  # the adapters that the model had at the last call
            self._unloads = 0

    def tune(self, tuning: Tuning) -> None:
        """For the model without adapters. Its variant is made now, so that no call waits for that."""
        self._tuning = tuning
        self.forget()
        if not getattr(self.model, "peft_config", None):
            self.select()

    def select(self, adapter: AdapterChoice | None = None, length: int = 0) -> Variant:
        """For a prompt of `length` tokens, under `adapter`, or else under the adapters that are active now."""
        chosen = Adapters.choose(self.model, adapter)
        key, signature = (chosen.names, chosen.signature()) if chosen else (None, state_of(self.model))
        with self._lock:
            if (loaded := tuple(self.model.peft_config) if chosen else ()) != self._loaded:
                self._known, self._loaded = {}, loaded  # a view keeps every adapter's weights alive
                self._unloads += not loaded  # they may have been merged first, and then the base is another model
            if key not in self._known or self._known[key][0] != signature:
                tag, model = (chosen.tag(), chosen.view()) if chosen else ("", self._runnable())
                tag = f"{tag} unloaded-{self._unloads}".lstrip() if self._unloads else tag
                self._known[key] = signature, self._variant(tag, model, Tuning() if chosen else self._tuning)
            variant = self._known[key][1]
        return variant.beyond if variant.beyond and length > variant.longest else variant

    def active_adapters(self) -> tuple[str, ...]:
        chosen = Adapters.choose(self.model, None)
        return chosen.names if chosen else ()

    def layout_for(self, length: int) -> KVLayout:
        return (self._long if self._switch and length > self._switch else self.findings).layout

    def _runnable(self) -> Any:
        """A pass loads offloaded weights into their modules and drops them again, so two can't share modules."""
        return view(self.model) if is_offloaded(self.model) else self.model

    def _variant(self, tag: str, model: Any, tuning: Tuning) -> Variant:
        beyond, layout = None, self.findings.layout
        if self._switch:
            forward = Forward(long_view(model, self._switch), self._long.layout)
            beyond = Variant(f"{tag} long".lstrip(), forward, self._long.layout, self._length)
        forward, graphs = tuning.apply(model, layout)
        return Variant(tag, forward, layout, self._switch or self._length, beyond, graphs)
