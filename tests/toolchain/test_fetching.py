"""What CMake does where a header library is not installed. The releases here are local files."""

import hashlib
import shutil
from pathlib import Path

import pytest
from commands import ROOT, attempt


@pytest.fixture
def configure(tmp_path):
    def with_call(call, *options):
        (tmp_path / "CMakeLists.txt").write_text(
            "cmake_minimum_required(VERSION 3.21)\nproject(trial NONE)\n"
            f'include("{ROOT}/cmake/Headers.cmake")\n{call}\n'
        )
        releases = f"-DWKVLAB_RELEASES={tmp_path.as_uri()}"
        return attempt("cmake", "-S", ".", "-B", "tree", releases, *options, cwd=tmp_path)

    return with_call


@pytest.fixture
def release(tmp_path):
    (tmp_path / "tiny-1.0/include").mkdir(parents=True)
    (tmp_path / "tiny-1.0/include/tiny.hpp").write_text("// tiny\n")
    return Path(shutil.make_archive(tmp_path / "tiny/archive/1.0", "gztar", tmp_path, "tiny-1.0"))


@pytest.mark.parametrize("before", ["", "add_library(tiny INTERFACE IMPORTED)"])
def test_a_release_is_fetched_once(configure, release, before):
    call = f"""{before}
        wkvlab_fetch_headers(tiny 1.0 {hashlib.sha256(release.read_bytes()).hexdigest()} "")
        get_target_property(folder tiny INTERFACE_INCLUDE_DIRECTORIES)
        file(READ ${{folder}}/tiny.hpp header)
        message(STATUS "${{header}}")"""
    assert "// tiny" in configure(call).text
    release.unlink()
    assert "// tiny" in configure(call).text


def test_a_release_with_another_hash_is_refused(configure, release, tmp_path):
    result = configure(f'wkvlab_fetch_headers(tiny 1.0 {"0" * 64} "")')
    assert result.returncode != 0
    assert f"its SHA-256 is {hashlib.sha256(release.read_bytes()).hexdigest()}" in result.text
    assert not list((tmp_path / "tree/fetched").iterdir())


@pytest.mark.parametrize("name", ["xtensor", "xsimd"])
def test_with_neither_it_says_what_to_install(configure, name):
    result = configure(f"wkvlab_find_{name}()", f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON")
    assert result.returncode != 0
    assert f"apt install lib{name}-dev" in result.text


@pytest.mark.parametrize(
    ("name", "version", "is_taken"),
    [
        ("xsimd", "7.6.0", False),
        ("xsimd", "8.1.0", True),
        ("xsimd", "14.2.0", True),
        ("xtensor", "0.23.10", False),
        ("xtensor", "0.24.3", True),
    ],
)
def test_an_installed_copy_must_be_new_enough(configure, tmp_path, name, version, is_taken):
    (tmp_path / f"{name}Config.cmake").write_text(f"add_library({name} INTERFACE IMPORTED)")
    (tmp_path / f"{name}ConfigVersion.cmake").write_text(f"set(PACKAGE_VERSION {version})")
    result = configure(f"wkvlab_find_{name}()", f"-D{name}_DIR={tmp_path}")
    assert ("Fetching" not in result.text) == is_taken
    assert (result.returncode == 0) == is_taken
