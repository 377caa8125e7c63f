"""The id that names one request in every service's logs."""

import re
import uuid

REQUEST_ID_HEADER = "x-request-id"


def usable_request_id(offered: str) -> str:
    """The caller's id if it is safe in a header and a log line, or else a new one."""
    return offered if re.fullmatch(r"[\w.:/=+-]{1,128}", offered, re.ASCII) else uuid.uuid4().hex
