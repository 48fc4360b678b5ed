"""Decodes the text files that users save: tables, traces and scenarios."""

_SUPPORTED = ("utf-", "cp1252")


def decode(content: bytes) -> tuple[str, str]:
    """Returns a file's text, without a byte-order mark, and the name of its encoding.

    Raises `UnicodeError` unless the file is Unicode or Windows-1252, since the library could only
    guess at any other encoding.
    """
    if content.isascii():
        return content.decode(), "utf-8"
    from bs4 import UnicodeDammit  # Most commands are spared its import.

    found = UnicodeDammit(content, user_encodings=["utf-8", "cp1252"])
    text = found.unicode_markup or ""
    encoding = found.original_encoding or "utf-8"
    if text and (found.contains_replacement_characters or not encoding.startswith(_SUPPORTED)):
        raise UnicodeError("neither Unicode nor Windows-1252")
    return text, encoding
