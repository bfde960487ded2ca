"""Network errors and refusals, in words that name the cause."""

import errno
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

import aiohttp

from graphcore.units import s_to_ns
from live.credentials import Redactor

NETWORK_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
TURNED_AWAY_STATUSES = frozenset({429, 502, 503, 504, 529})
"""Too many requests, overloaded, or down behind a gateway."""
_ERROR_CHARS = 500
_NAME_MISMATCH_CODES = (62, 64)  # OpenSSL's, for a host name and for an IP address.
_LONGEST_RETRY_AFTER_S = 86_400

Fault = tuple[str, str]
"""Our words, then those of the server or the library, which may hold a secret."""


def describe_network_error(error: BaseException) -> Fault:
    if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE):
        return "out of open files; raise the limit with ulimit -n, or add --workers", ""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        if getattr(error.certificate_error, "verify_code", None) in _NAME_MISMATCH_CODES:
            cause = f"the server's certificate is for another host name than {error.host}; use that name"
        elif "expired" in str(error):
            cause = "the server's certificate has expired; renew it"
        else:
            cause = "the server's certificate is not trusted; name its authority in SSL_CERT_FILE"
        return f"{cause}, or pass --insecure", str(error)
    if isinstance(error, aiohttp.ClientConnectorError):
        return "cannot connect", str(error)
    if isinstance(error, aiohttp.ServerDisconnectedError | aiohttp.ClientOSError):
        return "the connection broke", str(error)
    return "the connection broke before the reply's end", f"{type(error).__name__}: {error}"


def fault_text(fault: Fault, redactor: Redactor) -> str:
    cause, evidence = fault
    return f"{cause}: {' '.join(redactor.error(evidence).split())[:_ERROR_CHARS]}" if evidence else cause


def retry_after_ns(headers: Mapping[str, str]) -> int:
    """The wait that a refusal asks for, or 0 if it names none."""
    value, wait_s = headers.get("retry-after", ""), 0.0
    with suppress(ValueError, OverflowError):
        if milliseconds := headers.get("retry-after-ms"):
            wait_s = float(milliseconds) / 1000
        elif value[:1].isdigit():
            wait_s = float(value)
        else:
            wait_s = parsedate_to_datetime(value).timestamp() - time.time()
    return s_to_ns(min(wait_s, _LONGEST_RETRY_AFTER_S)) if wait_s > 0 else 0
