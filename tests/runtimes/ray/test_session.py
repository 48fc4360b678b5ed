import pytest

from fedcl.runtimes.ray import RayOptions, connect

ray = pytest.importorskip("ray")


@pytest.mark.parametrize(("chosen", "installs"), [(None, False), ("1", True)])
def test_under_uv_ray_installs_nothing_unless_the_user_asks(chosen, installs, monkeypatch):
    constants = ray._private.ray_constants
    seen = []
    monkeypatch.delenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", raising=False)
    if chosen:
        monkeypatch.setenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", chosen)
    monkeypatch.setattr(constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", True)  # as Ray is imported
    monkeypatch.setattr(
        ray, "init", lambda **_: seen.append(constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV)
    )
    with connect(RayOptions()):
        assert seen == [installs]
    assert constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV
