import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from tools.s3_server import find_moto, s3_server

pytest.register_assert_rewrite("tests.helpers", "tests.scenarios")

# A shell starts a background job with Ctrl-C ignored, which the scripts under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def s3():
    """The variables that point tensorflow-io at a loopback S3 server."""
    moto = find_moto()
    if not moto:
        assert not os.environ.get("CI"), "moto_server is missing"
        pytest.skip("needs moto_server, on PATH or named by MOTO_SERVER")
    with s3_server(moto) as variables:
        yield variables
