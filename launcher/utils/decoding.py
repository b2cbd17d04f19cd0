"""Detecting the encoding of a user's text file."""

import chardet

# The encodings that detection chooses from are the three groups below: the Unicode encodings, and the Latin and
# non-Latin code pages in which Windows saves a CSV file or "ANSI" text.
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_LATIN = ("cp1252", "cp1250", "cp1254", "cp1257")
_OTHER_SCRIPTS = ("cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "gb18030", "cp949", "big5hkscs")
# If chardet's confidence in its guess is below this value, the file is read as cp1252. A low confidence means too
# little evidence, such as a single £ in English text.
_LEAST_CONFIDENCE = 0.15
_ASCII_BYTES = bytes(range(128))


def text_encoding(head: bytes) -> str:
    """Return the codec for a file that starts with these bytes. The codec strips any byte-order mark."""
    candidates = (*_UNICODE, *_LATIN, *_OTHER_SCRIPTS)
    guess = chardet.detect(head, max_bytes=len(head) + 1, include_encodings=candidates, compat_names=False)
    encoding = guess["encoding"]
    if encoding in (None, "ascii", "utf-8"):
        return "utf-8-sig"
    if encoding in _UNICODE:
        return encoding
    # If most of the non-ASCII bytes are valid UTF-8, treat the file as damaged UTF-8, so that reading a bad byte raises
    # an error. Decoding such a file with a Windows code page would silently garble all of its non-ASCII text.
    beyond_ascii = head.translate(None, _ASCII_BYTES)
    valid_as_utf8 = head.decode(errors="ignore").encode().translate(None, _ASCII_BYTES)
    if 2 * len(valid_as_utf8) >= len(beyond_ascii):
        return "utf-8-sig"
    return str(encoding) if guess["confidence"] >= _LEAST_CONFIDENCE else "cp1252"
