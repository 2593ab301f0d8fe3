from concurrent.futures import ThreadPoolExecutor

import pytest

from ce_core.errors import InputError
from ce_core.keys import load_key


def test_concurrent_callers_create_one_private_key(tmp_path):
    path = tmp_path / "new" / "fleet.key"
    with ThreadPoolExecutor(8) as pool:
        keys = set(pool.map(load_key, [path] * 8))
    assert len(keys) == 1 and list(path.parent.iterdir()) == [path]
    assert path.stat().st_mode & 0o777 == 0o600
    key = keys.pop()
    assert key.secret != load_key(tmp_path / "other").secret
    assert key.secret.hex()[:8] not in f"{key!r} {key.fingerprint}" and "\\x" not in repr(key)


def test_key_is_unchanged_by_bom_upper_case_and_crlf(tmp_path):
    key = load_key(path := tmp_path / "key")
    path.write_bytes(b"\xef\xbb\xbf" + key.secret.hex().upper().encode() + b"\r\n\r\n")
    assert load_key(path) == key


@pytest.mark.parametrize(
    ("text", "mode", "cause"),
    [("ab" * 32, 0o640, "run chmod 600"), ("ab" * 31, 0o600, "64 hex"), ("", 0o600, "64 hex")],
)
def test_invalid_key_is_rejected_without_being_printed(tmp_path, text, mode, cause):
    (path := tmp_path / "key").write_text(text)
    path.chmod(mode)
    with pytest.raises(InputError, match=cause) as error:
        load_key(path)
    assert "abab" not in str(error.value) and path.read_text() == text
