"""A scope is a salt together with a variant of the model. Nothing that is stored or learned crosses scopes.

Below the engine, whatever is called a salt is a scope. For the plain model the two are the same.
"""

_MARK = "\0"


def scope(salt: str, variant: str) -> str:
    """No salt can pass for another salt with a variant."""
    return f"{salt}{_MARK}{variant.replace(_MARK, ' ')}" if variant or _MARK in salt else salt


def salt_and_variant(scoped: str) -> tuple[str, str]:
    salt, mark, variant = scoped.rpartition(_MARK)
    return (salt, variant) if mark else (scoped, "")
