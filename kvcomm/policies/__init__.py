"""The reuse methods, one to a module, and the interface that they and any other are written with."""

from kvcomm.policies.anchor import Anchor
from kvcomm.policies.cacheblend import CacheBlend
from kvcomm.policies.dense import Dense
from kvcomm.policies.epic import Epic
from kvcomm.policies.learned.policy import Learned
from kvcomm.policies.prefix import Prefix
from kvcomm.policies.qcfuse import QCFuse
from kvcomm.policies.rotate import Rotate
from kvcomm.reuse.interface import (
    Audit,
    Context,
    Finding,
    KVView,
    LinearCorrection,
    Match,
    Packed,
    Plan,
    Policy,
    Reuse,
    Route,
    State,
    TokenProvenance,
    Update,
    positions_of,
)

__all__ = [
    "Anchor",
    "Audit",
    "CacheBlend",
    "Context",
    "Dense",
    "Epic",
    "Finding",
    "KVView",
    "Learned",
    "LinearCorrection",
    "Match",
    "Packed",
    "Plan",
    "Policy",
    "Prefix",
    "QCFuse",
    "Reuse",
    "Rotate",
    "Route",
    "State",
    "TokenProvenance",
    "Update",
    "positions_of",
]
