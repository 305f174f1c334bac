"""The cache of compiled code, on a small package of its own."""

import importlib
import os
import sys

import pytest

LOOP = """
from svmqp.runtime.compiling import compiled
{statement}

@compiled
def loop(x):
    return x + {constant}
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    folder = tmp_path / f"package_{tmp_path.name}"
    folder.mkdir()
    (folder / "__init__.py").touch()
    (folder / "unrelated.py").touch()
    (folder / "inner.py").write_text("STEP = 1")
    (folder / "outer.py").write_text(f"from {folder.name}.inner import STEP")
    (folder / "loops.py").write_text(
        LOOP.format(statement="from .outer import STEP", constant="STEP")
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    return folder


def restart(package):
    """loop(0) as a new process would find it, and whether its code came from the cache."""
    code_cache = sys.modules.get("svmqp.runtime.code_cache")
    for remembered in vars(code_cache).values() if code_cache else ():
        getattr(remembered, "cache_clear", bool)()
    for name in [name for name in sys.modules if name.startswith(package.name)]:
        del sys.modules[name]
    loop = importlib.import_module(f"{package.name}.loops").loop
    return loop(0), bool(loop.stats.cache_hits)


@pytest.mark.parametrize(
    ("statement", "constant"),
    [
        ("from {}.outer import STEP", "STEP"),
        ("from {} import (\n    outer as tuning,\n)", "tuning.STEP"),
        ("import math, {}.outer as tuning", "tuning.STEP"),
        ("if True:\n    from . import outer", "outer.STEP"),
    ],
)
def test_a_change_in_an_imported_file_is_compiled_in(package, statement, constant):
    source = LOOP.format(statement=statement.format(package.name), constant=constant)
    (package / "loops.py").write_text(source)
    assert restart(package) == (1, False)
    (package / "unrelated.py").write_text("STEP = 3")
    assert restart(package) == (1, True)
    (package / "inner.py").write_text("STEP = 2")
    assert restart(package) == (2, False)


@pytest.mark.parametrize("suffix", ["nbc", "nbi"])
@pytest.mark.parametrize("kept", [0, 100])
def test_a_damaged_file_is_replaced(package, suffix, kept):
    restart(package)
    (file,) = package.rglob(f"*.{suffix}")
    file.write_bytes(file.read_bytes()[:kept])
    assert restart(package) == (1, False)
    assert restart(package) == (1, True)


@pytest.mark.parametrize("suffix", ["nbc", "nbi"])
def test_a_failed_write_is_no_error_and_revives_no_older_code(package, monkeypatch, suffix):
    def replace_on_a_full_disk(source, target, replace=os.replace):
        if target.endswith(suffix):
            raise OSError(28, "No space left on device")
        replace(source, target)

    restart(package)
    (package / "inner.py").write_text("STEP = 2")
    monkeypatch.setattr(os, "replace", replace_on_a_full_disk)
    assert restart(package) == (2, False)
    assert restart(package) == (2, False)
