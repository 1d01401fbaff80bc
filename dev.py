#!/usr/bin/env python3
"""Runs Inlaid from this checkout, after setting up `.venv` with all that it needs.

python3 dev.py ask FILE... QUESTION    or any other `inlaid` command
python3 dev.py test [ARGUMENT...]      pytest
python3 dev.py lint                    ruff, mypy and the import check
"""

import hashlib
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PROGRAMS = VENV / ("Scripts" if os.name == "nt" else "bin")
CPU_TORCH = "torch==2.13.0+cpu"
CPU_TORCH_INDEX = "https://download.pytorch.org/whl/cpu"
TRITON_SERVER = "nvidia-pytriton==0.7.0"
LINTERS = [("ruff", "check"), ("ruff", "format", "--check"), ("mypy",), ("lint-imports",)]


def run(program: str, *arguments: str, cwd: "Path | None" = None) -> int:
    return subprocess.call([str(PROGRAMS / program), *arguments], cwd=cwd)


def pip_install(*arguments: str, hide_errors: bool = False, programs: Path = PROGRAMS) -> bool:
    command = [str(programs / "python"), "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *arguments]
    if not sys.dont_write_bytecode:  # then Python compiles only what is used, which saves minutes
        command.append("--no-compile")
    return subprocess.call(command, stdout=sys.stderr, stderr=subprocess.DEVNULL if hide_errors else None) == 0


def has_nvidia_gpu() -> bool:
    program = shutil.which("nvidia-smi")
    return program is not None and b"GPU" in subprocess.run([program, "-L"], capture_output=True, check=False).stdout


def install_cpu_torch() -> bool:
    """On Linux the usual build brings several GB of CUDA libraries. A source that pip already knows comes first."""
    if pip_install(CPU_TORCH, hide_errors=True):
        return True
    return pip_install(CPU_TORCH, "--no-deps", "--index-url", CPU_TORCH_INDEX)


def set_up(extras: str) -> None:
    wanted = hashlib.sha256(bytes(ROOT) + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    stamp = VENV / f"installed{extras}"
    if any(each.exists() and each.read_text() == wanted for each in (stamp, VENV / "installed[dev]")):
        return
    print(f"Installing into {VENV}. This takes a few minutes, once.", file=sys.stderr)
    if not shutil.which("pip", path=PROGRAMS):
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    has_torch = any(VENV.glob("lib/*/site-packages/torch-*.dist-info"))
    if sys.platform == "linux" and not has_torch and not has_nvidia_gpu() and not install_cpu_torch():
        sys.exit(
            f"Couldn't install a CPU build of torch. Install any build with {PROGRAMS / 'pip'}, and run this again."
        )
    if not pip_install("--editable", f"{ROOT}{extras}"):
        sys.exit("Couldn't install Inlaid. The reason is above.")
    stamp.write_text(wanted)


def set_up_triton_server() -> None:
    """For the tests. NVIDIA's build needs NumPy 1, so it has an environment of its own."""
    folder = VENV / "triton"
    if sys.platform != "linux" or (folder / "installed").exists():
        return
    venv.create(folder, with_pip=True, symlinks=True)
    if not pip_install(TRITON_SERVER, "numpy<2", programs=folder / "bin"):
        sys.exit("Couldn't install Triton Inference Server. The reason is above.")
    (folder / "installed").touch()


def main(command: str = "--help", *arguments: str) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("Inlaid needs Python 3.11 or later.")
    if command in ("-h", "--help"):
        print(__doc__)
        return 0
    set_up("[dev]" if command in ("test", "lint") else "")
    if command == "test":
        if not arguments or arguments[:-1] == ("-m",):  # every file; small models gain most from processes
            set_up_triton_server()
            num_cores = os.cpu_count() or 1
            num_workers = min(4, num_cores)
            os.environ.setdefault("OMP_NUM_THREADS", str(min(4, num_cores // num_workers)))
            arguments = (f"--numprocesses={num_workers}", "--dist=loadfile", "--no-loadscope-reorder", *arguments)
        return run("pytest", *arguments, cwd=ROOT)
    if command == "lint":
        return max(run(*linter, cwd=ROOT) for linter in LINTERS)
    if os.name == "posix":  # so that a signal reaches the server itself
        os.execv(PROGRAMS / "inlaid", ["inlaid", command, *arguments])
    return run("inlaid", command, *arguments)


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
