import base64
import gzip

import pytest
import vl_convert

from fedcl.report import bundle


def script():
    packed = bundle.packed_script.__wrapped__()  # as a new process would call it
    return gzip.decompress(base64.b64decode(packed, validate=True)).decode()


@pytest.fixture
def made(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(bundle, "user_cache_path", lambda name: tmp_path / "cache")
    monkeypatch.setattr(vl_convert, "javascript_bundle", lambda: calls.append(1) or "é\r\nvega")
    return calls


def test_it_is_made_once_for_each_version(made, monkeypatch):
    assert (script(), script(), len(made)) == ("é\r\nvega", "é\r\nvega", 1)
    monkeypatch.setattr(bundle, "version", lambda package: "99")
    assert (script(), len(made)) == ("é\r\nvega", 2)


def test_a_damaged_copy_is_replaced(made, tmp_path):
    script()
    (file,) = (tmp_path / "cache").iterdir()
    file.write_bytes(file.read_bytes()[:-2])
    assert (script(), script(), len(made)) == ("é\r\nvega", "é\r\nvega", 2)


def test_a_cache_that_cannot_be_written_costs_only_time(made, tmp_path):
    (tmp_path / "cache").write_text("a file, where the folder should be")
    assert (script(), script(), len(made)) == ("é\r\nvega", "é\r\nvega", 2)
