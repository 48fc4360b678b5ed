import pytest

from tests.objectives import kinds


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A folder with the data of each kind of target, and the text models."""
    folder = tmp_path_factory.mktemp("targets")
    kinds.save_text_models(folder)
    for kind in kinds.KINDS:
        kinds.save(kind, folder / kind)
    return folder
