import sys
from types import ModuleType

from fedcl.runtimes.ray import own_code

FILES = {
    "net.py": "def build():\n    import late\n    from parts import layers\n",
    "late.py": "import importlib\n\ndef load():\n    importlib.import_module('later')\n",
    "later.py": "import net, torch\n",
    "parts/__init__.py": "",
    "parts/layers.py": "def make():\n    from .blocks import Block\n",
    "parts/blocks.py": "",
}


def test_modules_that_are_imported_inside_functions_are_gathered(tmp_path, monkeypatch):
    own_code.write(tmp_path, FILES | {"unused.py": "", "parts/unused.py": ""})
    imported = ModuleType("net")
    imported.__file__ = str(tmp_path / "net.py")
    monkeypatch.setitem(sys.modules, "net", imported)
    assert own_code.gather(tmp_path) == FILES
