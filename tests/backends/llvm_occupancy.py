"""Prints the assembly that Triton's LLVM makes of kernels that need given registers and LDS."""

import json
import sys

from triton._C.libtriton import llvm

KERNEL = """
@lds = addrspace(3) global [{lds} x i8] poison
define amdgpu_kernel void @main() "amdgpu-flat-work-group-size"="{threads},{threads}" {{
  store volatile i8 0, ptr addrspace(3) @lds
  call void asm sideeffect "", "~{{v{last}}}"()
  ret void
}}
"""


def assembly(target, features, vgprs, lds, threads):
    text = KERNEL.format(last=vgprs - 1, lds=lds, threads=threads)
    switches = [False] * llvm.translate_to_asm.__doc__.count(": bool")
    return llvm.translate_to_asm(text, "amdgcn-amd-amdhsa", target, features, [], *switches)


llvm.init_targets()
print(json.dumps([assembly(*case) for case in json.load(sys.stdin)]))
