"""A site's state folder: whose it is, and the states that its server may name."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from fedcl.client.state import STORED, ClientState
from fedcl.core import archive
from fedcl.core.disk import deny_others
from fedcl.core.errors import InputError, RunError
from fedcl.core.formats import FORMAT
from fedcl.core.locking import locked
from fedcl.data.own.disclosures import Disclosures
from fedcl.inference.saved import FROZEN, GLOBAL
from fedcl.migrations import records
from fedcl.migrations.folders import upgrade_site
from fedcl.results import RunFolder
from fedcl.scenario import Scenario, portable
from fedcl.scenario.comparison import as_begun, with_defaults_of
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.server.added_outputs import grown_outputs, pad
from fedcl.sites.client.disclosed import read_disclosures, write_disclosures
from fedcl.sites.client.door import quotable
from fedcl.sites.client.store import SiteStore

OWNER = "site.json"
PAID = "paid"
_WRITTEN = (
    "scenario.yaml",
    "data.json",
    GLOBAL,
    FROZEN,
    "clients",
    "states",
    "models",
    "gate.jsonl",
    "review.json",
    "alone.safetensors",
    "report.html",
)


class StateFolder(SiteStore):
    """Stores one client's states on a site's disk, by the serial number of their job."""

    def __init__(self, path: Path, client: str) -> None:
        self.path = path
        self.client = client
        self.files = RunFolder(path)
        self.run: str | None = None
        self.finished: str | None = None
        """What the run was last seen to finish with: a site's `signature`."""
        self.agreement: dict[str, Any] | None = None
        self.payments = 0
        """How many lines the site's privacy ledger must have at least."""
        self.settings: dict[str, Any] | None = None
        """The site's portable scenario, without the keys that were added since its run began."""
        self.forgotten = 0
        """How often the site has heard that its server forgot another site."""
        self.model_withdrawn = False
        """Whether its models were trained with such a site, so that the next must replace them."""
        self._scenario: Scenario | None = None
        self._recent: tuple[int, ResolvedScenario, ClientState] | None = None

    @contextmanager
    def claim(self, wait_s: float = 0) -> Iterator[None]:
        """Lock the folder for this process, and check that it belongs to this client."""
        with locked(self.path, "state folder", "another process is using", wait_s):
            self._recent = None
            self.read_owner()
            upgrade_site(self.path, STORED)
            self._restrict()
            yield

    def follow(self, scenario: Scenario) -> Scenario:
        """Take up the site's scenario, and return it with the defaults that its run began with."""
        if self.payments and self.settings:
            _check_ids_are_read_alike(self.settings["data"], portable(scenario)["data"])
        self._scenario = with_defaults_of(scenario, self.settings or {})
        return self._scenario

    def as_begun(self, scenario: Scenario) -> Scenario:
        """The scenario, with a fingerprint that no key of a later release changes."""
        return as_begun(scenario, self.settings) if self.settings else scenario

    def enter(self, run: str, agreement: dict[str, Any] | None) -> None:
        """Tie the folder to the server's run. A folder that holds another run's state is
        refused."""
        if self.run not in (None, run) and (self.finished or self.serials()):
            cause = f"{self.path} holds the state of another run than the server's"
            raise quotable(InputError(f"{cause}. Give each run a state folder of its own."))
        if (self.run, self.agreement) != (run, agreement):
            self.run = run
            self.agreement = agreement
            self._write_owner()

    def mark_finished(self, signature: str | None) -> None:
        """Record the signature with which the run finished, or None if it goes on."""
        self.finished = signature
        self._write_owner()

    def mark_payments(self, payments: int) -> None:
        """Record the length of the privacy ledger, so that an older copy of it is noticed."""
        self.payments = payments
        self._write_owner()

    def take_up_forgetting(self, first_touched: Sequence[int], note: Callable[[str], None]) -> None:
        """Delete the states that a forgotten site has touched, and mark the models as withdrawn.

        `first_touched` has a serial number for each time that the server has forgotten a site.
        """
        if len(first_touched) == self.forgotten:
            return
        unheard = first_touched[self.forgotten :]
        has_models = any((self.path / name).exists() for name in (GLOBAL, "clients"))
        if unheard and (has_models or self.serials()):
            self._delete(serial for serial in self.serials() if serial >= min(unheard))
            self._recent = None
            self.model_withdrawn = True
            note(
                "A site has withdrawn its consent, and the run is played again without it. The "
                "next model will replace all that this site has, whatever it scores."
            )
        self.forgotten = len(first_touched)
        self._write_owner()

    def mark_model_replaced(self) -> None:
        """Record that no model of a forgotten site is left in the folder."""
        self.model_withdrawn = False
        self._write_owner()

    def load(self, serial: int | None, resolved: ResolvedScenario) -> ClientState:
        """The state that the job `serial` led to, or a new client's state for None."""
        if serial is None:
            return ClientState()
        if self._recent and self._recent[:2] == (serial, resolved):
            return self._recent[2]
        path = self._file(serial)
        if not path.is_file():
            cause = f"{self.path} lacks the state that the server goes on from, {path.name}"
            cure = "Use the state folder that this client had, or restore it from a backup."
            raise quotable(RunError(f"{cause}. {cure}"))
        try:
            saved = archive.read(path, STORED, resolved.layout.device)
        except archive.DamagedError as error:
            raise RunError(f"{path} is damaged: {error}") from None
        # An extension may have added classes since this was saved.
        state: ClientState = pad(saved["state"], grown_outputs(saved["outputs"], resolved))
        return state

    def save(
        self,
        serial: int,
        state: ClientState,
        resolved: ResolvedScenario,
        keep: Collection[int | None],
    ) -> None:
        """Write a state durably, and delete all others except those in `keep`."""
        if self.finished:
            self.mark_finished(None)
        self._delete(set(self.serials()) - set(keep))
        archive.replace({"state": state, "outputs": resolved.catalog.outputs}, self._file(serial))
        self._recent = serial, resolved, state

    def read_owner(self) -> None:
        """Learn the folder's run and agreement, and check that it belongs to this client."""
        path = self.path / OWNER
        if not path.exists():
            if found := [name for name in _WRITTEN if os.path.lexists(self.path / name)]:
                raise InputError(
                    f"a site would overwrite {', '.join(found)} in {self.path}. Choose another "
                    "state folder."
                )
            return
        owner = records.read_owner(path)
        try:
            self.run = owner["run"]
            client = owner["client"]
            self.finished = owner["finished"]
            self.agreement = owner["agreement"]
            self.payments = owner["payments"]
            self.settings = owner["settings"] if self.finished or self.serials() else None
        except KeyError as error:
            raise InputError(f"{path} is damaged: it has no {error}") from None
        self.forgotten = owner.get("forgotten", 0)
        self.model_withdrawn = owner.get("model_withdrawn", False)
        if client != self.client and (self.finished or self.serials()):
            raise InputError(f"{self.path} holds the state of client {client}, not {self.client}")
        if client != self.client:
            self.run = None

    def serials(self) -> list[int]:
        """The states that the folder holds."""
        files = self.path.glob("states/*.safetensors")
        return sorted(int(file.stem) for file in files if file.stem.isdecimal())

    def read_disclosures(self) -> Disclosures:
        return read_disclosures(self.path)

    def write_disclosures(self, told: Disclosures) -> None:
        write_disclosures(self.path, told)

    @cached_property
    def _followed_settings(self) -> dict[str, Any] | None:
        return portable(self.as_begun(self._scenario)) if self._scenario else None

    def _write_owner(self) -> None:
        self.settings = self._followed_settings or self.settings
        owner = {
            "format": FORMAT,
            "run": self.run,
            "client": self.client,
            "finished": self.finished,
            "agreement": self.agreement,
            "payments": self.payments,
            "settings": self.settings,
            "forgotten": self.forgotten,
            "model_withdrawn": self.model_withdrawn,
        }
        self.files.write_json(OWNER, owner)
        self._restrict()

    def _restrict(self) -> None:
        """Make the folder, and all that a site writes to it, readable by its owner alone."""
        written = [self.path / name for name in (".lock", OWNER, *_WRITTEN)]
        deny_others(self.path, *written, *(inner for top in written for inner in top.rglob("*")))

    def _delete(self, serials: Iterable[int]) -> None:
        try:
            for serial in serials:
                self._file(serial).unlink()
        except OSError as error:
            raise RunError(f"cannot delete {error.filename}: {error.strerror}") from error

    def _file(self, serial: int) -> Path:
        return self.path / "states" / f"{serial}.safetensors"


def _check_ids_are_read_alike(stored: dict[str, Any], asked: dict[str, Any]) -> None:
    had_folded, folds = (data.get("match_case") is False for data in (stored, asked))
    if (stored.get("public") or {}).get("id") and had_folded != folds:
        raise InputError(
            "this private site knows the rows that it has paid for by data.public.id, and would "
            "read those names in another way. Leave this as it was.",
            "data.match_case",
        )
