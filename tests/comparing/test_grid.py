import pytest

from fedcl.comparing.grid import split_values, variants
from fedcl.core.machine import usable_cpus


@pytest.mark.parametrize(
    "values",
    [
        ["none", "{kind: topk, fraction: 0.01}", "[int8, {kind: topk, fraction: 0.1}]"],
        ["'a,b'", '"c,\\"]"', "{name: 'it''s, }'}"],
        ["it's", "o'clock"],
    ],
)
def test_only_outer_commas_split(values):
    assert split_values(", ".join(values)) == values


def test_methods_and_keys_make_a_product_in_order():
    grid = variants(["a,b", "c"], ["x=1,2", "y.z=[3, 4],5"])
    assert [variant.method for variant in grid] == list("aaaabbbbcccc")
    assert grid[1].overrides == ["x=1", "y.z=5"]
    assert grid[2].overrides == ["x=2", "y.z=[3, 4]"]


@pytest.mark.parametrize(
    ("line", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "1600000 100000"}, 8),
        ("3:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "300", "cpu/cpu.cfs_period_us": "100"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 8),
    ],
)
def test_cpus_are_limited_by_affinity_and_quota(tmp_path, monkeypatch, line, files, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)), raising=False)
    tree = {"proc/self/cgroup": line} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_cpus(tmp_path) == expected
