"""The reuse methods, one to a file, and what it takes to write another."""

from kvcomm.kv.assembly import Reuse
from kvcomm.policies.anchor import Anchor
from kvcomm.policies.base import Context, Plan, Policy
from kvcomm.policies.dense import Dense
from kvcomm.policies.prefix import Prefix
from kvcomm.policies.rotate import Rotate

__all__ = ["Anchor", "Context", "Dense", "Plan", "Policy", "Prefix", "Reuse", "Rotate"]
