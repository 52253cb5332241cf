"""Text in and out: the user's file, and samples on the terminal."""

import os
import sys
from pathlib import Path
from pydoc_data.topics import topics


class TextError(ValueError):
    """The text cannot be trained on. The message is one line, for the user."""

    def __init__(self, path: str | None, problem: str) -> None:
        super().__init__(f"{'the default text' if path is None else repr(path)} {problem}")


def read_text(path: str | None) -> str:
    """Returns a UTF-8 file, or by default Python's own documentation, with no BOM and with Unix line ends."""
    not_utf8 = TextError(path, "is not UTF-8 text: convert it first, for example with iconv")
    try:
        text = "\n".join(topics.values()) if path is None else Path(os.path.expanduser(path)).read_text("utf-8-sig")
    except OSError as error:
        raise TextError(path, f"cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise not_utf8 from error
    # English in UTF-16 with no BOM is valid UTF-8, of which every other character is this one.
    if "\0" in text:
        raise not_utf8
    if not text.strip():
        raise TextError(path, "is empty")
    return text


def printable(text: str) -> str:
    """A model may emit control codes that would upset the terminal, and characters that it does not have."""
    encoding = sys.stdout.encoding or "utf-8"
    text = "".join(c if c.isprintable() or c in "\n\t" else " " for c in text)
    return text.encode(encoding, errors="replace").decode(encoding)
