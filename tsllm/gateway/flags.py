"""The options of `tsllm serve` for keys, TLS and monitoring. The command line imports this, so it has only typer."""

from pathlib import Path
from typing import Annotated

import typer

ApiKeyFile = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", envvar="TSLLM_API_KEY_FILE", help="KEY or NAME:KEY on each line; read again when it changes."
    ),
]
AdminKey = Annotated[
    str | None, typer.Option(metavar="KEY", envvar="TSLLM_ADMIN_KEY", help="Turns on the management API, for this key.")
]
AdminKeyFile = Annotated[
    Path | None, typer.Option(metavar="FILE", envvar="TSLLM_ADMIN_KEY_FILE", help="Holds the admin key.")
]
AllowNoKey = Annotated[
    bool, typer.Option("--allow-no-key", envvar="TSLLM_ALLOW_NO_KEY", help="Serve beyond loopback with no key.")
]
AllowedOrigins = Annotated[
    list[str] | None,
    typer.Option(
        metavar="ORIGIN", envvar="TSLLM_ALLOWED_ORIGINS", help="A site whose pages may call the server. Repeatable."
    ),
]
TlsCert = Annotated[
    Path | None, typer.Option(metavar="FILE", envvar="TSLLM_TLS_CERT", help="Serve HTTPS with this PEM certificate.")
]
TlsKey = Annotated[
    Path | None, typer.Option(metavar="FILE", envvar="TSLLM_TLS_KEY", help="The certificate's private key, in PEM.")
]
OtlpEndpoint = Annotated[
    str | None,
    typer.Option(metavar="URL", envvar="TSLLM_OTLP_ENDPOINT", help="Send traces to this OTLP/HTTP collector."),
]
MetricsShowKeys = Annotated[
    bool,
    typer.Option(
        "--metrics-show-keys", envvar="TSLLM_METRICS_SHOW_KEYS", help="Show anyone the counts by key at /metrics."
    ),
]
