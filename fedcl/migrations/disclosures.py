"""What a site has disclosed, rebuilt from its audit log. Format 1 kept no other record of it."""

from pathlib import Path

from fedcl.data.own import sites
from fedcl.data.own.disclosures import Disclosures
from fedcl.migrations.records import audited


def from_audit_log(path: Path) -> Disclosures:
    """All that the log shows to have been sent. It also serves a site that has lost its record."""
    told = Disclosures()
    for entry in audited(path):
        # Only the summary of a site's own file has `parts`.
        if entry["kind"] == "data_summary" and "parts" in entry["header"]["summary"]:
            sites.adopt(entry["header"]["summary"], told)
        elif entry["kind"] == "site_catalog":
            sites.settle(entry["header"]["catalog"]["record"].get("agreement"), told)
    return told
