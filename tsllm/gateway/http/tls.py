"""The server's certificate. Each new connection takes the newest good one."""

import ssl
from pathlib import Path
from typing import NoReturn

from tsllm.errors import SettingsError
from tsllm.utils.files import read_bytes


class Certificate:
    def __init__(self, chain: Path, key: Path) -> None:
        self.paths = chain, key
        self.context = _load(chain, key)

    @classmethod
    def given(cls, chain: Path | None, key: Path | None) -> "Certificate | None":
        if chain and key:
            return cls(chain, key)
        if chain or key:
            raise SettingsError("--tls-cert and --tls-key go together. If one file holds both, give it to both.")
        return None

    def reload(self) -> str:
        """A new context is made, since a load that fails halfway would spoil the one in use."""
        try:
            self.context = _load(*self.paths)
        except SettingsError as error:
            raise SettingsError(f"{error} The old certificate stays in use.") from None
        return f"Read the certificate in {self.paths[0]} again."


def _load(chain: Path, key: Path) -> ssl.SSLContext:
    def refuse_password() -> NoReturn:  # OpenSSL would otherwise ask at the terminal
        raise SettingsError(f"{key} is encrypted. Decrypt it with `openssl pkey`.")

    for path, label in ((chain, "CERTIFICATE"), (key, "PRIVATE KEY")):
        if path.is_fifo():  # it can be read only once
            continue
        if f"{label}-----".encode() not in read_bytes(path, SettingsError):
            raise SettingsError(f"{path} has no {label.lower()} in PEM form, which starts with -----BEGIN {label}.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(chain, key, refuse_password)
    except OSError as error:
        reason = getattr(error, "reason", None) or "one of them is damaged"
        if reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise SettingsError(f"{key} is not the key of the first certificate in {chain}.") from None
        raise SettingsError(f"{chain} and {key} cannot be used for TLS: {reason}.") from None
    return context
