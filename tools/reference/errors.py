"""The page of failures, from the catalogue in internal/reasons.py."""

import inspect
import re

from tokenloom.internal.reasons import Reason
from tools.reference.docstrings import attribute_docstrings
from tools.reference.markdown import code, table

_INTRODUCTION = """\
To find out why a request failed, look its reason up here. The reason is `error.code` in an
[HTTP reply](../http.md#errors), and `reason` in [gRPC](../grpc.md) and [Python](../python.md).
[Troubleshooting](../troubleshooting.md) covers what a worker says when it cannot start.

**Retry** says whether the same request may succeed later. If so, an HTTP reply has `Retry-After`,
and a Python error has `retryable`. Where a replica could help, tokenloom has already tried one.
TGI's routes give 422 in place of 400, and 424 in place of any 5xx."""


def page():
    yield "# Errors"
    yield _INTRODUCTION
    meanings = attribute_docstrings(Reason)
    for heading, reasons in _sections():
        yield f"## {heading}"
        yield table(
            ("Reason", "HTTP", "gRPC", "Retry", "Meaning"),
            (_row(reason, meanings) for reason in reasons),
        )


def _sections():
    _, *parts = re.split(r"\n\n    # (.*)\n", inspect.getsource(Reason))
    for heading, rows in zip(parts[::2], parts[1::2], strict=True):
        yield heading, [Reason[name] for name in re.findall(r"^    ([A-Z_]+) = ", rows, re.M)]


def _row(reason, meanings):
    assert reason.name in meanings, f"say what {reason.name} means, in a docstring below its row"
    retry = "yes" if reason.retryable else "no"
    return code(reason), reason.http_status, code(reason.code.name), retry, meanings[reason.name]
