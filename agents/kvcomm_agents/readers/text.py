"""Opening a user's text file."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from kvcomm import InvalidRequest


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """UTF-8, with or without a byte order mark, and gzipped if its name ends in .gz."""
    try:
        opened = gzip.open if path.suffix.lower() == ".gz" else open
        with opened(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidRequest(f"can't read {path}: {getattr(error, 'strerror', None) or error}") from None
    except UnicodeDecodeError:
        raise InvalidRequest(f"{path} isn't UTF-8 text; save it as UTF-8") from None


def kind_of(path: Path) -> str:
    """Its suffix, such as ".csv", before any .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def files_in(path: Path, *kinds: str) -> list[Path]:
    """A file itself, or those of a folder that are of these kinds, by name."""
    if not path.is_dir():
        return [path]
    files = sorted(each for each in path.glob("[!.]*") if kind_of(each) in kinds)
    if not files:
        raise InvalidRequest(f"the folder {path} has no {' or '.join(kinds)} file")
    return files
