"""TorchServe's config.properties, as `tsllm serve` runs it."""

import json
import re
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from tsllm.errors import SettingsError, shown
from tsllm.utils.files import read_text

SHIPPED = Path(__file__).with_name("config.properties")
_LINE = re.compile(r"\s*([^#!\s=:][^\s=:]*)\s*[=:]?\s*(.*)")
_ESCAPES = {"t": "\t", "n": "\n", "r": "\r", "f": "\f"}
_ADDRESSES = ("inference_address", "management_address", "metrics_address")
_GRPC = {f"grpc_{api}_port": f"grpc_{api}_address" for api in ("inference", "management")}
_FILES = ("keystore", "private_key_file", "certificate_file", "metrics_config", "plugins_path")


def property_lines(path: Path) -> Iterator[tuple[int, str, str]]:
    """Each line's number, key and value. Values keep Java's escapes, since they are written back for Java to read."""
    lines = enumerate(re.split("[\r\n]", read_text(path, SettingsError)), 1)
    for number, line in lines:
        if match := _LINE.fullmatch(line):
            value = match[2]
            while (len(value) - len(value.rstrip("\\"))) % 2:  # two backslashes are one of the value's own
                value = value[:-1] + next(lines, (0, ""))[1].lstrip()
            yield number, match[1], value


def unescaped(value: str) -> str:
    """A value as Java reads it."""

    def character(match: re.Match[str]) -> str:
        return chr(int(match[1], 16)) if match[1] else _ESCAPES.get(match[2], match[2])

    units = re.sub(r"\\(?:u([0-9A-Fa-f]{4})|(.))", character, value)
    return units.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def read_properties(path: Path) -> dict[str, str]:
    """As their writer meant them: without quotes or trailing spaces, and with flags in lower case."""
    values = {key: re.sub(r"""^(["'])(.*)\1$""", r"\2", value.strip()) for _, key, value in property_lines(path)}
    return {
        key: value.lower() if value.lower() in ("true", "false", "prometheus") else value
        for key, value in values.items()
    }


@dataclass(frozen=True)
class ServerConfig:
    properties: dict[str, str]
    chosen: frozenset[str] = frozenset()  # the keys that the user's file sets

    @classmethod
    def load(cls, path: Path | None) -> "ServerConfig":
        """The user's file over the shipped one."""
        own = read_properties(path) if path else {}
        properties = read_properties(SHIPPED) | own
        # TorchServe will run in another folder.
        for key in properties.keys() & _FILES:
            properties[key] = str(Path(unescaped(properties[key])).absolute()).replace("\\", "\\\\")
        properties.pop("load_models", None)
        properties |= {"disable_token_authorization": "false", "token_expiration_min": "5256000"}  # ten years
        return cls(properties, frozenset(own))

    def on_free_ports(self, avoid: int | None = None, *, always: bool = False) -> "ServerConfig":
        """A port that the user has not chosen moves if it is busy, so that servers can share a host."""
        properties, probes = dict(self.properties), []
        for key, (host, port) in self.addresses().items():
            if key not in self.chosen and (always or port == avoid or not _is_free(host, port)):
                probes.append(socket.create_server(("127.0.0.1", 0)))
                free = probes[-1].getsockname()[1]
                properties[key] = str(free) if key in _GRPC else f"http://{host}:{free}"
        probes.append(socket.create_server(("127.0.0.1", 0)))
        properties.setdefault("initial_distribution_port", str(probes[-1].getsockname()[1]))  # torchrun's
        for probe in probes:
            probe.close()
        return ServerConfig(properties, self.chosen)

    def address(self, key: str) -> tuple[str, int]:
        value = self.properties[key].replace("\\", "")
        try:
            url = urlsplit(value)
            if url.scheme == "http" and url.hostname and url.port:
                return url.hostname, url.port
        except ValueError:
            pass
        raise SettingsError(f"For `tsllm serve`, {key} must be like http://127.0.0.1:8080, not {shown(value)}.")

    def url(self, key: str) -> str:
        host, port = self.address(key)
        return f"http://{'127.0.0.1' if host == '0.0.0.0' else host}:{port}"

    def addresses(self) -> dict[str, tuple[str, int]]:
        addresses = {key: self.address(key) for key in _ADDRESSES}
        for key, host in _GRPC.items():
            if not re.fullmatch("[0-9]{1,5}", self.properties[key]):
                raise SettingsError(f"{key} must be a port's number, not {shown(self.properties[key])}.")
            addresses[key] = self.properties[host], int(self.properties[key])
        return addresses

    def stock_addresses(self) -> dict[str, tuple[str, int]]:
        """Stock TorchServe also takes https and a socket's path, which `tsllm serve` does not."""
        plain = {key: re.sub("(?i)^https", "http", self.properties[key]) for key in _ADDRESSES}
        sockets = {key: "http://127.0.0.1:1" for key, value in plain.items() if value.startswith("unix")}
        addresses = ServerConfig(self.properties | plain | sockets).addresses()
        return {key: address for key, address in addresses.items() if key not in sockets}

    def write(self, path: Path) -> None:
        """Java reads the file as Latin-1, so all beyond ASCII is escaped."""
        text = "".join(f"{key}={value}\n" for key, value in self.properties.items())
        path.write_text(re.sub(r"[^\x00-\x7f]", lambda match: json.dumps(match[0])[1:-1], text))


def _is_free(host: str, port: int) -> bool:
    try:
        socket.create_server((host, port)).close()
    except OSError:
        return False
    return True
