"""Installs a wheel beside old and pinned packages, and tests it there.

python3.10 .ci/stacks.py WHEEL [STACK ...]

The wheel is one for Python 3.10. Without a stack, all run. Each has its environment in build/stacks.
"""

import email
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
STACKS_FOLDER = ROOT / "build" / "stacks"

TEST_TOOLS = [
    "cloudpickle",
    "fsspec",
    "h5py",
    "hypothesis",
    "jinja2",
    "matplotlib",
    "pytest",
    "pytest-timeout",
    "scipy",
]
GYMNASIUM_TESTS = [
    "tests/integrations/test_gymnasium.py",
    "tests/integrations/test_gymnasium_029.py",
    "tests/integrations/test_gymnasium_roles.py",
]
CORE_TESTS = [
    "tests/buffer/test_checkpoints.py",
    "tests/buffer/test_option_values.py",
    "tests/cli/test_commands.py",
    "tests/kernels",
    "tests/test_golden.py",
    "tests/test_golden_pickles.py",
    "tests/test_numpy_versions.py",
]
EXTRAS_TOOLS = ["asyncssh", "cpprb", "flax", "moto[server]", "optax", "pandas", "pyftpdlib", "pygame-ce"]
EXTRAS_TOOLS += ["opencv-python-headless"]
EXTRAS_TESTS = [
    "tests/buffer/test_cameras.py",
    "tests/buffer/test_restoring.py",
    "tests/buffer/test_tracking.py",
    "tests/cli/test_report.py",
    "tests/distributed/sharded/test_cluster.py::test_tasks_write_their_own_streams_while_a_learner_samples",
    "tests/formats/lerobot",
    "tests/formats/test_d4rl.py",
    "tests/formats/test_minari.py",
    "tests/formats/test_rlds.py",
    "tests/formats/test_robot_presets.py",
    "tests/integrations/device/test_jax.py",
    "tests/integrations/device/test_torch.py",
    "tests/integrations/test_pettingzoo.py",
    "tests/integrations/test_record_batched.py",
    "tests/integrations/test_record_spaces.py",
    "tests/integrations/test_sb3_batches.py",
    "tests/integrations/test_sb3_her.py",
    "tests/integrations/test_sb3_interface.py",
    "tests/integrations/test_sb3_training.py",
    "tests/integrations/test_tensors.py",
    "tests/store/test_connections.py",
    "tests/store/test_urls.py",
]
# Parts of the names of those that need torch.compile, or Gymnasium 1's calls and its plain dicts.
TOO_NEW = ["compile", "wrappers2", "wrappers3", "Clip", "wrapper_has_missed", "numpy_environments_give"]
TOO_NEW += ["-records", "-columns"]

# From requirements/requirements.txt of CleanRL's commit fe8d8a0: what CleanRL itself asks for, and then
# what it shares with replaydb.
CLEANRL = [
    *("gym==0.23.1", "gymnasium==0.29.1", "huggingface-hub==0.11.1", "moviepy==1.0.3", "pygame==2.1.0"),
    *("rich==11.2.0", "tenacity==8.2.3", "tensorboard==2.11.2", "torch==2.4.1", "tyro==0.5.10"),
    "wandb==0.13.11",
    *("click==8.1.3", "numpy==1.24.4", "tqdm==4.65.0", "typing-extensions==4.14.1"),
]


def run(*command, cwd=ROOT):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run([str(part) for part in command], cwd=cwd, env=environment, check=True)


def declared(wheel, key):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith(".dist-info/METADATA"))
        return email.message_from_bytes(archive.read(name)).get_all(key)


def floors(wheel, extras):
    """`name==version` for the least version that the wheel asks for, by name."""
    pins = {}
    for line in declared(wheel, "Requires-Dist"):
        extra = re.search(r'extra == "(.*)"', line)
        if (extra is None or extra[1] in extras) and not line.startswith("replaydb"):
            package, version = re.match(r"([\w-]+).*>=([\d.]+)", line).groups()
            pins[package] = f"{package}=={version}"
    return pins


def new_venv(name):
    run(sys.executable, "-m", "venv", "--clear", STACKS_FOLDER / name)
    return STACKS_FOLDER / name / "bin" / "python"


def pip_install(python, *requirements):
    run(python, "-m", "pip", "install", "--quiet", "--no-compile", *requirements)


def uv_install(python, *requirements):
    """pip would search for hours for test tools that suit so many old packages."""
    pip_install(python, "uv")
    run(python, "-m", "uv", "--system-certs", "pip", "install", "--quiet", "--python", python, *requirements)


def pytest(python, *tests):
    run(python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests)


def run_readme_example(python):
    """Twice, since the second run resumes."""
    example = re.search(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())[1]
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(2):
            run(python, "-c", example, cwd=folder)


def oldest_core(wheel):
    """The least version of each dependency, and of Gymnasium."""
    python = new_venv("oldest-core")
    uv_install(python, f"{wheel}[gymnasium]", *floors(wheel, ["gymnasium"]).values(), *TEST_TOOLS)
    run_readme_example(python)
    pytest(python, *CORE_TESTS, *GYMNASIUM_TESTS)


def oldest(wheel):
    """The least version of each extra. TorchRL needs a newer torch, so `make test` pins its least."""
    extras = [extra for extra in declared(wheel, "Provides-Extra") if extra != "torchrl"]
    pins, prefix = floors(wheel, extras), STACKS_FOLDER / "oldest"
    del pins["typing-extensions"]  # torch needs a later one.
    shutil.rmtree(prefix, ignore_errors=True)
    # conda-forge has torch without CUDA, which saves gigabytes.
    torch = f"py{pins['torch']}=cpu_generic*"
    run("micromamba", "create", "-qy", "--prefix", prefix, "-c", "conda-forge", "python=3.10", "pip", torch)
    python = prefix / "bin" / "python"
    uv_install(python, f"{wheel}[{','.join(extras)}]", *pins.values(), *TEST_TOOLS, *EXTRAS_TOOLS)
    pytest(python, *EXTRAS_TESTS, "-k", f"not ({' or '.join(TOO_NEW)})")


def gymnasium_1(wheel):
    """1.0 has next-step autoreset alone, and 1.1 is the first with modes."""
    python = new_venv("gymnasium-1")
    for version in ("1.0.0", "1.1.0"):
        uv_install(python, f"{wheel}[gymnasium]", f"gymnasium=={version}", "ale-py", *TEST_TOOLS)
        pytest(python, *GYMNASIUM_TESTS)


def robosuite(wheel):
    """It holds NumPy at 1.26."""
    python = new_venv("robosuite")
    pip_install(python, wheel, "robosuite==1.5.2", *TEST_TOOLS)
    run(python, "-c", "import numpy; assert numpy.__version__.startswith('1.26.'), numpy.__version__")
    run_readme_example(python)
    pytest(python, *CORE_TESTS)


def cleanrl(wheel):
    python = new_venv("cleanrl")
    pip_install(python, f"{wheel}[gymnasium,torch]", *CLEANRL)
    run_readme_example(python)
    run(python, "examples/kill_and_resume.py")


STACKS = {
    stack.__name__.replace("_", "-"): stack
    for stack in (oldest_core, gymnasium_1, robosuite, cleanrl, oldest)
}


def main(wheel=None, *names):
    if wheel is None or not set(names) <= STACKS.keys() or sys.version_info[:2] != (3, 10):
        sys.exit(f"{__doc__}\nThe stacks: {', '.join(STACKS)}")
    for name in names or STACKS:
        STACKS[name](Path(wheel).resolve())
        print(f"ok: {name}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
