"""What the names of ranges, calls and kernels mean."""

import re

STEP = re.compile(
    r"^(ProfilerStep|(?:(?:train|training|global)[ _]?)?(?:step|iter|iteration)|batch)(?:[ _#:=-]*([0-9]{1,15}))?$",
    re.IGNORECASE,
)
"""A range that marks a step. The groups are the name without its number, and the number."""

DATA_WAIT = re.compile(
    r"^(data|loader)$|(?<![a-z])(data[ _-]?(load|fetch|wait)|(load|fetch|get|next|wait[ _-]?for)[ _-]?(batch|data))",
    re.IGNORECASE,
)
"""A range in which the host gets a batch, such as torch's `enumerate(DataLoader)#...` and our `data`."""

SYNC_CALL = re.compile(
    r"^(cuda|cu|hip)((Stream|Device|Event|Ctx|Thread)Synchronize|(Mem)?Free(Host)?|HostFree"
    r"|Memcpy(2D|3D|WithStream|[DH]to[DH])?)(_v[0-9]+)?(_pt[sd][sz])?$"
)
"""A call that returns only when the GPU has caught up."""

ATEN_OPERATOR = re.compile(r"^aten::")

COMMUNICATION = re.compile(r"nccl|rccl|msccl", re.IGNORECASE)

FLOAT32_MATRIX_KERNEL = re.compile(
    r"^(?!.*(?:half|Half|f16|fp16|[Bb][Ff]loat16|tf32|tensorop|double))"
    r".*(?:sgemm|scudnn|simt_s[a-z]*(?:fprop|grad)|_f32f32_f32f32_|[dw]grad\w*<float|gemm(?:SN|k1)\w*<(?:int, )?float"
    r"|Cijk_[A-Za-z]+_[A-Za-z]+_S_?B_)"
)
"""A matrix product or convolution of cuBLAS, cuDNN, CUTLASS or rocBLAS that computes in plain float32."""

_COLLECTIVES = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "barrier": "barrier",
}
_GENERATION_NUMBER = re.compile(r"(?:sm|cutlass_)([0-9]{1,2})[0-9]_")
_GENERATIONS = {"maxwell": 5, "pascal": 6, "volta": 7, "turing": 7, "ampere": 8, "hopper": 9}
_KERNEL_CLUTTER = re.compile(
    r"^void |at::(?:native::)?|\(anonymous namespace\)::|<unnamed>::|\((?:int|bool)\)|\([^()]*\)$"
)


def short_kernel_name(kernel: str) -> str:
    """For people to read: without the return type, torch's namespaces and the list of parameters."""
    return _KERNEL_CLUTTER.sub("", kernel) or kernel


def collective_of(kernel: str, launching_range: str) -> str:
    """NCCL runs some collectives in a general kernel. For those, only the range around the launch has the name."""
    texts = [kernel.partition("(")[0], launching_range if COMMUNICATION.match(launching_range) else ""]
    for text in texts:
        letters = text.lower().replace("_", "")
        if found := next((name for spelling, name in _COLLECTIVES.items() if spelling in letters), None):
            return found
    return "send_recv" if "sendrecv" in kernel.lower() else "other"


def generation_of(kernel: str) -> int | None:
    """The least compute capability that runs this kernel, where its name tells."""
    if numbered := _GENERATION_NUMBER.search(kernel):
        return int(numbered[1])
    return next((major for family, major in _GENERATIONS.items() if f"{family}_" in kernel), None)
