"""The scenarios and method presets that come with fedcl."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the two folders inside the package. A checkout has them at its top.
ROOT = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent


def shipped_scenarios() -> dict[str, Path]:
    """The files of the scenarios that come with fedcl, by name."""
    return _by_name(ROOT / "scenarios")


def shipped_presets() -> dict[str, Path]:
    """The files of the method presets that come with fedcl, by name."""
    return _by_name(ROOT / "strategies")


def _by_name(folder: Path) -> dict[str, Path]:
    files = folder.rglob("*.yaml")
    return dict(sorted((f.relative_to(folder).with_suffix("").as_posix(), f) for f in files))
