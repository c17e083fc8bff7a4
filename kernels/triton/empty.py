"""A kernel that does nothing. Building it first keeps Triton's start out of compile times."""

import triton


@triton.jit
def empty() -> None:
    pass
