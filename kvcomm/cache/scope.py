"""A scope is a salt together with a variant of the model. Nothing that is stored or learned crosses scopes.

Below the engine, whatever is called a salt is a scope. For the plain model the two are the same.
"""

import re

_MARK = "\0"
INT8 = "int8"  # the variant with rounded weights


def scope(salt: str, variant: str) -> str:
    """The two as one string. No salt can pass for another salt with a variant."""
    return f"{salt}{_MARK}{variant.replace(_MARK, ' ')}" if variant or _MARK in salt else salt


def is_portable(variant: str) -> bool:
    """Whether a variant's tag means the same in another process. Not once adapters were unloaded, perhaps merged."""
    return not re.search(r"(^| )unloaded-\d+( long)?$", variant)


def salt_and_variant(scoped: str) -> tuple[str, str]:
    salt, mark, variant = scoped.rpartition(_MARK)
    return (salt, variant) if mark else (scoped, "")
