"""`join --follow`: a site that stays for period after period, and tells of its new rows."""

import threading

from flwr.app import Message

from fedcl.core.errors import InputError
from fedcl.sites import protocol
from fedcl.sites.client.site import Site
from fedcl.sites.client.watched_files import WatchedFiles
from fedcl.sites.deployable import is_about_rows
from fedcl.sites.protocol import Header, Packet


class FollowingSite:
    """Answers as its `site` does, but outlasts a period's end and all that new files may mend.

    Between periods it `has_news` when its files have changed. It then dials again, and the server
    asks for its summary anew. So nothing travels, and no log grows, while nothing happens.
    """

    def __init__(self, site: Site, files: WatchedFiles) -> None:
        self._site = site
        self._files = files
        self._is_resting = False
        """Whether the site has no part in a period, either none being open or its rows faulty."""
        self._holds_rows = False
        """Whether it has read its rows for the open period, and need not read them again."""
        self._review: threading.Thread | None = None
        """Writes the site's report while the receipt for a model travels."""

    @property
    def over(self) -> bool:
        """Whether a fault has stopped the site that its operator must see to."""
        return self._site.fault is not None

    def has_news(self) -> bool:
        """Whether the server should hear from this site. Any thread may ask."""
        return self._is_resting and self._files.has_changed()

    def answer(self, message: Message) -> Message:
        """The reply to a request."""
        site = self._site
        if self._review:
            self._review.join()
        header = _header(message)
        if isinstance(header, protocol.Ping):
            return site.answer(message)
        summarises = isinstance(header, protocol.JoinRequest) and header.wants == "data_summary"
        self._is_resting = False
        if isinstance(header, protocol.JoinRequest) and self._will_read(header):
            self._files.await_settled(site.note)
            self._files.mark_read()
        reply = site.answer(message)
        if site.fault is None:
            # A private site's periods open by the calendar, and it tells no one of a change.
            self._is_resting = summarises and not site.scenario.privacy
            self._holds_rows = not summarises
            if isinstance(header, protocol.Shutdown):
                self._review = threading.Thread(target=site.review, daemon=True)
                self._review.start()
        elif _may_pass(site.fault, header):
            site.note(f"This site waits, and tries again when anything changes: {site.fault}")
            site.fault = None
            self._holds_rows = False
            self._is_resting = True
        return reply

    def _will_read(self, greeting: protocol.JoinRequest) -> bool:
        is_same_period = greeting.agreement == self._site.store.agreement
        return greeting.wants == "data_summary" or not (self._holds_rows and is_same_period)


def _header(message: Message) -> Header | None:
    try:
        return Packet.read(message).header
    except ValueError:  # The site reports it.
        return None


def _may_pass(fault: Exception, header: Header | None) -> bool:
    """Whether other rows, here or at another site, may mend a fault."""
    if isinstance(header, protocol.Refusal):
        return not header.final
    return isinstance(fault, InputError) and is_about_rows(fault)
