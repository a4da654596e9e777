"""TorchServe's config.properties, as `tsllm serve` runs it."""

import re
import socket
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from tsllm.errors import SettingsError, TsllmError, shown
from tsllm.files import read_text

SHIPPED = Path(__file__).with_name("config.properties")
_LINE = re.compile(r"\s*([^#!\s=:][^\s=:]*)\s*[=:]?\s*(.*?)\s*")
_ADDRESSES = ("inference_address", "management_address", "metrics_address")
_FILES = ("keystore", "private_key_file", "certificate_file", "metrics_config", "plugins_path")


def read_properties(path: Path) -> dict[str, str]:
    """Values keep Java's escapes, since they are written back for Java to read."""
    text = re.sub(r"(?m)^([^#!\n].*)\\\n\s*", r"\1", read_text(path, SettingsError))
    return {match[1]: match[2] for line in text.splitlines() if (match := _LINE.fullmatch(line))}


@dataclass(frozen=True)
class ServerConfig:
    properties: dict[str, str]

    @classmethod
    def load(cls, path: Path | None, port: int | None) -> "ServerConfig":
        """The user's file over the shipped one."""
        properties = read_properties(SHIPPED) | (read_properties(path) if path else {})
        # TorchServe will run in another folder.
        properties |= {key: str(Path(properties[key]).absolute()) for key in _FILES if key in properties}
        properties.pop("load_models", None)
        properties |= {"disable_token_authorization": "false", "token_expiration_min": "5256000"}  # ten years
        if port is not None:
            properties["inference_address"] = re.sub(
                r"(:\d+)?/?$", f":{port}", properties["inference_address"], count=1
            )
        return cls(properties)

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

    def check_ports(self) -> None:
        ports = {key: self.address(key) for key in _ADDRESSES}
        for api in ("inference", "management"):
            key = f"grpc_{api}_port"
            if not self.properties[key].isdecimal():
                raise SettingsError(f"{key} must be a number, not {shown(self.properties[key])}.")
            ports[key] = self.properties[f"grpc_{api}_address"], int(self.properties[key])
        for key, (host, port) in ports.items():
            try:
                socket.create_server((host, port)).close()
            except (OSError, OverflowError) as error:
                raise TsllmError(
                    f"Cannot listen on {host}:{port} ({key}): {error}. "
                    "Stop the program that uses it, or choose other ports with --ts-config."
                ) from None

    def write(self, path: Path) -> None:
        path.write_text("".join(f"{key}={value}\n" for key, value in self.properties.items()))
