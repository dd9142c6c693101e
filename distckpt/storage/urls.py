"""URLs in messages."""

import re

# A password may hold any character, but digits before a slash are a port. The name before it may be a token.
_LOGIN = re.compile(r"://[^/:@\s]*:(?!\d+/)\S*@")
_QUERY = re.compile(r"(://[^\n?]*)\?\S*")


def redact(text: object) -> str:
    """A location or a message, without the login and the query of any URL in it. A query may be a signature."""
    return _QUERY.sub(r"\1", _LOGIN.sub("://", str(text)))
