"""Which store a URL names, and how it may appear in messages."""

import re

# By scheme: the stores that have a class and an extra of their own.
STORES = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure"}
# A password may hold any character, but digits before a slash are a port. The name before it may be a token.
_LOGIN = re.compile(r"://[^/:@\s]*:(?!\d+/)\S*@")
_QUERY = re.compile(r"(://[^\n?]*)\?\S*")


def scheme_of(url: str) -> str:
    """The outermost, if several are chained."""
    return re.split("::|://", url)[0]


def redact(text: object) -> str:
    """A location or a message, without the login and the query of any URL in it. A query may be a signature."""
    return _QUERY.sub(r"\1", _LOGIN.sub("://", str(text)))
