"""What the emulator says of a faulty kernel, and of the memory traffic of a sound one."""

import re
import shutil

import numpy as np
import pytest

import wkvlab
from wkvlab import hip

SOURCE = """\
#include <hip/hip_fp16.h>
__global__ void no_barrier(float* y) {
  __shared__ float s[64];
  s[threadIdx.x] = 1;  // no_barrier
  y[threadIdx.x] = s[63 - threadIdx.x];  // no_barrier
}
__global__ void no_second_barrier(float* y) {
  __shared__ float s[2][32];
  for (int round = 0; round < 2; ++round) {
    s[threadIdx.x / 32][threadIdx.x % 32] = 1;  // no_second_barrier
    __syncthreads();
    y[threadIdx.x] = s[1][5];  // no_second_barrier
  }
}
__global__ void lockstep(float* y) {
  __shared__ float s[64];
  s[threadIdx.x] = 1;  // lockstep
  __shfl_xor(0, 1);
  y[threadIdx.x] = s[threadIdx.x ^ 1];  // lockstep
}
__global__ void other_warp(float* y) {
  y[threadIdx.x] = 1;  // other_warp
  __syncwarp();
  if (y[threadIdx.x ^ 1] != 1) return;
  if (y[threadIdx.x ^ 32] > 5) return;  // other_warp
}
__global__ void plain_sum(float* y) { *y += 1; }  // plain_sum
__global__ void two_blocks(float* y) {
  y[threadIdx.x] = 1;  // two_blocks
  __syncthreads();
}
__global__ void half_atomic(float* y) {
  atomicAdd(y, 1);  // half_atomic
  if (threadIdx.x == 9) y[1] = y[0];  // half_atomic
}
__device__ void put(half* to) { *to = __float2half(1); }  // in_a_call
__global__ void in_a_call(float* y) {
  put(reinterpret_cast<half*>(y) + min(threadIdx.x, 62));  // in_a_call
}
__global__ void past_the_end(float* y) { y[threadIdx.x + 1] = 1; }  // past_the_end
__global__ void wrapped(float* y) { if (y[threadIdx.x - 1] > 5) *y = 0; }  // wrapped
__global__ void into_a_neighbour(float* y) {
  __shared__ float first[63], second[64];
  first[threadIdx.x] = 1;  // into_a_neighbour
}
__global__ void no_bytes(float* y) {
  extern __shared__ float s[];
  s[threadIdx.x] = 1;  // no_bytes
}
__global__ void own_array(float* y) {
  float mine[4] = {};
  y[threadIdx.x] = mine[threadIdx.x % 5];  // own_array
}
__global__ void stale(float* y) {
  __shared__ float s;
  if (blockIdx.x == 0 && threadIdx.x == 0) s = 1;
  __syncthreads();
  if (s > 5) *y = 0;  // stale
}
__global__ void accumulate(float* y) { y[threadIdx.x] += 1; }  // accumulate
__global__ void askew(float* y) {
  if (threadIdx.x == 0) *reinterpret_cast<double*>(y + 1) = 1;  // askew
}
__global__ void skipped_barrier(float* y) {
  y[threadIdx.x] = 1;
  if (threadIdx.x < 5) __syncthreads();  // skipped_barrier
}
__global__ void skipped_shuffle(float* y) {
  if (threadIdx.x < 16) y[threadIdx.x] = __shfl_down(1.0f, 16);  // skipped_shuffle
}
__global__ void wrong_mask(float* y) {
  if (threadIdx.x < 16) __syncwarp();  // wrong_mask
  __syncthreads();
}
__global__ void null(float* y) {
  y[threadIdx.x] = 1;
  *static_cast<volatile float*>(nullptr) = 1;  // null
}
__global__ void divide(float* y) { y[threadIdx.x] = 1 / (threadIdx.x - 3); }  // divide
__global__ void asserts(float* y) { assert(threadIdx.x != 7); }  // asserts
__device__ int deeper(int n) { return n < 0 ? 0 : deeper(n + 1) + 1; }  // recurse
__global__ void recurse(float* y) { *y = deeper(0); }
__global__ void spin(float* y) {
  while (true) {}  // spin
}
__global__ void spin_together(float* y) {
  while (true) __syncthreads();  // spin_together
}
__global__ void spin_on_a_flag(float* y) {
  while (*static_cast<volatile float*>(y) == 0) {}  // spin_on_a_flag
}
__global__ void spin_in_a_shuffle(float* y) {
  while (true) __shfl_xor(0, 1);  // spin_in_a_shuffle
}
__global__ void spin_as_a_warp(float* y) {
  while (true) __syncwarp();  // spin_as_a_warp
}
__global__ void too_many_blocks(float* y) {
  if (y[threadIdx.x] > 5) *y = 0;  // too_many_blocks
}
__global__ void leave(float* y) { *y = 1, exit(1); }
__global__ void strided(const float* x, float* y, int stride) {
  __shared__ float s[32 * 33];
  s[threadIdx.x * stride] = x[threadIdx.x * stride];
  __syncthreads();
  y[threadIdx.x] = s[0];
}
"""


@pytest.fixture(scope="module", params=["g++", "clang++"])
def program(request):
    if shutil.which(request.param) is None:
        pytest.skip(f"{request.param} is not installed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", request.param)
        return hip.compile(SOURCE, family="nvidia")


def marked_lines(kernel):
    return {n for n, line in enumerate(SOURCE.splitlines(), 1) if line.endswith(f"// {kernel}")}


def named_lines(problem):
    return set(map(int, re.findall(r"line (\d+)", problem)))


