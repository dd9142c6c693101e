"""Take credentials out of whatever distckpt itself writes: logs, errors, records, descriptions and releases.

A credential is known by where it stands (in a URL, or under a name such as `hf_token`), by its shape, or by being the
value of an environment variable with such a name. The values in a user's state are saved without it.
"""

import logging
import os
import re
import traceback
from typing import Any

MASK = "REDACTED"  # a plain word, so that YAML, TOML and Python still parse

# A password may hold any character, but digits before a slash are a port. pathlib leaves a URL one slash.
_LOGIN = re.compile(r"""(://|(?<=[a-z3]):/)[^/:@\s]*:(?!\d+[/"'])\S{0,2000}@""")
_LONE_NAME = re.compile(r"""\b([A-Za-z][\w+]{0,30})://[^/?#:@\s"']+@""")
# In these, what stands before the `@` is a container, a repository or a user. In any other it may be a token.
_NAMING_SCHEMES = {"abfs", "abfss", "az", "wasb", "wasbs", "oci", "hf", "hdfs", "webhdfs", "sftp", "ssh", "smb"}
_QUERY = re.compile(r"""(://[^\r\n?"]{0,2000})\?[^\s"']+""")

_SHAPES = re.compile(
    r"""
    \b(?: hf_[A-Za-z0-9]{30,} | gh[pousr]_[A-Za-z0-9]{30,} | github_pat_\w{30,} | glpat-[\w-]{20,} | wandb_v1_\w{30,}
        | sk-(?:[a-z]+\d*-)*[A-Za-z0-9_]{20}[\w-]* | xox[abprs]-[\w-]{10,} | A[KS]IA[A-Z0-9]{16}\b | AIza[\w-]{35}
        | eyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]{10,} )
    | (?<=hooks\.slack\.com/services/)[\w/]+
    | (?<=\bBearer\ )[\w.~+/=-]{16,} | (?<=\bBasic\ )(?=[a-z]*[A-Z0-9]\w*[A-Z0-9])[A-Za-z0-9+/=]{16,}
    | -----BEGIN[A-Z ]*PRIVATE\ KEY-----(?s:.){0,20000}?-----END[A-Z ]*PRIVATE\ KEY-----
    """,
    re.VERBOSE,
)

_SECRET_NAME = re.compile(
    r"(secret|passw(or)?d|passphrase|connection_?string|(api|access|secret|private|account|auth|wandb)_?key(_?id)?"
    r"|(hf|hub|auth|access|api|session|refresh|bearer|sas|github|slack)_?token)$"
)
# Models have tokens and keys too. Under such a name, only a value that is no word or name counts.
_DOUBTFUL_NAME = re.compile(r"(token|key|credentials?)$")
_ASSIGNMENT = re.compile(
    r"""
    (?<![\w-]) (?P<name> [\w-]{0,60}? (?i:secret|passw(?:or)?d|passphrase|string|key|key.?id|token|credentials?) )
    (?P<link> \\?["']?\]? [ \t]* (?: :[ \t]*str[ \t]*= | [:=] ) [ \t]* | ["'],[ ]*(?:default=)?(?=["']) | [ ]+ )
    (?: (?P<quote>\\?["']) (?P<quoted>[^\r\n]{1,5000}?) (?P=quote) | (?P<bare>[^\s"',;]+) )
    """,
    re.VERBOSE,
)
_HINT = re.compile(r"secret|passw|passphrase|string|key|token|credential")
# Code or a setting that only says where the credential is, if there is one.
_NO_VALUE = re.compile(r"(?i:none|null|true|false|str|\?\?\?|[|>=~]-?)[)\]}]*|\$\{.*|\$[A-Z_]+|<.*>|[\[({].*")
_CODE = re.compile(r"[A-Za-z_][\w.]*[(\[].*|(self|args|cfg|config|opts?|os|settings|tokenizer)\.[\w.]+[)\]}]*")


def public_url(text: object) -> str:
    """A location or a message, without the login and the query of any URL in it. A query may be a signature."""
    result = _LOGIN.sub(r"\1", str(text))
    result = _LONE_NAME.sub(lambda match: match[0] if match[1] in _NAMING_SCHEMES else f"{match[1]}://", result)
    return _QUERY.sub(r"\1", result)


