"""Which back end and architectures CMake chooses, on machines made of stand-in programs."""

import shutil

import pytest
from commands import ROOT, attempt


class Machine:
    def __init__(self, folder):
        self.folder = folder

    def program(self, path, script):
        file = self.folder / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"#!/bin/sh\n{script}\n")
        file.chmod(0o755)

    def cuda(self, release="13.0"):
        self.program(
            "usr/local/cuda/bin/nvcc",
            f'[ "$1" = --version ] && echo "release {release}," || echo sm_100 sm_75 sm_86 sm_90',
        )

    def nvidia_cards(self, *capabilities):
        self.program("bin/nvidia-smi", f"printf '%s\\n' {' '.join(capabilities)}")

    def rocm(self, major=6):
        self.program("opt/rocm/llvm/bin/clang++", "echo gfx906 gfx90a gfx942 gfx1100 >&2")
        self.program("opt/rocm/include/hip/hip_version.h", f"#define HIP_VERSION_MAJOR {major}")
        self.program("opt/rocm/lib/libamdhip64.so", "")

    def amd_cards(self, *targets):
        self.program("opt/rocm/llvm/bin/amdgpu-arch", f"printf '%s\\n' {' '.join(targets)}")

    def choose(self, gpu="auto", *options):
        return attempt(
            shutil.which("cmake"),
            f"-DWKVLAB_GPU={gpu}",
            f"-DCMAKE_FIND_ROOT_PATH={self.folder}",
            "-DCMAKE_FIND_ROOT_PATH_MODE_PROGRAM=ONLY",
            "-DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY",
            *options,
            "-P",
            ROOT / "cmake/ChooseGpu.cmake",
            PATH=self.folder / "bin",
        ).text


@pytest.fixture
def machine(tmp_path, monkeypatch):
    for name in ("CUDAARCHS", "CUDACXX", "CUDA_HOME", "CUDA_PATH", "ROCM_PATH", "HIPCXX"):
        monkeypatch.delenv(name, raising=False)
    return Machine(tmp_path)


def test_no_toolkit(machine):
    assert machine.choose().endswith("back end: none")
    assert "WKVLAB_GPU is cuda, but nvcc was not found" in machine.choose("cuda")
    assert "WKVLAB_GPU is hip, but ROCm was not found" in machine.choose("hip")
    assert "must be auto, cuda, hip or none, got 'rocm'" in machine.choose("rocm")


@pytest.mark.parametrize("release", ["12.1", "12.10"])
def test_toolkits_that_are_new_enough(machine, release):
    machine.cuda(release)
    assert "back end: cuda" in machine.choose()


@pytest.mark.parametrize("release", ["11.8", "12.0"])
def test_toolkits_that_are_too_old(machine, release):
    machine.cuda(release)
    machine.rocm(5)
    machine.nvidia_cards("8.6")
    said = machine.choose()
    assert "CMake Warning" in said
    assert f"is CUDA {release}" in said
    assert "is ROCm 5" in said
    assert said.endswith("back end: none")


@pytest.mark.parametrize(
    ("cards", "architectures"),
    [([], "75-real;80-real;90"), (["8.6", "10.0", "8.6"], "86;100"), (["12.0"], "90")],
)
def test_cuda_compiles_for_the_cards_found(machine, cards, architectures):
    machine.cuda()
    machine.nvidia_cards(*cards)
    assert machine.choose().endswith(f"cuda, for {architectures}")
    assert machine.choose("auto", "-DCMAKE_CUDA_ARCHITECTURES=75").endswith("cuda, for 75")


def test_a_card_that_cuda_has_dropped(machine):
    machine.cuda()
    machine.nvidia_cards("7.0")
    assert "no longer compiles for this sm_70 card" in machine.choose()


def test_an_old_display_card_beside_a_new_one(machine):
    machine.cuda()
    machine.nvidia_cards("6.1", "8.6")
    said = " ".join(machine.choose().split())
    assert "no longer compiles for sm_61" in said
    assert "CUDAARCHS" in said
    assert said.endswith("cuda, for 86")


def test_rocm_from_pip_without_its_development_files(machine):
    machine.rocm()
    (machine.folder / "opt/rocm/lib/libamdhip64.so").rename(
        machine.folder / "opt/rocm/lib/libamdhip64.so.6"
    )
    said = " ".join(machine.choose().split())
    assert "install rocm[devel]" in said
    assert said.endswith("back end: none")


@pytest.mark.parametrize("major", [6, 7])
def test_rocm_with_no_card_compiles_for_the_common_targets_that_it_knows(machine, major):
    machine.rocm(major)
    assert machine.choose().endswith("hip, for gfx90a;gfx942;gfx1100")


def test_the_card_decides_between_two_toolkits(machine):
    machine.cuda()
    machine.rocm()
    machine.amd_cards("gfx000", "gfx90a:xnack-", "gfx1036")
    assert machine.choose().endswith("hip, for gfx90a;gfx1036")
    assert machine.choose("none").endswith("back end: none")