FAULTS = {
    "no_barrier": r"^race in shared memory: thread \d+ of block 0 writes s\[\d+\].*reads it",
    "no_second_barrier": r"^race in shared.*thread 37 of block 0 writes s\[1\]\[5\].*byte 148",
    "lockstep": "^race in shared memory",
    "other_warp": "^race in global memory",
    "plain_sum": r"^race in global memory: .* y\[0\]",
    "two_blocks": "^race in global memory.*Blocks run in any order",
    "half_atomic": "^race in global memory.*atomically updates.*thread 9 of block 0 reads it",
    "in_a_call": r"^race(?=.*thread 62)(?=.*thread 63).*called from.*byte 124",
    "past_the_end": r"^out of bounds in global.*thread 63 .* writes y\[64\].* has 64 elements",
    "wrapped": r"^out of bounds.* reads y\[4294967295\].*unsigned",
    "into_a_neighbour": r"^out of bounds in shared memory.*first\[63\]",
    "no_bytes": "^out of bounds.*shared_bytes=0",
    "own_array": r"^out of bounds: thread 4 of block 0 uses index 4 of a 'float ?\[4\]'",
    "stale": "^read before any write in shared memory: thread 0 of block 1 reads s at",
    "askew": "^misaligned access",
    "skipped_barrier": "^divergence: only 5 of the 64 threads",
    "skipped_shuffle": "^divergence: the shuffle .* has lane 0 read lane 16",
    "wrong_mask": "^divergence: the __syncwarp .* waits for lane 16",
    "null": "^crash.*address 0x0",
    "divide": "^crash: thread 3 of block 0 divides an integer by zero",
    "asserts": "^crash: thread 7 of block 0 .*Assertion",
    "recurse": "^crash.*out of stack",
}


@pytest.mark.parametrize("kernel", FAULTS)
def test_a_fault_is_named_with_its_lines(program, kernel):
    y = np.zeros(64, np.float32)
    blocks = 2 if kernel in ("two_blocks", "stale") else 1
    (problem,) = program.launch(kernel, blocks, 64, y).problems
    assert re.search(FAULTS[kernel], problem)
    if kernel == "recurse":  # the last call may stand a line off
        assert named_lines(problem)
    else:
        assert named_lines(problem) == marked_lines(kernel)
    assert ("race" in problem) == FAULTS[kernel].startswith("^race")
    assert "was stopped" not in problem or not y.any()


@pytest.mark.parametrize(
    "kernel",
    [
        "spin",
        "spin_together",
        "spin_on_a_flag",
        "spin_in_a_shuffle",
        "spin_as_a_warp",
        "too_many_blocks",
    ],
)
def test_a_late_kernel_is_stopped_at_its_line_wherever_the_timer_finds_it(program, kernel):
    blocks = 10**8 if kernel == "too_many_blocks" else 1
    for _ in range(8):
        y = np.zeros(64, np.float32)
        (problem,) = program.launch(kernel, blocks, 64, y, timeout=0.01).problems
        assert problem.startswith("timeout")
        assert named_lines(problem) == marked_lines(kernel)
        assert "race" not in problem
        assert not y.any()


@pytest.mark.parametrize("seed", [0, 2, 3])
def test_a_race_is_found_in_any_order_though_the_result_is_right(program, seed):
    y = np.zeros(64, np.float32)
    with wkvlab.emulator.using(seed=seed):
        (problem,) = program.launch("no_second_barrier", 1, 64, y).problems
    assert named_lines(problem) == marked_lines("no_second_barrier")
    assert (y == 1).all()


def test_a_kernel_that_ends_its_process_is_a_problem_too(program):
    y = np.zeros(1, np.float32)
    (problem,) = program.launch("leave", 1, 1, y).problems
    assert problem.startswith("crash")
    assert y == 0


def test_an_empty_array_must_be_written_before_it_is_read(program):
    assert program.launch("accumulate", 1, 64, np.full(64, np.nan, np.float32)).problems == []
    (problem,) = program.launch("accumulate", 1, 64, hip.empty(64)).problems
    assert problem.startswith("read before any write in global memory")
    assert named_lines(problem) == marked_lines("accumulate")


@pytest.mark.parametrize(
    ("stride", "sectors", "passes"), [(1, 4, 1), (2, 8, 2), (32, 32, 32), (33, 32, 1)]
)
def test_coalescing_and_bank_conflicts(program, stride, sectors, passes):
    run = program.launch("strided", 1, 32, np.ones(32 * 33, np.float32), hip.empty(32), stride)
    costs = {(row.name, row.use): (row.cost, row.least_cost) for row in run.traffic}
    assert costs == {
        ("x", "read"): (sectors, 4),
        ("s", "write"): (passes, 1),
        ("s", "read"): (1, 1),  # one word goes to all lanes at once
        ("y", "write"): (4, 4),
    }
    assert (run.bytes_read, run.bytes_written) == (128, 128)
    assert ("not coalesced" in repr(run)) == (stride > 1)
    assert (f"{passes}-way bank conflict" in repr(run)) == (passes > 1)


def test_the_picture_has_a_cell_for_each_access(program):
    run = program.launch("strided", 1, 32, np.ones(32 * 33, np.float32), hip.empty(32), 3)
    (panel,) = run.plot("x").axes
    cells = [path.vertices[:4].mean(axis=0) for path in panel.collections[-1].get_paths()]
    assert sorted(map(tuple, cells)) == [(3 * thread, thread) for thread in range(32)]
    with pytest.raises(ValueError, match="touched x, s, y; got 'z'"):
        run.plot("z")