def redact(text: object, *, is_python: bool = False) -> str:
    """`text` without any credential that can be recognised. In Python code, a name without quotes is a variable."""
    return _redact(str(text), _secrets_in_environment(), is_python)


def redact_values(value: Any, name: str = "") -> Any:
    """A copy of a JSON value, such as a model's config, that stands under `name`."""
    secrets = _secrets_in_environment()  # once, as a config may have thousands of labels

    def clean(value: Any, name: str) -> Any:
        if isinstance(value, dict):
            return {key: clean(item, str(key)) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [clean(item, name) for item in value]
        if isinstance(value, str):
            text = str.__str__(value)  # of an enum's member, the value that JSON writes, not its name
            return MASK if is_credential(name, text) else _redact(text, secrets, is_python=False)
        return value

    return clean(value, name)


def is_credential(name: str, value: str) -> bool:
    """Whether the name of a setting or a variable says that this value of it is secret."""
    name = name.lower().replace("-", "_").strip("_")
    if not value or _NO_VALUE.fullmatch(value):
        return False
    if _SECRET_NAME.search(name):
        return True
    if name == "token":
        return len(value) >= 8
    if not _DOUBTFUL_NAME.search(name):
        return False
    return _looks_random(value, 20 if name.endswith("key") else 6) and not re.fullmatch(r"[\d.e+-]+", value)


def _looks_random(value: str, least: int = 6) -> bool:
    return any(len(word) >= least and not word.isalpha() for word in re.findall(r"[A-Za-z0-9]+", value))


def safe_cause(error: BaseException) -> BaseException | None:
    """For `raise ... from`: another library's error, unless its traceback would show a credential."""
    link: BaseException | None = error
    seen = set()
    while link is not None and id(link) not in seen:
        if redact(link) != str(link):
            return None
        seen.add(id(link))
        link = link.__cause__ or link.__context__
    return error


def redact_record(record: logging.LogRecord) -> bool:
    """The filter of distckpt's logger, so that no line needs to ask for it."""
    message = record.getMessage()
    if record.exc_info and record.exc_info[1] and not safe_cause(record.exc_info[1]):
        message += "\n" + "".join(traceback.format_exception(record.exc_info[1]))
        record.exc_info = None
    if (clean := redact(message)) != message:
        record.msg, record.args = clean, ()
    return True


def _secrets_in_environment() -> list[str]:
    """Longest first. A short value, or a plain word such as the name of a secret, may as well stand for itself."""
    values = {name: os.environ.get(name, "") for name in os.environ if _HINT.search(name.lower())}
    found = [value for name, value in values.items() if len(value) >= 8 and is_credential(name, value)]
    return sorted((value for value in found if not re.fullmatch("[a-z]{1,15}", value)), key=len, reverse=True)


def _redact(text: str, secrets: list[str], is_python: bool) -> str:
    lines = _SHAPES.sub(MASK, text).splitlines(keepends=True)
    return "".join(_redact_line(line, secrets, is_python) for line in lines)


def _redact_line(line: str, secrets: list[str], is_python: bool) -> str:
    if ":/" in line:
        line = public_url(line)
    for secret in secrets:
        line = line.replace(secret, MASK)
    if not _HINT.search(line.lower()):  # far quicker than the search below, and `gather` brings whole logs
        return line
    position = 0
    while match := _ASSIGNMENT.search(line, position):
        group = "quoted" if match["quote"] else "bare"
        position = match.start(group)  # the value may hold another assignment
        if is_python and group == "bare" and not _looks_random(match[group]):
            continue
        if _assigns_credential(match["name"], match["link"], match[group], is_quoted=bool(match["quote"])):
            line = line[:position] + MASK + line[match.end(group) :]
    return line


def _assigns_credential(name: str, link: str, value: str, *, is_quoted: bool) -> bool:
    is_variable = link == "=" and value.rstrip(")").isidentifier() and value.rstrip(")").endswith(name)
    if not is_quoted and (is_variable or _CODE.fullmatch(value)):
        return False
    if link.isspace():  # as on a command line
        return name.startswith("--") and not value.startswith("--") and is_credential(name, value)
    if "," in link and not (name.startswith("--") or name.isupper()):  # as in `argv` or `getenv`, or else just a list
        return False
    return is_credential(name, value)
