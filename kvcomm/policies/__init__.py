"""The reuse methods, one to a module, and the interface that they and any other are written with."""

from kvcomm.policies.anchor import Anchor
from kvcomm.policies.cacheblend import CacheBlend
from kvcomm.policies.dense import Dense
from kvcomm.policies.epic import Epic
from kvcomm.policies.learned.policy import Learned
from kvcomm.policies.prefix import Prefix
from kvcomm.policies.qcfuse import QCFuse
from kvcomm.policies.rotate import Rotate
from kvcomm.reuse import interface as _interface
from kvcomm.reuse.interface import *  # noqa: F403

__all__ = ["Anchor", "CacheBlend", "Dense", "Epic", "Learned", "Prefix", "QCFuse", "Rotate"]
__all__ += _interface.__all__
