"""Runs clang-tidy on C, C++ and HIP files, skipping those that passed before with the same content.

A HIP file is checked as the emulator compiles it, and a header through the files that include it.
"""

import argparse
import hashlib
import json
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# For programs that are no part of the build, since they use the installed library.
OUTSIDE_FLAGS = [f"-I{ROOT}", f"-I{ROOT}/optimized/api", "-Wall"]
LANGUAGE_FLAGS = {".c": ["-std=c99"], ".cpp": ["-std=c++20"], ".hip": ["-x", "c++", "-std=c++20"]}


def parts_of(source: Path) -> list[Path]:
    """The files that CMake compiles together are checked one by one, so each must stand alone."""
    if source.parent.name != "batches":
        return [source]
    return [ROOT / name for name in re.findall(r'#include "(.+)"', source.read_text())]


def flags_by_source(build: Path) -> dict[Path, list[str]]:
    """The flags of each file's first compilation as C++."""
    found: dict[Path, list[str]] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"])
        if source.suffix != ".cpp":
            continue
        if source.name.endswith(".hip.cpp"):
            source = ROOT / source.relative_to(build / "wrappers").with_suffix("")
        words = shlex.split(entry["command"])
        if "-Winvalid-pch" in words:  # then "-include FILE": clang cannot read what g++ precompiled
            start = words.index("-Winvalid-pch")
            del words[start : start + 3]
        for part in parts_of(source):
            found.setdefault(part, words[1 : words.index("-o")])
    return found


@cache
def content_hash(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


@cache
def tool_version() -> str:
    return subprocess.check_output(["clang-tidy", "--version"], text=True)


def fingerprint(source: Path, flags: list[str]) -> str:
    """Covers all that the verdict depends on, and not where the checkout lies."""
    compiler = "cc" if source.suffix == ".c" else "c++"
    rule = subprocess.check_output([compiler, *flags, "-M", source], text=True)
    files = shlex.split(rule.replace("\\\n", " "))[1:]
    files += [str(file) for folder in source.parents if (file := folder / ".clang-tidy").exists()]
    parts = [tool_version(), *flags, *files, *map(content_hash, files)]
    return hashlib.sha256("\n".join(parts).replace(str(ROOT), "").encode()).hexdigest()


def passes(source: Path, flags: list[str], verdicts: Path) -> bool:
    verdict = verdicts / fingerprint(source, flags)
    if verdict.exists():
        return True
    result = subprocess.run(
        ["clang-tidy", "--quiet", source, "--", *flags, "-Wno-unknown-warning-option"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if result.returncode != 0:
        print(f"{source}:\n{result.stdout}", flush=True)
        return False
    verdict.touch()
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--build", type=Path, required=True, help="a configured CMake tree")
    parser.add_argument("--cache", type=Path, required=True, help="where verdicts are kept")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()

    verdicts = args.cache / "v1"
    verdicts.mkdir(parents=True, exist_ok=True)
    known = flags_by_source(args.build.resolve())
    sources = [file.resolve() for file in args.files if file.suffix in LANGUAGE_FLAGS]

    def check(source: Path) -> bool:
        flags = LANGUAGE_FLAGS[source.suffix] + known.get(source, OUTSIDE_FLAGS)
        return passes(source, flags, verdicts)

    with ThreadPoolExecutor(args.jobs) as pool:
        failures = list(pool.map(check, sources)).count(False)
    print(f"clang-tidy: findings in {failures} of {len(sources)} files")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
