"""`join --preview`: what a site would send after its first message, in words."""

from fedcl.results.site import AUDIT
from fedcl.scenario import Scenario
from fedcl.sites import protocol
from fedcl.sites.client.site import Site


def later_messages(site: Site) -> str:
    """All else that the site would send in a run, and what it has spent of its privacy."""
    scenario = site.scenario
    sent = [_uploads(scenario)]
    if scenario.privacy is None:
        sent += [request.asks_for for request in protocol.HEADERS.values() if request.asks_for]
    elif scenario.privacy.guarantee.clips == "example" and scenario.privacy.score_share:
        sent.append("one score with noise for each task")
    sentences = [f"During the run it also sends {'; '.join(sent)}."]
    if scenario.secure:
        sentences.append("The server sees the uploads only as part of a secure sum.")
    if scenario.privacy:
        sentences += ["It sends no exact count, loss or score.", site.budget.statement()]
    return " ".join([*sentences, f"Each message is entered in {AUDIT} in the state folder."])


def _uploads(scenario: Scenario) -> str:
    if scenario.privacy:
        return scenario.privacy.guarantee.uploads
    methods = (scenario.strategy, *scenario.learner.parts)
    reveals = "; ".join(f"{method.kind}: {method.reveals}" for method in methods if method.reveals)
    return f"its numbers of rows and its losses; what its methods upload ({reveals or 'nothing'})"
