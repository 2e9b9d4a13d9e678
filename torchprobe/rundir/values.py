"""Checks on the values that come out of a file, so that what is made of them fits JSON and a page."""

_MAX_TEXT = 1000


def whole(value: object) -> int:
    if type(value) is not int or not 0 <= value < 1 << 63:
        raise ValueError("a size, address or number is not a whole number")
    return value


def whole_or_none(value: object) -> int | None:
    return None if value is None else whole(value)


def text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("a name is not text")
    return value[-_MAX_TEXT:].encode(errors="replace").decode()


def text_or_none(value: object) -> str | None:
    return None if value is None else text(value)
