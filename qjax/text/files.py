"""Text as people save it."""


def decode(data: bytes, name: str) -> str:
    """UTF-8 whatever the locale, without a byte order mark, and with Unix line ends."""
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8 text: {error.reason} at byte {error.start}.") from None
