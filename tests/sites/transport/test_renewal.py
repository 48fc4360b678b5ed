"""Certificates near their end, their renewal, and clocks that are wrong."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509

from fedcl.cli import main
from fedcl.core.errors import InputError
from fedcl.network.records import ensure_identity
from fedcl.sites.transport import authority, upkeep, validity
from fedcl.sites.transport import grid as grid_module
from fedcl.sites.transport.credentials import Credentials, Revocations, read_certificate
from fedcl.sites.transport.dial import answer_server
from fedcl.sites.transport.grid import GrpcGrid
from fedcl.sites.transport.health import reach
from tests.sites.rig import LONG_S, start, until
from tests.sites.transport.test_certificates import contents
from tests.sites.transport.test_link import Echo

DAY = timedelta(days=1)


def make(folder, *arguments, **dates):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in dates.items():
            patch.setattr(authority, name, value)
        assert main(["certs", str(folder), *arguments]) == 0
    return folder


def make_without_renewing(folder, *arguments, **dates):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(validity, "NOTICE", DAY)
        make(folder, *arguments, **dates)


@pytest.fixture
def ending(tmp_path):
    """Every certificate ends in five days."""
    arguments = ["--clients=3", "--host=hub.example"]
    return make(tmp_path / "certs", *arguments, LIFETIME=5 * DAY, SKEW=100 * DAY)


def listen(certs, note=str):
    ensure_identity()
    return GrpcGrid("127.0.0.1:0", Credentials.of_server(certs), 1, note)


def health(grid, certs, capsys):
    capsys.readouterr()
    status = main(["health", f"--certs={certs}", f"--address={grid.address}"])
    said = capsys.readouterr()
    return status, " ".join((said.out + said.err).split())


def set_clock(monkeypatch, ahead):
    monkeypatch.setattr(validity, "now", lambda: datetime.now(UTC) + ahead)


def test_a_renewal_moves_every_end_and_keeps_keys_names_and_revocations(ending, tmp_path):
    make_without_renewing(ending, "--revoke=2", LIFETIME=5 * DAY)
    before = contents(ending)
    at_site = shutil.move(ending / "clients/1", tmp_path / "at-site")
    make(ending)
    for name in ("cert.pem", "ca.pem"):
        shutil.copy(ending / "clients/1" / name, at_site)
    in_nine_years = datetime.now(UTC) + 9 * 365 * DAY
    for folder in (ending / "server", ending / "clients/0", at_site):
        assert min(Credentials.read(folder).ends.values()) > in_nine_years
    listed = x509.load_pem_x509_crl((ending / "server/revoked.pem").read_bytes())
    assert listed.next_update_utc > in_nine_years
    after = contents(ending)
    assert all(after[name] == before[name] for name in after if name.endswith("key.pem"))
    assert after["clients/2/cert.pem"] == before["clients/2/cert.pem"]
    assert read_certificate(ending / "clients/2/cert.pem") in Revocations(ending / "server")
    names = read_certificate(ending / "server/cert.pem").extensions
    hosts = names.get_extension_for_class(x509.SubjectAlternativeName).value
    assert x509.DNSName("hub.example") in hosts
    assert contents(make(ending)) == after


def test_a_younger_certificate_gets_the_renewed_authority(ending):
    make_without_renewing(ending, "--client=late")
    younger = (ending / "clients/late/cert.pem").read_bytes()
    make(ending)
    assert (ending / "clients/late/cert.pem").read_bytes() == younger
    assert (ending / "clients/late/ca.pem").read_bytes() == (ending / "ca/ca.pem").read_bytes()


def test_old_and_renewed_files_meet_and_a_running_server_takes_up_its_own(
    ending, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(grid_module, "SWAP_PAUSE_S", 0)
    old = shutil.copytree(ending, tmp_path / "old")
    log = []
    with listen(ending, log.append) as grid, listen(old) as old_grid:
        assert len(log) == 2 and all("in 5 days" in line for line in log)
        status, said = health(grid, old / "clients/0", capsys)
        assert status == 0 and "cert.pem ends on" in said and "server's certificate ends" in said
        make(ending)
        assert health(old_grid, ending / "clients/0", capsys)[0] == 0
        assert health(grid, old / "clients/0", capsys)[0] == 0
        status, said = health(grid, ending / "clients/0", capsys)
        assert status == 0 and "warning" not in said
        make(ending, "--revoke=0")
        for files in (old, ending):
            assert "revoked" in health(grid, files / "clients/0", capsys)[1]


@pytest.mark.slow
def test_a_server_outlasts_many_sites_that_dial_while_it_is_renewed(ending):
    site = Credentials.of_client(ending, "0")
    with listen(ending) as grid, ThreadPoolExecutor(8) as pool:
        answers = [pool.submit(reach, grid.address, site, str, str) for _ in range(400)]
        answers[100].result(LONG_S)
        make(ending)
        assert [answer.result(LONG_S) for answer in answers] == [{}] * 400


def test_a_party_that_keeps_running_warns_each_day_until_its_files_are_renewed(
    tmp_path, monkeypatch
):
    certs = make(tmp_path, "--clients=1", LIFETIME=100 * DAY)
    monkeypatch.setattr(upkeep, "LOOK_S", 0.005)
    log = []
    watched = upkeep.Upkeep(Credentials.of_client(certs, "0"), log.append)
    with watched.watching():
        assert not log
        for days, lines in ((60, 2), (61, 4)):
            set_clock(monkeypatch, days * DAY)
            until(lambda lines=lines: len(log) >= lines)
        assert "in 40 days" in log[0] and "in 39 days" in log[3]
        make(certs)
        until(lambda: watched.current() == Credentials.of_client(certs, "0"))
    assert all("are in use" in line for line in log[4:]) and log[4:]


def test_half_a_file_or_another_partys_files_are_not_taken_up(ending):
    first = Credentials.of_client(ending, "0")
    watched = upkeep.Upkeep(first, str)
    (first.folder / "cert.pem").write_bytes(first.certificate[:100])
    assert watched.current() == first
    shutil.copytree(ending / "clients/1", first.folder, dirs_exist_ok=True)
    assert watched.current() == first


def test_a_following_site_outlasts_a_server_whose_certificate_has_expired(ending, tmp_path):
    site = Credentials.read(shutil.copytree(ending / "clients/0", tmp_path / "site"))
    server = ending / "server"
    held = Credentials.read(server)
    make_without_renewing(ending, "--host=other.example", LIFETIME=-DAY, SKEW=2 * DAY)
    expired = Credentials(server, held.key, (server / "cert.pem").read_bytes(), held.authority)
    ensure_identity()
    log = []
    site_log = []
    echo = Echo()
    with GrpcGrid("127.0.0.1:0", expired, 1, log.append) as grid:
        with pytest.raises(InputError, match="has expired, and this machine's clock says"):
            answer_server(grid.address, site, echo, str, LONG_S)
        following = start(
            lambda: answer_server(grid.address, site, echo, site_log.append, has_news=bool)
        )
        until(lambda: any("has expired" in line for line in site_log))
        make(ending)
        until(grid.get_node_ids)
        echo.over = True
    following.result(LONG_S)
    assert any("client 0 has connected ends on" in line for line in log)


def test_a_slow_clock_is_named_by_a_partys_own_files(tmp_path, monkeypatch, capsys):
    certs = make(tmp_path, "--clients=1")
    before = contents(certs)
    set_clock(monkeypatch, -3 * DAY)
    reading = f"this machine's clock says {datetime.now(UTC) - 3 * DAY:%Y-%m-%d}"
    with pytest.raises(InputError, match=reading):
        Credentials.of_client(certs, "0")
    assert main(["certs", str(certs), "--clients=2"]) == 2
    assert "clock" in capsys.readouterr().err and contents(certs) == before


def test_a_slow_clock_is_named_where_only_the_servers_certificate_is_new(ending, capsys):
    held = Credentials.of_server(ending)
    make_without_renewing(ending, "--host=other.example", SKEW=-2 * DAY)
    future = (held.folder / "cert.pem").read_bytes()
    server = Credentials(held.folder, held.key, future, held.authority)
    with GrpcGrid("127.0.0.1:0", server, 1, str) as grid:
        status, said = health(grid, ending / "clients/0", capsys)
    assert status == 1 and "not valid yet, and this machine's clock says" in said


def test_health_compares_the_two_clocks(ending, monkeypatch, capsys):
    class FastClock:
        now = staticmethod(lambda: datetime.now(UTC) + 3 * DAY)

    with listen(ending) as grid:
        assert "clock" not in health(grid, ending, capsys)[1]
        monkeypatch.setattr(grid_module, "validity", FastClock)
        status, said = health(grid, ending, capsys)
    assert status == 0 and f"the server's says {FastClock.now():%Y-%m-%d}" in said
