"""Text from archives, logs and models, made safe for a terminal."""

import re

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: object) -> str:
    return _CONTROL.sub("\ufffd", str(text))
