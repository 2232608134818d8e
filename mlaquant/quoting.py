"""Showing text that comes from a stranger's files or from a server."""


def printable(text: str) -> str:
    """One line, with escapes in place of whatever could steer a terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
