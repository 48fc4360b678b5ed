"""A private site without a usable row answers as any other, since one row would change that."""

import pytest

from tests.sites.test_private import run


@pytest.mark.parametrize(
    "sections",
    [
        {},
        {"strategy": "fed3r", "learner": "finetune"},
        {"privacy": {"unit": "client", "epsilon": 2}, "learner": "replay"},
    ],
)
@pytest.mark.slow
def test_a_private_site_without_rows_uploads_in_every_round(sections, federation):
    result, sent = run(federation, [0, 40, 50], **sections)
    assert result.rounds["clients"].tolist() == [3, 3]
    assert sum(bool(message["arrays"]) for message in sent) == 2
