"""The wheel, the sdist and a git URL, each in a clean environment outside the checkout."""

import json
import os
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from commands import ROOT, attempt, run

UV = Path(sys.executable).with_name("uv")
# As in the Makefile's trees, so that ccache has every object already.
BUILD = {"SKBUILD_BUILD_DIR": "build/pip", "CUDAARCHS": "90", "CXX": os.environ.get("CXX", "c++")}


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(ROOT / "scripts/wheel", folder, **BUILD)
    return folder


def install(requirement, environment):
    run(UV, "venv", "--python", sys.executable, environment)
    # Unlike uv, pip keeps no wheel from an earlier build. uv only spares it the dependencies.
    python = environment / "bin" / "python"
    run(UV, "pip", "install", "--python", python, "--link-mode", "copy", "-r", "pyproject.toml")
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-cache-dir",
        requirement,
        **BUILD,
    )
    return environment / "bin" / "wkvlab"


def assert_demo_runs(command, cwd, **environment):
    figure = Path(run(command, "demo", cwd=cwd, **environment).splitlines()[-1])
    assert figure.read_bytes().startswith(b"\x89PNG")


def test_the_wheel_holds_the_package_and_its_types_and_nothing_else(dist):
    names = zipfile.ZipFile(next(dist.glob("*.whl"))).namelist()
    assert any(name.startswith("wkvlab/_core.") and name.endswith(".so") for name in names)
    assert {"wkvlab/py.typed", "wkvlab/_core.pyi"} <= set(names)
    folders = {name.partition("-")[0].partition("/")[0] for name in names}
    assert folders == {"wkvlab", "_wkvlab_command"}


def test_auditwheel_finds_the_wheel_true_to_its_manylinux_tag(dist):
    wheel = next(dist.glob("*.whl"))
    report = attempt(UV.with_name("auditwheel"), "show", wheel).text
    tag = re.search(r'consistent with the following platform tag: "(manylinux_\w+)"', report)
    assert tag, report
    assert tag[1] in wheel.name


def test_the_wheel_runs_from_a_read_only_folder_with_no_tools_or_driver(dist, tmp_path):
    folder = tmp_path / "só lectura 只读"
    command = install(next(dist.glob("*.whl")), folder)
    bare = {"PATH": "", "LD_LIBRARY_PATH": "", "PYTHONDONTWRITEBYTECODE": 1}
    before = sorted(folder.rglob("*"))
    run("chmod", "-R", "a-w", folder)
    try:
        assert_demo_runs(command, tmp_path, **bare)
        report = run(command, "info", cwd=folder, **bare)
    finally:
        run("chmod", "-R", "u+w", folder)
    assert sorted(folder.rglob("*")) == before  # root may write where others may not
    assert re.search("torch +not installed", report)
    if shutil.which("nvcc") and "WKVLAB_GPU" not in os.environ:
        assert re.search("gpu back end +cuda", report)

    needed = run("readelf", "--dynamic", *folder.glob("lib/*/site-packages/wkvlab/_core.*.so"))
    assert "libstdc++" in needed
    assert "libcuda" not in needed


def test_the_book_runs_from_the_wheel_with_no_checkout(dist, tmp_path):
    command = install(next(dist.glob("*.whl")), tmp_path / "env")
    run(command, "book", "mine", cwd=tmp_path)
    cells = json.loads((tmp_path / "mine" / "05_wkv7.ipynb").read_bytes())["cells"]
    script = tmp_path / "mine" / "chapter.py"
    script.write_text("\n".join("".join(c["source"]) for c in cells if c["cell_type"] == "code"))
    shown = run(command.with_name("python"), script, cwd=script.parent, MPLBACKEND="agg")
    assert "(project/reference/wkv7/forward.cpp)" in shown


def test_the_sdist_installs(dist, tmp_path):
    command = install(next(dist.glob("*.tar.gz")), tmp_path / "my env")
    assert_demo_runs(command, tmp_path)
    source = "#include <wkvlab/tile.hpp>\n__global__ void f(int* x) { *x = 1; }"
    script = f"""import numpy, wkvlab
print(wkvlab.hip.compile({source!r}).launch("f", 1, 2, numpy.zeros(1, "i")))"""
    assert "race in global memory" in run(command.with_name("python"), "-c", script, cwd=tmp_path)


def test_a_git_url_installs(sources, tmp_path):
    assert_demo_runs(install(f"git+{sources.as_uri()}", tmp_path / "env"), tmp_path)
