"""The reuse methods, one to a file, and what it takes to write another."""

from kvcomm.cache.assemble import Reuse
from kvcomm.policies.anchor import Anchor
from kvcomm.policies.base import Context, Plan, Policy
from kvcomm.policies.cacheblend import CacheBlend
from kvcomm.policies.dense import Dense
from kvcomm.policies.epic import Epic
from kvcomm.policies.learned import Learned
from kvcomm.policies.prefix import Prefix
from kvcomm.policies.qcfuse import QCFuse
from kvcomm.policies.rotate import Rotate

__all__ = [
    "Anchor",
    "CacheBlend",
    "Context",
    "Dense",
    "Epic",
    "Learned",
    "Plan",
    "Policy",
    "Prefix",
    "QCFuse",
    "Reuse",
    "Rotate",
]
