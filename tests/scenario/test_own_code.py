import hashlib

from fedcl.scenario import load_scenario
from fedcl.scenario.own_code import digests_by_file

NET = (
    b"import torch\n\n"
    b"def net(inputs, outputs):\n"
    b"    from parts.sizes import WIDTH\n"
    b"    return torch.nn.Linear(inputs, outputs)\n"
)


def digests(folder, ending=b"\n", width=b"8"):
    (folder / "parts").mkdir(parents=True)
    (folder / "nets.py").write_bytes(NET.replace(b"\n", ending))
    (folder / "parts/sizes.py").write_bytes(b"WIDTH = " + width + ending)
    (folder / "unused.py").write_text(folder.name)
    (folder / "s.yaml").write_text("data: digits\nmodel: nets:net\n")
    return digests_by_file(load_scenario(folder / "s.yaml"))


def test_digests_name_the_file_that_differs_and_ignore_place_and_line_endings(tmp_path):
    here = digests(tmp_path / "here")
    assert here == {
        "nets.py": hashlib.sha256(NET).hexdigest(),
        "parts/sizes.py": hashlib.sha256(b"WIDTH = 8\n").hexdigest(),
    }
    assert digests(tmp_path / "windows", ending=b"\r\n") == here
    edited = digests(tmp_path / "edited", width=b"9")
    assert [name for name in here if here[name] != edited[name]] == ["parts/sizes.py"]
