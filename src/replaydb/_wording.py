"""Wording that messages in several packages share."""


def printable(value: object) -> str:
    """Spells out control characters, so that a name cannot move the cursor or reverse the text."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(value))


def count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"
