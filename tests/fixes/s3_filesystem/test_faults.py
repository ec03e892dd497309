import shutil
import ssl
import subprocess
from pathlib import Path

import pytest

from tests import scenarios
from tests.fixes.s3_filesystem.marks import on_ours
from tools.s3_proxy import s3_proxy

FAULTS = Path(__file__).parent / "cases" / "faults.py"
NAMES = scenarios.names(FAULTS)
pytestmark = on_ours


@pytest.mark.parametrize("name", NAMES)
def test_scenario(name, proxied):
    assert not scenarios.play_once(FAULTS, *NAMES, **proxied).error(name)


def test_no_exception_is_lost_in_a_callback(proxied):
    scenarios.play_once(FAULTS, *NAMES, **proxied).assert_clean()


@pytest.mark.slow
def test_memory_stays_small_at_one_gigabyte(proxied):
    assert scenarios.play(FAULTS, "memory_at_one_gigabyte", env=proxied)["memory_at_one_gigabyte"] < 100


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl, to make a certificate")
def test_certificates_are_verified_unless_told_otherwise(proxied, s3, tmp_path):
    certificate, key = tmp_path / "certificate", tmp_path / "key"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=s3 -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with s3_proxy(s3, tls) as secure:
        env = dict(proxied, SECURE=secure["S3_ENDPOINT"], CERTIFICATE=certificate)
        scenarios.play(FAULTS, "certificates", env=env).assert_clean()
