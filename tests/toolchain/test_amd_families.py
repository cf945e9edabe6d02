"""Which matrix instructions an AMD target is given, by the real compiler's preprocessor."""

import re

import pytest
from commands import ROOT, run


@pytest.mark.parametrize(
    ("target", "macros", "family"),
    [
        ("gfx942", [], "CDNA"),
        ("gfx1100", [], "RDNA3"),
        ("gfx1201", [], "RDNA4"),
        ("gfx906", [], None),
        ("gfx1030", [], None),
        # These lack their generation's instruction, as gfx1030 does, and need a newer compiler.
        ("gfx1030", ["-D__GFX11__", "-D__gfx1170__"], None),
        ("gfx1030", ["-D__GFX12__", "-D__gfx1250__"], None),
    ],
)
def test_a_target_gets_only_instructions_that_it_has(tmp_path, target, macros, family):
    (tmp_path / "hip").mkdir()
    (tmp_path / "hip/hip_runtime.h").touch()
    compiler = run(ROOT / "scripts/amd/toolchain").splitlines()[-2]
    flags = ["-x", "hip", f"--offload-arch={target}", "--cuda-device-only", f"-I{tmp_path}"]
    flags += ["-nogpuinc", "-nogpulib", "-dM", "-E"]
    defined = run(compiler, *flags, *macros, "optimized/gpu/vendor.hpp")
    assert re.findall(r"#define WKVLAB_(.DNA\d?)\b", defined) == ([family] if family else [])
