"""Numbers and users' text, as people read them."""

_BYTE_UNITS = (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))
_TIME_UNITS = (("h", 3_600_000), ("s", 1000), ("ms", 1), ("µs", 0.001))
_RATE_UNITS = (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3))


def _three_digits(number: float) -> str:
    size = abs(number)
    return f"{number:,.{0 if size >= 99.95 else 1 if size >= 9.995 else 2}f}"


def format_bytes(size: float) -> str:
    for unit, scale in _BYTE_UNITS:
        if abs(size) >= scale:
            return f"{_three_digits(size / scale)} {unit}"
    return f"{size:.0f} B"


def format_ms(milliseconds: float) -> str:
    for unit, scale in _TIME_UNITS:
        if abs(milliseconds) >= scale:
            return f"{_three_digits(milliseconds / scale)} {unit}"
    return f"{milliseconds * 1e6:.0f} ns" if milliseconds else "0"


def format_ns(nanoseconds: float) -> str:
    return format_ms(nanoseconds / 1e6)


def format_rate(per_second: float, unit: str) -> str:
    """Such as "1.20k samples/s" or "312 TFLOP/s"."""
    prefix, scale = next((entry for entry in _RATE_UNITS if per_second >= entry[1]), ("", 1))
    number = _three_digits(per_second / scale)
    return f"{number} {prefix}FLOP/s" if unit == "FLOP" else f"{number}{prefix} {unit}/s"


def format_share(fraction: float) -> str:
    return f"{fraction:.{0 if abs(fraction) >= 0.0995 else 1}%}"


def counted(count: int, noun: str) -> str:
    """Such as "1 step" or "1,200 steps"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: object, limit: int | None = None) -> str:
    """One line that cannot steer a terminal: control characters are spelt out. Past `limit`, the middle is cut."""
    line = str(text)
    if limit is not None and len(line) > limit:
        half = (limit - 1) // 2
        line = f"{line[:half]}…{line[len(line) - half :]}"
    if line.isprintable():
        return line
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)
