"""Key files, as they are read at the start and again while serving."""

import os

import pytest

from tsllm.errors import SettingsError
from tsllm.gateway.http.keys import ADMIN, Keys

TEXT = "# Ours\n\nalice:a-key-1\n  bob : b-key-2  # laptop\nbob:b-key-3\nplain-key\n"


def client(keys, key):
    return keys.client_of({"Authorization": f"Bearer {key}"})


@pytest.fixture
def file(tmp_path):
    return tmp_path / "keys"


@pytest.fixture
def keys_in(file):
    def read(text, **more):
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return Keys(api_key_file=file, **more)

    return read


def reload(keys, text):
    ((path, read_again),) = keys.reloaders()
    path.unlink() if text is None else path.write_text(text)
    return read_again()


@pytest.mark.parametrize(
    "saved",
    [
        TEXT,
        TEXT.rstrip(),
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.replace("\n", " \t\n"),
        TEXT.replace("alice", "\ufeffalice"),
        TEXT.replace("Ours", "Équipe").encode("utf-16"),
    ],
    ids=["plain", "no last newline", "Notepad", "CR", "trailing blanks", "joined files", "PowerShell"],
)
def test_a_file_is_read_however_it_was_saved(keys_in, saved):
    keys = keys_in(saved)
    assert [client(keys, key) for key in ("a-key-1", "b-key-2", "b-key-3")] == ["alice", "bob", "bob"]
    assert client(keys, "plain-key") == client(Keys("plain-key"), "plain-key") == "key-72133612dd0f"
    assert {client(keys, key) for key in ("", "alice", "#", "Ours", "laptop", "a-key-", "a-key-11", "é\udcff")} == {
        None
    }


@pytest.mark.parametrize(
    ("key", "parts_that_fail"),
    [
        ("id-4711:0123456789abcdef", ["id-4711"]),
        ("long-secret-part:v2", ["v2", "long-secret-part"]),
        ("#hash:0123456789abcdef", ["0123456789abcdef"]),
        ("padded:", ["padded", ""]),
        (":leading", ["leading"]),
        ("a:b:c#d", ["c#d"]),
        ("x" * 1024, ["x"]),
    ],
)
def test_a_file_of_one_key_admits_that_key_whole_under_a_name_that_hides_it(keys_in, key, parts_that_fail):
    keys = keys_in(f"\ufeff{key}\r\n")
    assert client(keys, key) == client(Keys(key), key) and client(keys, key).startswith("key-")
    assert {client(keys, part) for part in parts_that_fail} == {None}
    assert all(key not in warning for warning in keys.warnings)
    reload(keys, key)
    assert client(keys, key)


def test_a_key_with_a_colon_still_works_beside_others(keys_in):
    keys = keys_in("old:secret-part\nbob:b-key\n")
    assert client(keys, "old:secret-part").startswith("key-") and client(keys, "secret-part") == "old"
    assert client(Keys("old:secret-part"), "secret-part") is None


def test_a_short_key_goes_on_working_when_its_line_is_the_last_one_left(keys_in):
    keys = keys_in("alice:k1\nbob:k2")
    reload(keys, "alice:k1")
    assert (client(keys, "k1"), client(keys, "k2")) == ("alice", None)
    assert "easy to guess" in keys_in("alice:k1").warnings[0]


BAD_FILES = {
    "": "has no key",
    "# only a comment\n": "has no key",
    "ok-key\ntwo secret words\n": "line 2, is not KEY or NAME:KEY",
    "ok-key\nalice:sécret\n": "line 2, is not KEY or NAME:KEY",
    "secret" * 200: "line 1, is not KEY or NAME:KEY",
    "ok-key\nalice:\n": "line 2, has a name and no key",
    "alice:secret\nbob:secret\n": "line 2, has a key that an earlier line has",
    "(admin):secret-secret\n": "kept for the admin key",
    "alice:admin-secret\n": "also an API key",
}


@pytest.mark.parametrize(("text", "cause"), BAD_FILES.items(), ids=range(len(BAD_FILES)))
def test_a_bad_file_is_refused_without_being_quoted(keys_in, text, cause):
    with pytest.raises(SettingsError, match=cause) as refusal:
        keys_in(text, admin_key="admin-secret")
    assert "secret" not in str(refusal.value)


def test_a_bad_file_at_a_reload_changes_nothing(keys_in):
    keys = keys_in("alice:a-key-1", admin_key="admin-secret")
    for text in (*BAD_FILES, "#alice:a-key-1", "alice:", None):
        with pytest.raises(SettingsError, match="The old keys stay in use"):
            reload(keys, text)
        assert keys.required and client(keys, "a-key-1") == "alice"
        assert {client(keys, key) for key in ("", "ok-key", "#alice:a-key-1", "alice:")} == {None}


def test_either_header_may_carry_the_key():
    keys = Keys("api", admin_key="root")
    assert keys.client_of({"Authorization": "Bearer unused", "X-Api-Key": " api "}) == client(keys, "api")
    assert keys.client_of({"Authorization": "bearer api", "X-Api-Key": "root"}) == ADMIN
    assert keys.client_of({"Authorization": "Basic api"}) is None


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"api_key": ""}, "API key must be"),
        ({"admin_key": "two words"}, "admin key must be"),
        ({"api_key": "same", "admin_key": "same"}, "also an API key"),
        ({"admin_key": "a", "admin_key_file": os.devnull}, "--admin-key or TSLLM_ADMIN_KEY, and another"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(SettingsError, match=cause):
        Keys(**options)
