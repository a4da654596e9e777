#!/usr/bin/env python3
"""The same command as `tsllm build`."""

import os
import sys
from pathlib import Path


def main() -> None:
    environment = Path(__file__).absolute().parent / ".venv"
    python = environment / "bin" / "python"
    if python.exists() and Path(sys.prefix).resolve() != environment.resolve():
        os.execv(python, [str(python), __file__, *sys.argv[1:]])
    del sys.path[0]  # the checkout's own folder has no compiled library; the installed package does
    try:
        from tsllm.cli import main as tsllm
    except ImportError as error:
        sys.exit(f"Error: {error}. Run `make setup` first.")
    tsllm(["build", *sys.argv[1:]])


if __name__ == "__main__":
    main()
