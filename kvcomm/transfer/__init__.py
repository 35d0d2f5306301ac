"""Handing a finished prefill to another process. docs/deploy.md describes these names."""

from kvcomm.transfer.buffer import LookupBuffer
from kvcomm.transfer.entry import Origin
from kvcomm.transfer.local import LocalPipe
from kvcomm.transfer.redis import RedisPipe

__all__ = ["LocalPipe", "LookupBuffer", "Origin", "RedisPipe"]
