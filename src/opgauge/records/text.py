"""Shortening what a kernel or a compiler said."""


def ends_of(text: str, kept: int) -> str:
    """Past `kept` characters, only that many, from its two ends: a message has its cause at one or the other."""
    half = kept // 2
    return text if len(text) <= kept else f"{text[:half]} ... {text[len(text) - half :]}"
