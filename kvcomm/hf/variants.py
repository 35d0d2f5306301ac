"""What a model computes depends on its adapters and, under LongRoPE, on the sequence's length."""

import threading
from dataclasses import dataclass
from typing import Any

from kvcomm.hf.adapters import Adapters, unwrapped
from kvcomm.hf.configs import check_causal, context_length, rope_switch
from kvcomm.hf.forward import Forward
from kvcomm.hf.probe import Findings, probe
from kvcomm.hf.views import long_view, view
from kvcomm.kv.layout import KVLayout


@dataclass(frozen=True, eq=False)
class Variant:
    """One function from tokens to KV. No KV passes between variants with different tags."""

    tag: str  # empty for the plain model
    forward: Forward
    layout: KVLayout
    longest: int  # of its sequences
    beyond: "Variant | None" = None  # for longer ones


class Variants:
    """Those of one model. Safe for any thread."""

    def __init__(self, model: Any) -> None:
        self.model = unwrapped(model)
        check_causal(self.model)
        self._length, self._switch = context_length(self.model.config), rope_switch(self.model.config)
        # A pass loads offloaded weights into their modules and drops them again, so two can't share modules.
        offloaded = any(weight.is_meta for weight in self.model.parameters())
        runnable = view(self.model) if offloaded else self.model
        self.findings: Findings = probe(runnable, self._switch or self._length)
        self._long = probe(long_view(self.model, self._switch), self._length) if self._switch else self.findings
        if self._long.obstacle and not self.findings.obstacle:
            self.findings = self.findings.unmoved(f"past {self._switch:,} tokens, {self._long.obstacle}")
        self._plain = self._variant("", runnable)
        self._adapted: dict[tuple[str, ...], tuple[object, Variant]] = {}
        self._lock = threading.Lock()

    def select(self, adapter: str | None = None, length: int = 0) -> Variant:
        """For a prompt of `length` tokens, under `adapter`, or else under the adapters that are active now."""
        chosen = Adapters.choose(self.model, adapter)
        variant = self._with(chosen) if chosen else self._plain
        return variant.beyond if variant.beyond and length > variant.longest else variant

    def layout_for(self, length: int) -> KVLayout:
        return (self._long if self._switch and length > self._switch else self.findings).layout

    def _with(self, adapters: Adapters) -> Variant:
        signature = adapters.signature()
        with self._lock:
            known = self._adapted.get(adapters.names)
            if known is None or known[0] != signature:
                # A view keeps its weights alive, so those of deleted adapters go.
                held = self.model.peft_config.keys()
                self._adapted = {names: each for names, each in self._adapted.items() if held >= set(names)}
                known = self._adapted[adapters.names] = signature, self._variant(adapters.tag(), adapters.view())
            return known[1]

    def _variant(self, tag: str, model: Any) -> Variant:
        beyond, layout = None, self.findings.layout
        if self._switch:
            forward = Forward(long_view(model, self._switch), self._long.layout)
            beyond = Variant(f"{tag} long".lstrip(), forward, self._long.layout, self._length)
        return Variant(tag, Forward(model, layout), layout, self._switch or self._length, beyond)
