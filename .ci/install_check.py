"""Installs the sdist, a wheel and the git URL outside the checkout, by pip and by uv, and runs the demo.

python .ci/install_check.py PYTHON

The git URL gives the last commit. The sdist and the wheel are made from the working tree.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from targets import HOST, ROOT, run, say, tool
from wheels import Source


def install_by_pip(python, requirement, **options):
    run(python, "-m", "venv", "venv", **options)
    run("venv/bin/python", "-m", "pip", "install", "--quiet", requirement, **options)


def install_by_uv(python, requirement, **options):
    tool("uv", "venv", "--quiet", "--python", python, "venv", **options)
    tool("uv", "pip", "install", "--quiet", "--python", "venv", requirement, **options)


def check(install, python, url, optimise):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ROOT / "examples", Path(folder, "examples"))
        options = {"cwd": folder, "env": {"PYTHONPATH": ""} | ({} if optimise else {"CFLAGS": "-O0"})}
        install(python, f"replaydb[gymnasium] @ {url}", **options)
        run("venv/bin/python", "examples/kill_and_resume.py", **options)
        run("venv/bin/replaydb", "verify", ROOT / "tests" / "golden" / "v1", **options)
    say(f"ok: {install.__name__.replace('_', ' ')}, {url}")


def main(python):
    if HOST is None:
        sys.exit("FAILED: this needs Linux, on x86-64 or Arm")
    code = "import sys; print(sys.executable); print(*sys.version_info[:2], sep='.')"
    python, version = run(python, "-c", code, stdout=subprocess.PIPE, text=True).splitlines()
    with tempfile.TemporaryDirectory() as folder:
        source = Source(Path(folder))
        wheel, sdist = source.wheel(HOST, version, Path(folder)).as_uri(), source.sdist.as_uri()
        # Older versions of pip want a host in it.
        for url in (wheel, sdist, "git+" + ROOT.as_uri().replace("://", "://localhost", 1)):
            for install in (install_by_pip, install_by_uv):
                # Each compiles for itself. One does it as a user would, and the rest skip the optimiser.
                check(install, python, url, optimise=(url, install) == (sdist, install_by_pip))


if __name__ == "__main__":
    main(*sys.argv[1:])
