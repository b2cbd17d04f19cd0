"""The encoding of a user's text file."""

import chardet

# Unicode, and the code pages in which Windows saves a CSV or "ANSI" text.
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_LATIN = ("cp1252", "cp1250", "cp1254", "cp1257")
_OTHER_SCRIPTS = ("cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "gb18030", "cp949", "big5hkscs")
# Below this there is too little to go by, such as one £ in English text.
_LEAST_CONFIDENCE = 0.15
_ASCII_BYTES = bytes(range(128))


def text_encoding(head: bytes) -> str:
    """Name the codec for a file that starts with these bytes. Decoding with it drops a byte-order mark."""
    candidates = (*_UNICODE, *_LATIN, *_OTHER_SCRIPTS)
    found = chardet.detect(head, max_bytes=len(head) + 1, include_encodings=candidates, compat_names=False)
    encoding = found["encoding"]
    if encoding in (None, "ascii", "utf-8"):
        return "utf-8-sig"
    if encoding in _UNICODE:
        return encoding
    # UTF-8 with a damaged byte must fail at that byte. Read in a code page, all its other letters would be garbled.
    beyond_ascii = head.translate(None, _ASCII_BYTES)
    valid_as_utf8 = head.decode(errors="ignore").encode().translate(None, _ASCII_BYTES)
    if 2 * len(valid_as_utf8) >= len(beyond_ascii):
        return "utf-8-sig"
    return str(encoding) if found["confidence"] >= _LEAST_CONFIDENCE else "cp1252"
