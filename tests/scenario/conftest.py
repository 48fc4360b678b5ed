import textwrap

import pytest

from fedcl.scenario import shipped


@pytest.fixture
def write(tmp_path):
    def write(text, name="mine.yaml"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return path

    return write


@pytest.fixture
def preset(write, tmp_path, monkeypatch):
    """`guard` as the only shipped preset, so that retuning the real ones breaks no test."""
    monkeypatch.setattr(shipped, "ROOT", tmp_path / "shipped")
    text = """
        description: About the preset
        strategy: {kind: fedprox, mu: 0.5}
        learner: {kind: ewc, strength: 7}
        training: {lr: 0.25, epochs: 3}
    """
    return write(text, "shipped/strategies/guard.yaml")
