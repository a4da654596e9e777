"""TLS, and clients that are slow or silent."""

import asyncio
import contextlib
import ssl

import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from support.fake_gateway import KEY
from support.front import CHAT, front
from support.virtual_clock import on_virtual_clock
from tsllm.errors import SettingsError
from tsllm.gateway.http import listener
from tsllm.gateway.http.tls import Certificate

HEALTH = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"
AUTHORITY = trustme.CA()


def issue(folder, name, authority=AUTHORITY):
    issued = authority.issue_cert("127.0.0.1", common_name=name)
    (folder / "cert.pem").write_bytes(b"".join(pem.bytes() for pem in issued.cert_chain_pems))
    issued.private_key_pem.write_to_path(folder / "key.pem")
    return folder / "cert.pem", folder / "key.pem"


@contextlib.asynccontextmanager
async def connected(gateway, *, tls=False):
    if context := ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if tls else None:
        AUTHORITY.configure_trust(context)
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port, ssl=context)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


async def ask_health(reader, writer):
    writer.write(HEALTH)
    assert (await reader.readuntil(b"}")).startswith(b"HTTP/1.1 200")


async def served_name(gateway):
    async with connected(gateway, tls=True) as (reader, writer):
        await ask_health(reader, writer)
        return dict(part[0] for part in writer.get_extra_info("peercert")["subject"])["commonName"]


def now():
    return asyncio.get_running_loop().time()


async def until_closed(reader):
    """The whole seconds until then, and what came."""
    started, data = now(), b""
    with contextlib.suppress(ConnectionError):
        data = await reader.read()
    return round(now() - started), data


@on_virtual_clock
async def test_a_new_certificate_is_served_and_a_bad_pair_keeps_the_old(tmp_path):
    async with (
        front(tmp_path, certificate=Certificate(*issue(tmp_path, "first"))) as gateway,
        connected(gateway, tls=True) as early,
    ):
        assert await served_name(gateway) == "first"
        _, key = issue(tmp_path, "second", AUTHORITY.create_child_ca())
        await asyncio.sleep(1.1)
        assert await served_name(gateway) == "second"
        await ask_health(*early)

        old_key = key.read_bytes()
        issue(tmp_path, "third")
        new_key = key.read_bytes()
        for spoil in (lambda: key.write_bytes(old_key), lambda: key.write_bytes(new_key[:99]), key.unlink):
            spoil()
            await asyncio.sleep(1.1)
            assert await served_name(gateway) == "second"
        assert gateway.log.text.count("The old certificate stays in use") == 3
        key.write_bytes(new_key)
        gateway.security.reload()  # as SIGHUP does
        await asyncio.sleep(0.01)
        assert await served_name(gateway) == "third"


@on_virtual_clock
async def test_large_bodies_pass_through_tls_whole(tmp_path):
    context, text = ssl.create_default_context(cadata=AUTHORITY.cert_pem.bytes().decode()), "0123456789" * 50_000
    async with front(tmp_path, certificate=Certificate(*issue(tmp_path, "any"))) as gateway:
        url, headers = f"https://127.0.0.1:{gateway.port}/predictions/llm", {"X-Api-Key": KEY}
        async with gateway.session.post(url, data=text, headers=headers, ssl=context) as response:
            assert (await response.json())["body"] == text


@on_virtual_clock
async def test_handshakes_that_stall_or_fail_hold_up_nobody(tmp_path):
    async with (
        front(tmp_path, certificate=Certificate(*issue(tmp_path, "any"))) as gateway,
        connected(gateway) as (silent, _),
        connected(gateway) as (halfway, writer),
        connected(gateway) as (plain, plain_writer),
    ):
        started = now()
        writer.write(b"\x16\x03\x01")
        plain_writer.write(HEALTH)
        assert await served_name(gateway) == "any" and now() == started
        assert b"200" not in (await until_closed(plain))[1]
        assert await asyncio.gather(until_closed(silent), until_closed(halfway)) == [(20, b""), (20, b"")]


def test_files_that_will_not_do_are_refused_by_name(tmp_path):
    chain, key = issue(tmp_path, "any")
    (tmp_path / "both").write_bytes(b"\xef\xbb\xbf" + (key.read_bytes() + chain.read_bytes()).replace(b"\n", b"\r\n"))
    assert Certificate.given(tmp_path / "both", tmp_path / "both") and Certificate.given(None, None) is None
    locked = serialization.load_pem_private_key(key.read_bytes(), None).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(b"x")
    )
    (tmp_path / "locked").write_bytes(locked)
    (tmp_path / "der").write_bytes(ssl.PEM_cert_to_DER_cert(chain.read_text()))
    AUTHORITY.private_key_pem.write_to_path(tmp_path / "other")
    for pair, cause in {
        (chain, None): "go together",
        (key, chain): "key.pem has no certificate",
        (tmp_path / "der", key): "der has no certificate in PEM",
        (chain, tmp_path / "missing"): "Cannot read .*missing",
        (chain, tmp_path / "locked"): "locked is encrypted",
        (chain, tmp_path / "other"): "other is not the key of",
    }.items():
        with pytest.raises(SettingsError, match=cause):
            Certificate.given(*pair)


@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize("is_first_request", [True, False])
@on_virtual_clock
async def test_headers_that_drip_are_cut_off(tmp_path, tls, is_first_request):
    async with (
        front(tmp_path, certificate=Certificate(*issue(tmp_path, "any")) if tls else None) as gateway,
        connected(gateway, tls=tls) as (reader, writer),
    ):
        if not is_first_request:
            await ask_health(reader, writer)
            await asyncio.sleep(30)
        closing = asyncio.create_task(until_closed(reader))
        writer.write(b"GET /health HTTP/1.1\r\nHost: ")
        while not (await asyncio.wait([closing], timeout=3))[0]:
            writer.write(b"x")
        assert (closing.result()[0], closing.result()[1][:12]) == (20, b"HTTP/1.1 408")


@on_virtual_clock
async def test_the_limit_on_headers_spares_idle_connections_slow_bodies_and_long_replies(tmp_path):
    async with front(tmp_path) as gateway:
        async with connected(gateway) as (reader, _):
            assert await until_closed(reader) == (20, b"")
        async with connected(gateway) as (reader, writer):
            body = b'{"seconds": 100}'
            writer.write(f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nX-Api-Key: {KEY}\r\nContent-Length: 16\r\n\r\n".encode())
            for byte in body:
                await asyncio.sleep(2)
                writer.write(bytes([byte]))
            seconds, data = await until_closed(reader)
            assert (seconds, data.count(b"HTTP/1.1"), data[:12]) == (100 + 75, 1, b"HTTP/1.1 200")


@pytest.mark.parametrize("tls", [False, True])
@on_virtual_clock
async def test_at_the_limit_of_connections_silent_ones_give_way(tmp_path, monkeypatch, tls):
    monkeypatch.setattr(listener, "MAX_CONNECTIONS", 4)
    certificate = Certificate(*issue(tmp_path, "any")) if tls else None
    async with front(tmp_path, certificate=certificate) as gateway, contextlib.AsyncExitStack() as stack:
        started = now()
        silent = [await stack.enter_async_context(connected(gateway)) for _ in range(8)]
        await ask_health(*await stack.enter_async_context(connected(gateway, tls=tls)))
        assert now() - started < 5
        assert [reader.at_eof() for reader, _ in silent] == [True] * 5 + [False] * 3
