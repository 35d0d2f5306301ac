"""What `with` closes."""

from typing import Any, Self


class Closing:
    """Makes a class with a `close` method a context manager."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self: Any, *exception: object) -> None:
        self.close()
