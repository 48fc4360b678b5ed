"""`join --preview`: what a site would send after its first message, in words."""

from fedcl.scenario import Scenario
from fedcl.sites import protocol
from fedcl.sites.client import private
from fedcl.sites.client.door import AUDIT
from fedcl.sites.client.site import Site

_ANSWERS: dict[type[protocol.Header], str] = {
    protocol.ScoreRequest: "its scores, with a classifier's confusion matrix",
    protocol.MeasureRequest: "the sizes of its model and state",
}
_PRIVATE_UPLOADS = {
    "example": "its uploads, which are clipped and noised here",
    "client": "its clipped uploads, to whose sum the server adds the noise",
}


def later_messages(site: Site) -> str:
    """All else that the site would send in a run, and what it has spent of its privacy."""
    scenario = site.scenario
    sent = [_uploads(scenario)]
    sent += [words for request, words in _ANSWERS.items() if private.answers(scenario, request)]
    sentences = [f"During the run it also sends {'; '.join(sent)}."]
    if scenario.secure:
        sentences.append("The server sees the uploads only as part of a secure sum.")
    if scenario.privacy:
        sentences += ["It sends no count, loss or score.", site.budget.statement()]
    return " ".join([*sentences, f"Each message is entered in {AUDIT} in the state folder."])


def _uploads(scenario: Scenario) -> str:
    if scenario.privacy:
        return _PRIVATE_UPLOADS[scenario.privacy.unit]
    methods = (scenario.strategy, *scenario.learner.parts)
    reveals = "; ".join(f"{method.kind}: {method.reveals}" for method in methods if method.reveals)
    return f"its numbers of rows and its losses; what its methods upload ({reveals or 'nothing'})"
