"""Which store a URL names."""

import re

# By scheme: the stores that have a class and an extra of their own.
STORES = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure"}


def scheme_of(url: str) -> str:
    """The outermost, if several are chained."""
    return re.split("::|://", url)[0]
