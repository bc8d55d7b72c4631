"""What every Python test needs, including those in released/, which cannot be edited."""

import sys
import time

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(nextitem):
    """Lets Gloo's threads free their last tensors before a fixture destroys the process group.

    They need the GIL for that, and PyTorch 2.4 holds it while it joins them, which is a deadlock.
    """
    dist = sys.modules.get("torch.distributed")
    if nextitem is None and dist and dist.is_available() and dist.is_initialized():
        time.sleep(0.5)
