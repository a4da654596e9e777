"""API keys and the admin key: where they come from, and which client a request's key stands for."""

import functools
import hashlib
import hmac
import re
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path

from tsllm.errors import SettingsError
from tsllm.utils.files import read_text

ADMIN = "(admin)"  # the client's name for whoever has the admin key

_KEY = re.compile(r"[!-~]{1,1024}")
_NAMED = re.compile(r"([!-9;-~]{1,64})[ \t]*:[ \t]*([!-~]{0,1024})")
_COMMENT = re.compile(r"(?:^|\s)#.*")
_KEY_RULE = "1 to 1024 printable ASCII characters, with no spaces"
_STRONG_KEY_LENGTH = 12
_LOOKUP_SECRET = secrets.token_bytes(32)


class KeySet:
    """The keys of one option, or of its file."""

    def __init__(self, what: str, option: str, given: str | None, path: Path | None) -> None:
        if given is not None and path:
            variable = f"TSLLM_{option[2:].replace('-', '_').upper()}"
            raise SettingsError(f"There is a key in {option} or {variable}, and another in a file. Give one.")
        self.what, self.path = what, path
        self.warning: str | None = None  # about the file as it was last read
        self.names: dict[bytes, str | None] = {}  # by a key's digest; None for a key with no name
        if path:
            self.names = self.read()
        elif given is not None:
            if not _KEY.fullmatch(given.strip()):
                raise SettingsError(f"The {what} must be {_KEY_RULE}.")
            self.names = {_digest(given.strip()): None}

    def read(self) -> dict[bytes, str | None]:
        """The file's keys, of which there is at least one. No error quotes the file."""
        assert self.path
        text, self.warning = read_text(self.path, SettingsError), None
        if _KEY.fullmatch(word := text.strip()) and (doubt := self._why_whole(word)):
            self.warning = f"All of {self.path} is taken as one key with no name, {doubt}."
            return {_digest(word): None}
        names: dict[bytes, str | None] = {}
        for number, line in enumerate(text.splitlines(), 1):
            place = f"{self.path}, line {number}"
            # Files that were joined with cat have a byte order mark in the middle.
            for key, name in _keys_of(_COMMENT.sub("", line.lstrip("\ufeff")).strip(), place).items():
                if names.setdefault(_digest(key), name) != name:
                    raise SettingsError(f"{place}, has a key that an earlier line has under another name.")
        if not names:
            raise SettingsError(f"{self.path} has no key. An {self.what} must be {_KEY_RULE}.")
        return names

    def _why_whole(self, word: str) -> str | None:
        """A file of one word is one key, even if it looks like a comment or like a name with a weak key.

        While serving, such a word is more likely a key that was commented out or left blank, so it is not taken up.
        """
        named = _NAMED.fullmatch(word)
        if word.startswith("#") or (named and not named[2]):
            is_taken = not self.names or _digest(word) in self.names
            return "although it starts with # or ends with a colon" if is_taken else None
        if named and len(named[2]) < min(len(named[1]), _STRONG_KEY_LENGTH) and _digest(named[2]) not in self.names:
            return (
                f"since the part after its colon is easy to guess. Give NAME:KEY {_STRONG_KEY_LENGTH} characters of KEY"
            )
        return None


class Keys:
    def __init__(
        self,
        api_key: str | None = None,
        api_key_file: Path | None = None,
        admin_key: str | None = None,
        admin_key_file: Path | None = None,
    ) -> None:
        self._api = KeySet("API key", "--api-key", api_key, api_key_file)
        self._admin = KeySet("admin key", "--admin-key", admin_key, admin_key_file)
        _check_apart(self._api.names, self._admin.names)
        self.required, self.has_admin = bool(self._api.names), bool(self._admin.names)  # no reload changes these

    @property
    def warnings(self) -> list[str]:
        return [keys.warning for keys in (self._api, self._admin) if keys.warning]

    def reloaders(self) -> list[tuple[Path, Callable[[], str]]]:
        """For each file, a function that reads it again and says so, or raises SettingsError and changes nothing."""
        pairs = (self._api, self._admin), (self._admin, self._api)
        return [(keys.path, functools.partial(_reload, keys, others)) for keys, others in pairs if keys.path]

    def client_of(self, headers: Mapping[str, str]) -> str | None:
        """The name of the request's key, or None if it has no valid one."""
        scheme, _, bearer = headers.get("Authorization", "").partition(" ")
        given = bearer if scheme.lower() == "bearer" else "", headers.get("X-Api-Key", "")
        keys = {_digest(key): key for key in map(str.strip, given) if key}
        if not self._admin.names.keys().isdisjoint(keys):
            return ADMIN
        names = self._api.names
        return next((names[digest] or _name_for(key) for digest, key in keys.items() if digest in names), None)


def _keys_of(line: str, place: str) -> dict[str, str | None]:
    """NAME:KEY may also be a key that has a colon, so the whole line counts too. NAME is then part of a secret."""
    keys: dict[str, str | None] = {line: None} if _KEY.fullmatch(line) else {}
    if named := _NAMED.fullmatch(line):
        if not named[2]:
            raise SettingsError(f"{place}, has a name and no key.")
        if named[1] == ADMIN:
            raise SettingsError(f"{place}, uses the name {ADMIN}, which is kept for the admin key.")
        keys[named[2]] = named[1]
    if line and not keys:
        raise SettingsError(f"{place}, is not KEY or NAME:KEY. A key must be {_KEY_RULE}, and a name up to 64 such.")
    return keys


def _reload(keys: KeySet, others: KeySet) -> str:
    try:
        names = keys.read()
        _check_apart(names, others.names)
    except SettingsError as error:
        raise SettingsError(f"{error} The old keys stay in use.") from None
    keys.names = names
    return f"Read the {keys.what}s in {keys.path} again. {keys.warning or ''}".strip()


def _check_apart(some: Mapping[bytes, object], others: Mapping[bytes, object]) -> None:
    if some.keys() & others.keys():
        raise SettingsError("The admin key is also an API key, whose clients could then run code. Give it its own.")


def _digest(key: str) -> bytes:
    """Keys are compared by a keyed hash, so the time that a lookup takes says nothing about how near a guess was."""
    return hmac.digest(_LOOKUP_SECRET, key.encode(errors="surrogatepass"), "sha256")


@functools.lru_cache(65536)
def _name_for(key: str) -> str:
    """The same on every host. The hash is slow, so that a log is of little use for testing guesses."""
    return "key-" + hashlib.pbkdf2_hmac("sha256", key.encode(), b"tsllm key name", 20_000)[:6].hex()
