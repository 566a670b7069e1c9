"""Describes librdkafka's errors and log lines without quoting them.

Their text can hold any setting, whole or in part: addresses, user names, paths, and substrings of a token.
No search for such substrings is complete, so a description consists only of constants and setting names.
"""

import logging
import re
from collections.abc import Collection

_log = logging.getLogger("fedopt")
_CAUSES = {
    "No such configuration property": "librdkafka has no such setting",
    "Invalid value|Expected bool value|Unsupported value": "invalid value",
    "outside allowed range": "the value is out of range",
    "must be set|must be [<>]|mutually exclusive|is mandatory": "a related setting is missing or conflicts",
    "Java JAAS|Java TrustStores": "Java's settings do not apply; use sasl.username, sasl.password and ssl.*",
    "not supported in this build|No provider for SASL": "this build of librdkafka lacks the feature",
    "Unsupported SASL mechanism": "the SASL mechanism is not supported",
    "location failed": "the file cannot be loaded",
    "bad decrypt|bad password": "the key's password is wrong",
    "not in PEM format|no start line|PEM lib": "the key or certificate is not in PEM format",
    "Connection refused": "connection refused",
    "Connection reset": "connection reset",
    "Network is unreachable|No route to host": "the host is unreachable",
    "Failed to resolve": "a broker's host name cannot be resolved",
    "timed out": "timed out",
    "Disconnected": "the broker closed the connection",
    "security.protocol configuration|broker might require|connecting to a PLAINTEXT": (
        "check properties.security.protocol"
    ),
    "SSL handshake failed": "the TLS handshake failed",
    "certificate verify failed": "the broker's certificate cannot be verified",
    "SASL authentication error|Authentication failed": "the broker rejected the credentials",
}


def find_causes(text: str) -> list[str]:
    """Return the fixed descriptions of the known causes that librdkafka's `text` mentions."""
    return [cause for pattern, cause in _CAUSES.items() if re.search(pattern, text)]


def describe_settings_error(text: str, setting_names: Collection[str]) -> str:
    """Describe why librdkafka refused to create a client with the settings `setting_names`."""
    candidates = sorted({*setting_names, "sasl.username", "sasl.password"})
    names = [name for name in candidates if re.search(rf"(?<![\w.]){re.escape(name)}(?!\.?\w)", text)]
    subject = ", ".join(f"properties.{name}" for name in names) or "properties.*"
    return f"Invalid option {subject}: {'; '.join(find_causes(text)) or 'librdkafka rejects it'}"


class ClientLogger:
    """Receives the log lines that librdkafka would print on standard error."""

    def __init__(self, label: str) -> None:
        self._label = label

    def log(self, level: int, _template: str, facility: str, _client_name: str, text: str) -> None:
        """Log `facility` and the known causes in `text`, but never `text`, which may hold a secret."""
        description = "; ".join([facility, *find_causes(text)])
        _log.log(level, f"librdkafka, for {self._label}: {description}.")
