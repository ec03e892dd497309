import os

import pytest

from tools.s3_proxy import s3_proxy


@pytest.fixture(scope="session")
def proxied(s3):
    """The variables that point a client at the fault-injecting proxy, and away from the user's own files."""
    with s3_proxy(s3) as variables:
        yield dict(variables, AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
