"""The server's side of the gate: a period whose model most sites hold back is taken back.

The sites first try the model and say what they would do. Only then is it handed over, so that a
site whose own rows have spoiled the model does not put it into use either.
"""

from collections.abc import Mapping

from fedcl.core.formats import read_json
from fedcl.inference.saved import kept_endings
from fedcl.results import RunFolder
from fedcl.scenario.ownership import shared_fingerprint
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.server import rollback
from fedcl.sites.deployable import hold_own_rows
from fedcl.sites.protocol import Judgement
from fedcl.sites.server.handover import Handover
from fedcl.sites.server.monitor import Monitor
from fedcl.sites.server.setbacks import Setback


def round_to_return_to(resolved: ResolvedScenario, monitor: Monitor) -> int | None:
    """Where the run's last extension began. None if the sites have no say in whether it stands."""
    scenario = resolved.scenario
    # Two secure sums from one model would differ by the update of the site whose rows had changed.
    if scenario.privacy or scenario.secure or not hold_own_rows(scenario):
        return None
    endings = kept_endings(monitor.folder.path)
    return max((round for round in endings if round < monitor.round), default=None)


def count_verdicts(
    handover: Handover,
    resolved: ResolvedScenario,
    monitor: Monitor,
    verdicts: Mapping[str, Judgement],
    began: int,
) -> Handover:
    """Let the rounds since `began` stand, unless most of the sites that tested them are against."""
    folder = monitor.folder
    tested = {name: verdict for name, verdict in verdicts.items() if verdict.compared}
    against = sum(verdict.held_back for verdict in tested.values())
    if 2 * against <= len(tested):
        return handover.write(folder, judged_until=None, setbacks=())
    setback = Setback.of(
        resolved.catalog.record["agreement"],
        read_json(kept_endings(folder.path)[began] / "data.json")["agreement"],
        shared_fingerprint(resolved.scenario),
        tested,
    )
    monitor.record(
        "held_back",
        "",
        f"{against} of {len(tested)} sites hold back the model of {setback.period}. The next "
        f"period starts from round {began}, and tries these rows again.",
    )
    setbacks = (*handover.setbacks, setback)
    return handover.write(folder, judged_until=None, setbacks=setbacks, returning_to=began)


def record_verdicts(monitor: Monitor, verdicts: Mapping[str, Judgement]) -> None:
    """Log which model the sites have in use, with an event for each that has kept its old one."""
    for name, verdict in verdicts.items():
        if verdict.held_back:
            said = f"Client {name} holds model {verdict.version} back, and keeps {verdict.in_use}."
            if verdict.unlike:
                said += f" Its rows of {', '.join(verdict.unlike)} are unlike its earlier ones."
            monitor.record("held_back", name, said)
    if passed := [verdict.version for verdict in verdicts.values() if not verdict.held_back]:
        monitor.note(f"Model {passed[0]} is in use at {len(passed)} of {len(verdicts)} sites.")


def take_back_if_due(handover: Handover, folder: RunFolder) -> Handover:
    """Take back a period that was held back, if that is not done yet. It can be repeated."""
    if handover.returning_to is None:
        return handover
    if handover.returning_to in kept_endings(folder.path) or rollback.is_cut_short(folder.path):
        rollback.take_back(folder)
    # Unlike after an operator's rollback, no site has put the later model into use.
    return handover.write(folder, returning_to=None, rolled_back=False)
