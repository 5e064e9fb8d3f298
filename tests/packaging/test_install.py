"""The package works once installed, away from the checkout and without development packages."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from uv import find_uv_bin

ROOT = Path(__file__).parents[2]


def run(*command, cwd, env=None):
    env = {name: value for name, value in (env or os.environ).items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=300)
    if done.returncode:
        pytest.fail(f"{command} failed:\n{done.stdout}{done.stderr}", pytrace=False)
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A new git repository of the work tree, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "agentloop", folder / "agentloop")
    for path in ROOT.iterdir():
        if path.is_file() and path.name != ".git":
            shutil.copy(path, folder)
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    env["GIT_CONFIG_GLOBAL"] = os.devnull
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@localhost")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        run(*git, *arguments, cwd=folder, env=env)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory, outside_environment):
    """A wheel built from the source distribution, as a release would be."""
    folder = tmp_path_factory.mktemp("dist")
    build = (find_uv_bin(), "build", "--python", sys.executable, "--out-dir", folder)
    run(*build, cwd=repository, env=outside_environment)
    [path] = folder.glob("*.whl")
    return path


@pytest.fixture
def git_url(repository):
    return f"git+{repository.as_uri()}"


def test_wheel_holds_the_typed_package_and_nothing_else(wheel):
    """The wheel has py.typed and every module, and installs no other top-level name."""
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    modules = {path.relative_to(ROOT).as_posix() for path in (ROOT / "agentloop").rglob("*.py")}
    assert names >= {"agentloop/py.typed", *modules}
    assert {name.partition("/")[0] for name in names} == {"agentloop"}


def install(requirement, folder, env):
    """Into a new environment, with neither pip nor bytecode. Gives the environment's folder."""
    uv, venv = find_uv_bin(), folder / "venv"
    run(uv, "venv", "--python", sys.executable, venv, cwd=folder)
    env = env | {"UV_COMPILE_BYTECODE": "0"}
    run(uv, "pip", "install", "--python", venv, requirement, cwd=folder, env=env)
    return venv


def test_a_plain_install_is_at_most_13_mib(wheel, tmp_path, outside_environment):
    """The files of the package and all that it requires, before Python compiles them."""
    [packages] = install(wheel, tmp_path, outside_environment).rglob("site-packages")
    mib = sum(path.stat().st_size for path in packages.rglob("*") if path.is_file()) / 2**20
    assert 1 < mib <= 13


@pytest.mark.parametrize(("source", "extra"), [("wheel", ""), ("git_url", "[cli]")])
def test_demo_runs_once_installed(source, extra, request, tmp_path, outside_environment):
    """In a new environment, `agentloop demo` stops one turn and completes the other."""
    requirement = f"trio-agentloop{extra} @ {request.getfixturevalue(source)}"
    venv = install(requirement, tmp_path, outside_environment)
    assert any(venv.rglob("site-packages/rich")) == bool(extra)

    scripts = venv / ("Scripts" if os.name == "nt" else "bin")
    output = run(scripts / "agentloop", "demo", cwd=tmp_path)
    for words in ("model is scripted", "turn stopped", "cleaned up", "turn completed"):
        assert words in output
