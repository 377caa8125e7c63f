"""Outside programs that some tests use as real clients."""

import os
import shutil

import pytest


def require(program):
    """Its path. Without it the test is skipped, except in CI, which installs it."""
    if path := shutil.which(program):
        return path
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    return None
