"""ModelRunner: the back end that runs a transformers model."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from kvcomm.backends.base import AdapterChoice, Backend, BatchItem, GenerationDefaults, Interrupted, Snapshot, Variant
from kvcomm.backends.hf.adapters import Adapters
from kvcomm.backends.hf.caches import copy_cache, to_dynamic_cache
from kvcomm.backends.hf.configs import context_length, generation_defaults
from kvcomm.backends.hf.fingerprint import fingerprint, fingerprints_v1, model_id
from kvcomm.backends.hf.forward import Forward
from kvcomm.backends.hf.ragged import NotRagged
from kvcomm.backends.hf.variants import Variants
from kvcomm.cache.layout import KVLayout
from kvcomm.cache.pool import Allocation
from kvcomm.errors import ModelError
from kvcomm.steps import step


class ModelRunner(Backend):
    """Runs a batch as one ragged pass for each variant, or an item at a time if the model can't take that.

    A probe ends early, so it has a pass of its own.
    """

    def __init__(self, model: Any, graphs: bool = False) -> None:
        self.model = model.eval() if isinstance(model, torch.nn.Module) else model  # as given: perhaps a `PeftModel`
        self.variants = Variants(model, graphs)
        self.name, self.capabilities = self.variants.name, self.variants.capabilities
        self.architecture = type(self.variants.model).__name__
        self.context_length, self.replays_graphs = context_length(model.config), self.variants.replays_graphs

    def run(self, batch: Sequence[BatchItem], interrupt: Callable[[], bool]) -> list[Tensor | Exception]:
        passes: dict[Hashable, list[BatchItem]] = defaultdict(list)
        for item in batch:
            passes[item.variant if item.variant.model.ragged and item.last_layer is None else item].append(item)
        results: dict[BatchItem, Tensor | Exception] = {}
        for items in passes.values():
            results.update(zip(items, self._pass(items, interrupt), strict=True))
        return [results[item] for item in batch]

    def _pass(self, items: list[BatchItem], interrupt: Callable[[], bool]) -> Sequence[Tensor | Exception]:
        forward: Forward = items[0].variant.model
        try:
            if self.model.training:
                raise ModelError(
                    "the model is in training mode, where dropout would spoil stored KV; call model.eval()"
                )
            with step("pass" if items[0].last_layer is None else "probe"):
                return forward(items, interrupt)
        except NotRagged:  # as a hook that was added after the probe may make it
            forward.ragged = False
        except Exception as error:
            if len(items) == 1 or isinstance(error, Interrupted):
                return [error] * len(items)
        return [self._pass([item], interrupt)[0] for item in items]  # alone, each finds out whose fault it was

    def variant(self, adapter: AdapterChoice | None = None, length: int = 0) -> Variant:
        return self.variants.select(adapter, length)

    def active_adapters(self) -> tuple[str, ...]:
        return chosen.names if (chosen := Adapters.choose(self.variants.model, None)) else ()

    def layout_for(self, length: int) -> KVLayout:
        return self.variants.layout_for(length)

    def generation_defaults(self) -> GenerationDefaults:
        return generation_defaults(self.model)

    def snapshot(self, kv: Allocation) -> Snapshot:
        return copy_cache(kv.own_cache)

    def restore(self, kv: Allocation, snapshot: Snapshot) -> None:
        kv.own_cache = copy_cache(snapshot.cache).cache

    def export(self, kv: Allocation, length: int) -> Any:
        return to_dynamic_cache(kv.buffer.view(0, length).layers) if kv.buffer.layers else kv.own_cache

    def fingerprints(self, version: int | None = None) -> Iterable[str]:
        model, layout = self.variants.model, self.capabilities.layout
        return fingerprints_v1(model, layout) if version == 1 else [fingerprint(model, layout)]

    def model_id(self, fingerprint: str) -> str:
        return model_id(self.variants.model, fingerprint)

    def prepare(self, spare_bytes: int) -> None:
        self.variants.prepare(spare_bytes)

    def close(self) -> None:
        self.variants.forget()
