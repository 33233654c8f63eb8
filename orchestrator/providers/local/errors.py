"""Tells what an exception in a model means for its request, its batch and its process."""

import re
import traceback

from orchestrator.domain.errors import InvalidRequest, OrchestratorError
from orchestrator.domain.failure import Failure
from orchestrator.providers.local.wire import Raised, Refused

# The wording of torch's allocators for CUDA, MPS and the CPU, and of JAX and ONNX Runtime.
_MEMORY = re.compile(
    r"out ?of ?memory|(can't|cannot|failed to) allocate memory|_ALLOC_FAILED|RESOURCE_EXHAUSTED",
    re.IGNORECASE,
)
# After one of these every later call in the process fails too.
_STICKY = re.compile(
    r"(CUDA|HIP)( driver)? error|AcceleratorError|device-side assert|illegal memory access"
    r"|CU(BLAS|DNN)_STATUS_",
    re.IGNORECASE,
)
# The others are about accounts and workers.
_MODELS_CODES = ("invalid_request", "content_policy", "bad_output", "no_output")


def raised(error: Exception) -> Raised:
    message, trace = describe(error), "".join(traceback.format_exception(error))
    # First, because its message may quote a prompt that speaks of memory or CUDA.
    if isinstance(error, ValueError | InvalidRequest | Failure):
        return Raised("refusal", *refused(error), trace)
    if isinstance(error, MemoryError) or _MEMORY.search(message):
        return Raised("memory", "unavailable", message, trace)
    return Raised("fatal" if _STICKY.search(message) else "other", "unavailable", message, trace)


def refused(error: Exception) -> Refused:
    code = error.code if isinstance(error, Failure) else "invalid_request"
    return Refused(code if code in _MODELS_CODES else "unavailable", describe(error))


def describe(error: Exception) -> str:
    if isinstance(error, Failure | OrchestratorError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")
