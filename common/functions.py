"""Name a function that serves as an agent, and find the module of any Python agent.

The name says where the function is, so any process can run its tasks with no settings. It has the form
`python:MODULE:FUNCTION`, followed by `@DIRECTORY` unless the module is installed.
"""

import json
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache, reduce
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from . import disk, limits
from .errors import BadInput

_NAME = re.compile(r"python:([\w.-]+:[\w.]+(?:@/[^\0]*)?)")
_MOVE_IT = "A worker process imports the function by name, so define it with `def` at the top level of a .py file."

importing: ContextVar[str | None] = ContextVar("importing", default=None)
"""The agent's module that a worker is importing at this moment."""
homes: set[str] = set()
"""The directories that this process has added to `sys.path` for agents' modules."""


def target_of(agent: str) -> str | None:
    """`MODULE:FUNCTION[@DIRECTORY]`, if the agent is a function."""
    found = _NAME.fullmatch(agent)
    return found[1] if found else None


def name_of(function: Callable[..., object]) -> str:
    attribute, names = getattr(function, "__qualname__", ""), _globals_of(function)
    if "<" in attribute or not attribute or _look_up(names, attribute) != function:
        raise BadInput(
            f"{attribute or type(function).__name__} cannot be an agent: a lambda, a closure, a partial or an object's "
            f"method exists only in this process. {_MOVE_IT} Pass values in the task's context.",
            "agent",
        )
    spec = names.get("__spec__")
    return _name(spec and spec.name, attribute, names.get("__file__") or "", script=names["__name__"] == "__main__")


@lru_cache(maxsize=256)
def _name(module: str | None, attribute: str, path: str, *, script: bool) -> str:
    """Build the agent's name. `module` is None for a script that was started by its path."""
    file = Path(path).absolute()
    module = module or (None if "." in file.stem else file.stem)
    if file.suffix != ".py" or not file.is_file() or not module or module == "__main__":
        raise BadInput(f"{attribute} cannot be an agent: it is not in a file that can be imported. {_MOVE_IT}", "agent")
    if script:
        _check_script(file, attribute.partition(".")[0])
    home = file.parents[min(module.count(".") + (file.stem == "__init__"), len(file.parents) - 1)]
    installed = home.name in ("site-packages", "dist-packages")
    name = f"python:{module}:{attribute}" + ("" if installed else f"@{home}")
    if len(name) > limits.NAME_CHARS or not target_of(name):
        raise BadInput(
            f"{name} is too long or too odd for an agent's name. Move the file, or add agents.NAME.python to "
            "config.json.",
            "agent",
        )
    return name


def home_of(target: str, state_dir: str | Path, workdir: str | None) -> str | None:
    """The directory from which to import the target's module, or None if the module is installed.

    The working directory is the last resort, since turns write there. It is returned even if it lacks the module.
    """
    name, _, home = target.partition("@")
    module = name.partition(":")[0]
    if home:
        return home
    if file_of(module, Path(state_dir)):
        return str(state_dir)
    return None if installed_in(module, but=workdir) else workdir


def files_of(module: str, home: Path) -> tuple[Path, Path]:
    """The module's possible paths, in the order in which Python tries them."""
    path = module.replace(".", "/")
    return home / path / "__init__.py", home / f"{path}.py"


def file_of(module: str, home: Path) -> Path | None:
    return next(filter(Path.is_file, files_of(module, home)), None)


def installed_path() -> list[str]:
    return [entry or str(Path.cwd()) for entry in sys.path if entry not in homes]


def installed_in(module: str, but: str | None = None) -> Path | None:
    """The directory in which the module or its package is installed, if any. Nothing is imported."""
    path = [entry for entry in installed_path() if entry != but]
    package = module.partition(".")[0]
    # An editable install may have a finder of its own.
    for finder in sys.meta_path if package else ():
        spec = finder.find_spec(package, path if finder is PathFinder else None)
        if spec and spec.origin:
            return Path(spec.origin).absolute().parents[1 if spec.submodule_search_locations else 0]
    return next((Path(entry) for entry in path if file_of(module, Path(entry))), None)


def note_module(target: str, state_dir: str | Path, home: str | None) -> None:
    """Record that an agent's module is in one of the owner's directories, so that confined turns cannot write it."""
    if home and home != str(state_dir):
        from hashlib import sha256

        text = json.dumps([target.partition(":")[0], home])
        if not (note := disk.modules_directory(state_dir) / sha256(text.encode()).hexdigest()[:32]).exists():
            note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            disk.replace(note, text)


def noted_modules(state_dir: str | Path) -> list[tuple[str, Path]]:
    """Each recorded module and its directory. A record whose directory is gone is deleted."""
    found = []
    for note in disk.modules_directory(state_dir).glob("[!.]*"):
        with suppress(FileNotFoundError):
            module, home = json.loads(note.read_text())
            found.append((module, Path(home)))
            if not Path(home).exists():
                note.unlink()
    return found


def refuse_during_import() -> None:
    """Refuse to make or run tasks while a worker imports an agent's module: each turn would start more turns."""
    if module := importing.get():
        raise BadInput(
            f"The module {module} makes or runs tasks when it is imported, and a worker imports it to find the agent. "
            'Put that code under `if __name__ == "__main__":`, or in a function.'
        )


def _globals_of(function: Callable[..., object]) -> dict[str, Any]:
    """The globals of the function's module. A script that `runpy` runs is not in `sys.modules`."""
    from inspect import unwrap

    module = sys.modules.get(getattr(function, "__module__", ""))
    return getattr(unwrap(function), "__globals__", None) or (vars(module) if module else {})


def _look_up(names: dict[str, Any], attribute: str) -> object:
    first, *rest = attribute.split(".")
    return reduce(lambda owner, name: getattr(owner, name, None), rest, names.get(first))


def _check_script(file: Path, name: str) -> None:
    """Require that importing the script, as a worker will, defines the function and does not run the script's work."""
    import ast

    body = ast.parse(file.read_bytes()).body
    guards = [each for each in body if isinstance(each, ast.If) and "'__main__'" in ast.unparse(each.test)]
    if not guards:
        raise BadInput(
            f"A worker imports {file} to find {name}, and that would run the whole script again. "
            'Put the script\'s work under `if __name__ == "__main__":`.',
            "agent",
        )
    if any(getattr(statement, "name", None) == name for guard in guards for statement in guard.body):
        raise BadInput(f'{name} is defined under `if __name__ == "__main__":`. {_MOVE_IT}', "agent")
