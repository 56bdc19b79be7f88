"""Other people's text, made safe to sign and to print."""

import binascii
import json

_TO_URL = bytes.maketrans(b"+/", b"-_")
_FROM_URL = bytes.maketrans(b"-_+/", b"+/!!")


def clip(text: str, limit: int) -> str:
    """At most `limit` characters, without the lone surrogates that JSON and argv allow."""
    text = text[:limit]
    return text if text.isascii() else text.encode(errors="replace").decode()


def printable(value: object) -> str:
    """One line, with terminal escapes and direction marks spelled out."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def decode_saved_text(data: bytes) -> str:
    """Text as an editor or a shell saved it, in any of the encodings that JSON allows."""
    return data.decode(json.detect_encoding(data), errors="replace")


def to_base64url(data: bytes) -> str:
    return binascii.b2a_base64(data, newline=False).rstrip(b"=").translate(_TO_URL).decode()


def from_base64url(text: str) -> bytes:
    """Decode unpadded base64url, or raise ValueError. Each value has one spelling."""
    padded = text.encode("ascii").translate(_FROM_URL) + b"=" * (-len(text) % 4)
    data = binascii.a2b_base64(padded, strict_mode=True)
    if to_base64url(data) != text:
        raise ValueError("not unpadded base64url")
    return data
