"""Installs the sdist, a wheel and the git URL outside the checkout, and runs the demo with each.

python .ci/install_check.py [PYTHON ...]

It tests what is committed, not the working tree.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def run(*command, cwd):
    subprocess.run([str(part) for part in command], cwd=cwd, check=True)


def check(python, requirement, folder):
    """Returns the environment's interpreter."""
    folder.mkdir()
    shutil.copytree(ROOT / "examples", folder / "examples")
    run(python, "-m", "venv", "venv", cwd=folder)
    installed = folder / "venv" / "bin" / "python"
    run(installed, "-m", "pip", "install", "--quiet", requirement, "gymnasium", cwd=folder)
    run(installed, "examples/kill_and_resume.py", cwd=folder)
    run(installed.with_name("replaydb"), "verify", ROOT / "tests" / "golden" / "v1", cwd=folder)
    print(f"ok: {requirement} on {python}", flush=True)
    return installed


def main(pythons):
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        run("git", "clone", "--quiet", ROOT, "clone", cwd=work)
        run(sys.executable, "-m", "build", "--sdist", "--outdir", "dist", "clone", cwd=work)
        (sdist,) = work.glob("dist/*.tar.gz")
        for n, python in enumerate(pythons):
            pip = (check(python, sdist, work / f"sdist{n}"), "-m", "pip")
            run(*pip, "wheel", "--quiet", "--no-deps", "--wheel-dir", f"wheels{n}", sdist, cwd=work)
            (wheel,) = work.glob(f"wheels{n}/*.whl")
            check(python, wheel, work / f"wheel{n}")
            check(python, f"git+{ROOT.as_uri()}", work / f"git{n}")


if __name__ == "__main__":
    main(sys.argv[1:] or ["python3.11", "python3.13"])
