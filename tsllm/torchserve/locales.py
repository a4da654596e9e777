"""The JVM reads file names, arguments and variables in its locale's encoding, and no option changes that.

If any category of the locale is not installed, that is ASCII, and a folder named Zoë cannot be opened. Python falls
back to UTF-8, so only the JVM is affected.
"""

import codecs
import functools
import locale
import os
from collections.abc import Iterable
from pathlib import Path

from tsllm.errors import TsllmError

_UTF8_LOCALES = ("C.UTF-8", "en_US.UTF-8")


@functools.cache
def encoding_of(name: str = "") -> str:
    """The encoding that a C program gets from a locale, by default that of the environment."""
    before = locale.setlocale(locale.LC_ALL)
    try:
        locale.setlocale(locale.LC_ALL, name)
        return codecs.lookup(locale.nl_langinfo(locale.CODESET)).name
    except (locale.Error, LookupError):
        return "ascii"
    finally:
        locale.setlocale(locale.LC_ALL, before)


def unreadable(paths: Iterable[str | Path], encoding: str) -> str | None:
    """The first path that is not text in this encoding, with escapes for the bytes that are not."""
    for path in map(os.fsencode, paths):
        try:
            path.decode(encoding)
        except UnicodeDecodeError:
            return path.decode(errors="backslashreplace")
    return None


def locale_for(paths: Iterable[str | Path]) -> dict[str, str]:
    """The variables with which a JVM can open these paths. A locale that works is left alone."""
    name = "" if encoding_of() != "ascii" else next((n for n in _UTF8_LOCALES if encoding_of(n) == "utf-8"), "")
    if path := unreadable(paths, encoding_of(name)):
        raise TsllmError(
            f"Java cannot open {path}, whose name is not {encoding_of(name).upper()} text. Rename it, set TMPDIR to "
            "another folder if it is a temporary one, or set LC_ALL to an installed locale that can spell it."
        )
    return {"LC_ALL": name} if name else {}
