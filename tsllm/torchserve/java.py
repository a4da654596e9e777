"""Finds the Java that TorchServe will use. Standard library only: `make` runs this before anything is installed."""

import os
import re
import subprocess
import sys

INSTALL = """Install it with one of:
  sudo apt-get install openjdk-17-jre-headless    (Debian 12, Ubuntu; on Debian 13, default-jre-headless)
  sudo dnf install java-17-openjdk-headless       (RHEL; on Fedora, java-latest-openjdk-headless)"""


def java_command() -> str:
    home = os.environ.get("JAVA_HOME")
    return f"{home}/bin/java" if home else "java"


def java_fault() -> str | None:
    home, java = os.environ.get("JAVA_HOME"), java_command()
    try:
        output = subprocess.run([java, "-version"], capture_output=True, text=True, timeout=60, check=False).stderr
    except (OSError, subprocess.TimeoutExpired):
        where = f"JAVA_HOME is {home}, which has no bin/java" if home else "there is no java on the PATH"
        return f"TorchServe needs Java 17 or later, and {where}."
    version = re.search(r'version "(?:1\.)?(\d+)', output)
    if not version or int(version[1]) < 17:
        return f"TorchServe needs Java 17 or later, and {java} is version {version and version[1]}."
    return None


if __name__ == "__main__":
    sys.exit((fault := java_fault()) and f"{fault} {INSTALL}")
