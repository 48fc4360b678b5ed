import pytest
import torch

from tests.skips import pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401

# Tiny models gain nothing from more, and results depend on the count in their last bits.
torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="session")
def _own_record_of_trusted_code(tmp_path_factory):
    """The tests neither read nor add to the record of the user who runs them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDCL_TRUST", str(tmp_path_factory.mktemp("trusted")))
        yield
