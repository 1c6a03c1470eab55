"""Telling a tracker's outage, which may be waited out, from every other failure."""

import re
import socket
import ssl
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import unquote

from embedding_repair.core.utils.errors import RepairError, get_first_line

# A server's or gateway's "not now", of which MLflow keeps only the words. A 500 may last.
BUSY = r"(error code |too many |^)(408|429|502|503|504) |^TEMPORARILY_UNAVAILABLE: "
# Database drivers raise one class for a server that is down and for a wrong password.
DATABASE_DOWN = r"(?i)connection refused|can't connect|could not (connect|translate)|time(d )?out"


class OutageError(RepairError):
    """The tracker did not answer, and may later."""


def without_credentials(text: str, uri: str) -> str:
    """`text` without the password, token or query that `uri` may hold."""
    login, _, place = uri.partition("://")[2].rpartition("@")
    for secret in (login, login.partition(":")[2], place.partition("?")[2]):
        if secret:
            text = text.replace(secret, "***").replace(unquote(secret), "***")
    return re.sub(r"://\S*@", "://", text)


@contextmanager
def translate_errors(uri: str, advice: str = "") -> Iterator[None]:
    """Give a failure of the tracker at `uri` one line. A bug keeps its traceback."""
    try:
        yield
    except RepairError:
        raise
    except Exception as error:  # Servers, databases and file stores each fail in their own way.
        place = without_credentials(uri, uri)
        if _is_outage(error):
            raise OutageError(f"MLflow could not be reached at {place}.") from None
        is_builtin = type(error).__module__ == "builtins"
        is_bug = is_builtin and not isinstance(error, OSError | ImportError)
        details = "".join(traceback.format_exception(error))
        if is_bug and without_credentials(details, uri) == details:
            raise
        cause = without_credentials(get_first_line(error), uri).rstrip(".")
        raise RepairError(f"MLflow at {place} failed: {cause}. {advice}".strip()) from None


def _is_outage(error: BaseException) -> bool:
    from requests import exceptions as http
    from sqlalchemy.exc import OperationalError

    # MLflow wraps the error that says what happened.
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    if any(isinstance(link, ssl.SSLError | http.SSLError) for link in chain):
        return False
    silence = (ConnectionError, TimeoutError, socket.gaierror, http.ConnectionError, http.Timeout)
    return any(
        isinstance(link, silence)
        or (isinstance(link, OperationalError) and re.search(DATABASE_DOWN, str(link.orig)))
        or re.search(BUSY, str(link), re.MULTILINE)
        for link in chain
    )
