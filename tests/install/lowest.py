"""Sets up an environment with the lowest versions that pyproject.toml allows: `python lowest.py FOLDER`."""

import re
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXTRAS = ("nf4", "ray", "vision")
TEST_TOOLS = ("hypothesis", "pytest")


def lowest_pins() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = project["dependencies"] + [
        requirement for extra in EXTRAS for requirement in project["optional-dependencies"][extra]
    ]
    bounds = {each: re.fullmatch(r"([\w.-]+)>=([\d.]+)(,.*)?", each) for each in requirements}
    if unbounded := [each for each, match in bounds.items() if match is None]:
        sys.exit(f"pyproject.toml gives no lower bound for {', '.join(unbounded)}. Write it as NAME>=VERSION.")
    return [f"{match[1]}=={match[2]}" for match in bounds.values() if match]


def set_up(folder: Path) -> None:
    python = f"python{sys.version_info.major}.{sys.version_info.minor}"
    if not folder.exists() or not any(folder.iterdir()):
        venv.create(folder, symlinks=True, with_pip=True)
    elif not (folder / "lib" / python).is_dir():
        sys.exit(f"{folder} is not an environment of {python}. Delete it, or set LOWEST= or PYTHON= to another.")
    requirements, installed = [*lowest_pins(), *TEST_TOOLS], folder / "installed"
    if not installed.exists() or installed.read_text().split() != requirements:
        pip = [folder / "bin/python", "-m", "pip", "install", "--quiet"]
        # The chat tests read TRL's copies of real templates. Its own requirements would raise the versions.
        for arguments in (["--editable", ROOT, *requirements], ["--no-deps", "-c", ROOT / "constraints.txt", "trl"]):
            if status := subprocess.run([*pip, *arguments]).returncode:
                sys.exit(status)
        installed.write_text("\n".join(requirements))


if __name__ == "__main__":
    set_up(Path(sys.argv[1]))
