"""Runs clang-format and clang-tidy on every C++ and CUDA file, with a build folder's flags."""

import argparse
import json
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ("include", "src", "python", "tests", "examples", "bench")
SUFFIXES = (".c", ".h", ".cpp", ".hpp", ".cu", ".cuh")
# What clang-tidy finds depends on the library's headers, and these files cannot be edited to suit.
FROZEN = ROOT / "tests/released"


def read_flags(build: Path) -> dict[Path, list[str]]:
    """The flags that change what a file means. A CPU kernel's are from its widest build."""
    flags = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words = shlex.split(
            entry["command"].replace("-isystem ", "-isystem").replace("-isystem=", "-isystem")
        )
        kept = [word for word in words[1:] if word.startswith(("-I", "-isystem", "-D", "-m"))]
        if entry["file"].endswith(".cu"):
            kept += cuda_flags(build)
        flags[Path(entry["file"]).resolve()] = kept
    return flags


def cuda_flags(build: Path) -> list[str]:
    toolkit = (build / "cuda_toolkit.txt").read_text().strip()
    return [
        *("-x", "cuda", "--cuda-host-only", "-nocudalib", "-Wno-unknown-cuda-version"),
        "-Wno-unknown-attributes",  # clang lacks __maxnreg__.
        f"--cuda-path={toolkit}",
        f"-isystem{toolkit}/include/cccl",
    ]


def tidy(file: Path, flags: list[str]) -> str:
    """What clang-tidy has against a file; empty if nothing."""
    standard = "-std=c11" if file.suffix == ".c" else "-std=c++20"
    command = ["clang-tidy", "--quiet", str(file), "--", standard, *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return (done.stdout + done.stderr or f"{file}: failed\n") if done.returncode else ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--only", default="", help="a regular expression for the paths")
    arguments = parser.parse_args()

    everything = (path for folder in FOLDERS for path in sorted((ROOT / folder).rglob("*")))
    files = [f for f in everything if f.suffix in SUFFIXES and re.search(arguments.only, str(f))]
    if subprocess.run(["clang-format", "--dry-run", "--Werror", *files], check=False).returncode:
        return 1

    # Headers are checked through the files that include them. Files that this build left out get
    # the flags of the core and the bindings, unless they need a CUDA that is not there.
    flags = read_flags(arguments.build)
    fallback = [*flags[ROOT / "src/core/call.cpp"], f"-I{ROOT}/tests/cpp"]
    fallback += flags.get(ROOT / "python/bindings/module.cpp", [])
    units = [f for f in files if f.suffix in (".c", ".cpp", ".cu") and FROZEN not in f.parents]
    if ROOT / "src/core/no_gpu.cpp" in flags:
        needing = [f for f in units if f.suffix == ".cu" or '"core/cuda/' in f.read_text()]
        print(f"Skipped clang-tidy on {len(needing)} files, since this build has no CUDA.")
        units = [file for file in units if file not in needing]

    if not Path("/usr/include/suitesparse/klu.h").exists():
        print("Skipped clang-tidy on its peers in bench/, since SuiteSparse is not installed.")
        units = [file for file in units if file.name not in ("cholmod.cpp", "klu.cpp")]

    with ThreadPoolExecutor(arguments.jobs) as pool:
        findings = [
            f for f in pool.map(lambda file: tidy(file, flags.get(file, fallback)), units) if f
        ]
    print("".join(findings) + f"clang-tidy: {len(units)} files, {len(findings)} with findings")
    return 1 if findings else 0


if __name__ == "__main__":
    sys.exit(main())
