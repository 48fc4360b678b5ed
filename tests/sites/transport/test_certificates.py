import shutil

import pytest
from cryptography.x509 import SubjectAlternativeName

from fedcl.cli import main
from fedcl.core.errors import InputError
from fedcl.sites.transport.credentials import Credentials, Revocations, read_certificate


@pytest.fixture
def certs(tmp_path):
    assert main(["certs", str(tmp_path / "certs"), "--clients", "2", "--client", "St Mary"]) == 0
    return tmp_path / "certs"


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*.pem")}


def test_each_party_has_its_own_key_and_no_other(certs, tmp_path):
    own = ["ca.pem", "cert.pem", "key.pem"]
    assert sorted(contents(certs / "server")) == [*own, "revoked.pem"]
    assert sorted(contents(certs / "clients" / "St Mary")) == own
    keys = list(certs.rglob("key.pem"))
    assert len({key.read_bytes() for key in keys}) == 5
    assert {key.stat().st_mode & 0o777 for key in keys} == {0o600}
    alone = shutil.copytree(certs / "clients" / "1", tmp_path / "alone")
    assert Credentials.of_client(alone, "1").key == Credentials.of_client(certs, "1").key


def test_run_again_it_only_adds(certs):
    before = contents(certs)
    assert main(["certs", str(certs), "--clients", "3"]) == 0
    after = contents(certs)
    assert before.items() <= after.items() and "clients/2/key.pem" in after


def test_hosts_add_up(certs):
    main(["certs", str(certs), "--host", "a.example", "--host", "192.0.2.7"])
    main(["certs", str(certs), "--host", "B.example"])
    extensions = read_certificate(certs / "server" / "cert.pem").extensions
    names = {str(n.value) for n in extensions.get_extension_for_class(SubjectAlternativeName).value}
    assert names == {"localhost", "127.0.0.1", "::1", "a.example", "192.0.2.7", "b.example"}


def test_a_revoked_client_stays_out_until_it_gets_a_new_key(certs):
    revoked, folder = Revocations(certs / "server"), certs / "clients" / "1"
    old = read_certificate(folder / "cert.pem")
    assert old not in revoked
    main(["certs", str(certs), "--revoke", "1"])
    main(["certs", str(certs), "--clients", "2"])
    assert read_certificate(folder / "cert.pem") in revoked
    shutil.rmtree(folder)
    main(["certs", str(certs), "--client", "1"])
    assert read_certificate(folder / "cert.pem") not in revoked
    (certs / "server" / "revoked.pem").write_text("half a file")
    assert old in revoked
    with pytest.raises(InputError, match="not a revocation list"):
        Revocations(certs / "server")


def test_a_folder_with_another_clients_certificate_is_not_taken_for_done(certs, capsys):
    (certs / "clients" / "St Mary").rename(certs / "clients" / "st mary")
    before = contents(certs)
    assert main(["certs", str(certs), "--client", "st mary"]) == 2
    assert "holds the certificate of 'St Mary'" in capsys.readouterr().err
    assert contents(certs) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--client", "../escape"], "cannot name a client"),
        (["--host", "server:9092"], "without a port"),
        (["--revoke", "st mary"], "Did you mean 'St Mary'"),
    ],
)
def test_bad_requests_change_nothing(certs, arguments, message, capsys):
    before = contents(certs.parent)
    assert main(["certs", str(certs), *arguments]) == 2
    assert message in capsys.readouterr().err
    assert contents(certs.parent) == before


def test_a_second_authority_is_not_founded_over_the_first(certs, capsys):
    shutil.rmtree(certs / "ca")
    assert main(["certs", str(certs), "--clients", "3"]) == 2
    assert "key.pem is missing" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("copied", "message"),
    [(["key.pem"], "is not the key of"), (["key.pem", "cert.pem"], "issued by another CA")],
)
def test_mixed_up_files_are_named(certs, tmp_path, copied, message):
    main(["certs", str(tmp_path / "other"), "--clients", "1"])
    for name in copied:
        shutil.copy(tmp_path / "other" / "clients" / "0" / name, certs / "clients" / "0")
    with pytest.raises(InputError, match=message):
        Credentials.of_client(certs, "0")


def test_a_missing_certificate_is_named(certs):
    with pytest.raises(InputError, match=r"no certificate in .*clients/7"):
        Credentials.of_client(certs, "7")
    with pytest.raises(InputError, match="not the server's"):
        Credentials.of_server(certs / "clients" / "0")
