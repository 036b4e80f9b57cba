import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from kernelgate.errors import BadInput
from kernelgate.evidence import keys


def test_a_key_is_private_and_never_overwritten(tmp_path):
    path = tmp_path / "key.pem"
    public = keys.generate(path)
    assert path.stat().st_mode & 0o077 == 0
    with pytest.raises(BadInput, match="never overwritten"):
        keys.generate(path)
    assert keys.load(path).public_key.keyid == public


def test_a_bad_key_is_an_error_rather_than_no_signature(tmp_path, monkeypatch):
    path = tmp_path / "key.pem"
    monkeypatch.setenv(keys.KEY_VARIABLE, str(path))
    with pytest.raises(BadInput, match="Cannot read"):
        keys.runner_signer()
    path.write_text("not a key")
    with pytest.raises(BadInput, match="PEM"):
        keys.runner_signer()
    layout = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    path.write_bytes(ec.generate_private_key(ec.SECP256R1()).private_bytes(*layout))
    with pytest.raises(BadInput, match="not an Ed25519 key"):
        keys.runner_signer()
