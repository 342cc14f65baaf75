"""Compile caches that are damaged or not private, and machines that lack the usual."""

import getpass
import importlib
import multiprocessing
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

import trl_agents as ta
from trl_agents._base.errors import Notice
from trl_agents._jit.compile import compiling
from trl_agents._jit.compile.native import building

IN_PYTHON = "Loops will run in Python, which is slower: this system can't build them."
ROOT = Path(__file__).parents[2]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads the process's memory maps")


def compile_and_call(home, variables, nameless):
    """Gives the libraries that were loaded from `home`, and the notices."""
    tempfile.tempdir = str(home / "tmp")
    os.environ.pop("TORCHINDUCTOR_CACHE_DIR", None)
    os.environ.update({"XDG_CACHE_HOME": str(home / "cache"), **variables})
    if nameless:
        importlib.import_module("pwd").getpwuid = {}.__getitem__
        for name in ("HOME", "XDG_CACHE_HOME", "USER", "LOGNAME", "LNAME", "USERNAME"):
            os.environ.pop(name, None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert ta.jit(lambda x: x * 3 + 41, "compiled")(torch.arange(2.0)).tolist() == [41, 44]
    mapped = [Path(region.path) for region in psutil.Process().memory_maps()]
    notices = [str(warning.message) for warning in caught if warning.category is Notice]
    return {path for path in mapped if path.is_relative_to(home)}, " ".join(notices)


def in_new_process(home, nameless=False, **variables):
    """A bus error ends only that one."""
    importlib.import_module("torch._inductor.compile_fx")  # once, and with the usual headers
    (home / "tmp").mkdir(exist_ok=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(compile_and_call, home, variables, nameless).result()


@pytest.mark.slow
@on_linux
def test_a_damaged_library_is_compiled_again(tmp_path):
    chosen = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "chosen")}
    in_new_process(tmp_path, **chosen)
    libraries = list((tmp_path / "chosen").rglob("*.so"))
    assert libraries
    for library in libraries:
        os.truncate(library, 16_000)
    assert in_new_process(tmp_path, **chosen)[1] == ""
    assert in_new_process(tmp_path, **chosen, PATH="")[0]  # mended, so it needs no compiler


@pytest.mark.slow
@on_linux
def test_nothing_is_loaded_from_a_folder_that_others_can_write_to(tmp_path):
    usual = tmp_path / "tmp" / f"torchinductor_{getpass.getuser()}"
    (usual / "trl_agents").mkdir(parents=True)
    for folder in (usual, usual / "trl_agents"):
        folder.chmod(0o777)
    own = tmp_path / "cache" / "trl-agents"
    loaded, notices = in_new_process(tmp_path)
    assert {path.is_relative_to(own) for path in loaded} == {True}
    assert (notices, own.stat().st_mode & 0o777) == ("", 0o700)

    # Sound libraries, in a folder that the user chose.
    chosen = Path(shutil.copytree(own, tmp_path / "chosen" / "trl_agents"))
    spoilers = {"other users": lambda: chosen.chmod(0o777)}
    if os.geteuid() == 0:
        spoilers["another user"] = lambda: (chosen.chmod(0o755), os.chown(chosen, 54321, -1))
    for words, spoil in spoilers.items():
        spoil()
        loaded, notices = in_new_process(tmp_path, TORCHINDUCTOR_CACHE_DIR=str(chosen.parent))
        assert {path.is_relative_to(own) for path in loaded} == {True}
        assert (str(chosen) in notices, words in notices) == (True, True)


@pytest.mark.slow
@on_linux
@pytest.mark.parametrize("native", [True, False])
def test_a_home_may_have_spaces_and_quotes_in_its_name(native, tmp_path, monkeypatch):
    monkeypatch.setattr(compiling, "has_native_loops", lambda device: native)
    compiling._say_once.cache_clear()
    (home := tmp_path / "two words o'neill").mkdir()
    loaded, notices = in_new_process(home)
    assert loaded
    assert notices == ("" if native else IN_PYTHON)


@pytest.mark.slow
@on_linux
def test_another_node_with_this_processor_finds_the_code(tmp_path, monkeypatch):
    built = in_new_process(tmp_path)[0]  # with libraries that other graphs would need
    capabilities = dict(torch.cpu.get_capabilities())
    larger = {name: 99 if name.startswith("num_") else x for name, x in capabilities.items()}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: larger)
    monkeypatch.setattr(platform, "node", lambda: "another")
    monkeypatch.setattr(torch, "__file__", "/elsewhere/torch/__init__.py")
    found, notices = in_new_process(tmp_path, PATH="")
    assert (bool(found), found <= built, notices) == (True, True, "")
    here = building.entry_for("a graph")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities | {"cpu_name": "other"})
    assert building.entry_for("a graph") != here


@pytest.mark.parametrize(("system", "words"), [("win32", "MSVC"), ("linux", "g++")])
def test_without_a_compiler_the_advice_suits_the_system(system, words, monkeypatch):
    missing = importlib.import_module("torch._inductor.exc").InvalidCxxCompiler
    error = missing.__new__(missing)
    monkeypatch.setattr(sys, "platform", system)
    assert words in str(compiling._compile_error(error))


@pytest.mark.slow
@on_linux
def test_a_user_without_a_name_or_a_home_can_compile(tmp_path):
    loaded, notices = in_new_process(tmp_path, nameless=True)
    private = tmp_path / "tmp" / f"trl-agents-{os.geteuid()}"
    assert ({path.is_relative_to(private) for path in loaded}, notices) == ({True}, "")


def test_a_clone_without_symbolic_links_has_its_losses(tmp_path):
    for name in ("trl_agents", "losses"):
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True)
    if (link := tmp_path / "trl_agents" / "losses").is_symlink():
        link.unlink()
        link.write_text("../losses")  # as Git writes it under core.symlinks=false
    program = "import importlib.util as u; print(u.find_spec('trl_agents.losses').origin)"
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    found = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment)
    assert Path(found.decode().strip()) == tmp_path / "losses" / "__init__.py"
