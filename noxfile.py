"""The project's checks. `nox` runs the quick ones and `nox --list` shows them all."""

import json
import os
from itertools import chain
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.error_on_missing_interpreters = True
nox.options.default_venv_backend = "uv|venv"
# Many tests start processes, which would compile every import again where bytecode is not saved.
os.environ.setdefault("UV_COMPILE_BYTECODE", "1")

ON_EVERY_CORE = ("--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal")
PYPROJECT = nox.project.load_toml("pyproject.toml")
SUITES = [
    Path(folder)
    for folder in PYPROJECT["tool"]["pytest"]["ini_options"]["norecursedirs"]
    if folder.startswith("tests/") and Path(folder).is_dir()
]


def requirements(*groups: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(PYPROJECT, *groups)


def package() -> str:
    """This project with every extra. Never editable, so that tests see what users get."""
    extras = ",".join(PYPROJECT["project"].get("optional-dependencies", ()))
    return f".[{extras}]" if extras else "."


@nox.session
def lint(session: nox.Session) -> None:
    """Check every file with ruff."""
    session.install(*requirements("lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session
def types(session: nox.Session) -> None:
    """Check the source with mypy, strictly."""
    session.install(package(), *requirements("types"))
    session.run("mypy")


@nox.session
def tests(session: nox.Session) -> None:
    """Run pytest against the installed package."""
    session.install(package(), *requirements("test"))
    session.run("pytest", *ON_EVERY_CORE, *session.posargs)


@nox.session(python=["3.12", "3.13", "3.14"], default=False)
def pythons(session: nox.Session) -> None:
    """Run the default tests on each later Python that the project supports."""
    tests(session)


@nox.session(python="3.11", default=False)
def oldest(session: nox.Session) -> None:
    """Run the default tests at the lowest declared version of each dependency and extra."""
    project = PYPROJECT["project"]
    declared = list(chain(project["dependencies"], *project["optional-dependencies"].values()))
    if unbounded := [requirement for requirement in declared if ">=" not in requirement]:
        session.error(f"Give these a lower bound (>=) in pyproject.toml: {', '.join(unbounded)}")
    # Exact pins, in one install: a test tool that needs more fails it instead of lifting a floor.
    floors = [requirement.replace(">=", "==", 1) for requirement in declared]
    session.install(package(), *floors, *requirements("test"))
    session.run("pytest", *ON_EVERY_CORE, *session.posargs)


@nox.session
def docs(session: nox.Session) -> None:
    """Build the site into build/site. Any warning, such as a broken link, fails it."""
    session.install(*requirements("docs"))
    session.run("mkdocs", "build", "--config-file", "tests/docs/mkdocs.yml", *session.posargs)


@nox.session(default=False)
def pictures(session: nox.Session) -> None:
    """Draw docs/images again, or only the pictures named after --. Needs Chromium and Graphviz."""
    session.install(package(), *requirements("pictures"))
    session.run("python", "-m", "tests.docs.pictures", *session.posargs)


@nox.session(default=False)
def coverage(session: nox.Session) -> None:
    """Fail if the tests reach under 95% of the turn's, the tools' or the scheduler's branches."""
    session.install(package(), *requirements("coverage"))
    # Not `create_tmp`, which would point TMPDIR where tests that drop root's rights cannot write.
    scratch = Path(session.virtualenv.location)
    session.env["COVERAGE_FILE"] = str(scratch / ".coverage")
    paths = ["turn", "tools", "scheduler", "agents", "promises", "hooks", "store", "otel"]
    paths += ["background", "code", "hosts/test_children_on_threads.py"]
    paths += ["hosts/test_asyncio_tools.py", "hosts/test_errors.py", "hosts/test_sync_callers.py"]
    # Before Python 3.13, a traced frame keeps a copy of its variables, which these two would see.
    untraceable = "freed_without_the_cycle_collector or the_store_forgets_a_turn"
    pytest = ("pytest", "-k", f"not ({untraceable})", *(f"tests/{name}" for name in paths))
    session.run("coverage", "run", "-m", *pytest)
    session.run("coverage", "report")
    short = []
    for part in ("_turn", "_tools", "_scheduler"):
        report = scratch / f"{part}.json"
        session.run("coverage", "json", "-q", f"--include=*/agentloop/{part}/*", "-o", str(report))
        totals = json.loads(report.read_text())["totals"]
        branches = 100 * totals["covered_branches"] / totals["num_branches"]
        session.log(f"{part}: {branches:.1f}% of branches, {totals['percent_covered']:.1f}% in all")
        if min(branches, totals["percent_covered"]) < 95:
            short.append(part)
    if short:
        session.error(f"Under 95%: {', '.join(short)}")


def add_suite(folder: Path) -> None:
    """Give `folder` a session, which also installs the dependency group of its name, if any."""
    groups = {"test", folder.name} & PYPROJECT["dependency-groups"].keys()

    def suite(session: nox.Session) -> None:
        session.install(package(), *requirements(*sorted(groups)))
        session.run("pytest", "--capture=no", str(folder), *session.posargs)

    suite.__doc__ = f"Run the tests in {folder.as_posix()}."
    nox.session(suite, name=folder.name, default=folder.name == "packaging")


for folder in SUITES:
    add_suite(folder)
