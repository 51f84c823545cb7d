"""Chooses the device, and explains a GPU that is present but that torch cannot use."""

import ctypes
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from rollwise.errors import InputError

PCI_DEVICES = Path("/sys/bus/pci/devices")
NVIDIA_VENDOR, DISPLAY_CLASS = "0x10de", "0x03"
INSTALL_PAGE = "https://pytorch.org/get-started/locally"


def choose_device(wanted: str, notify: Callable[[str], None] | None = None, computes_here: bool = True) -> str:
    """Resolves `model.device`. `notify` is told why, if `auto` passes over a GPU.

    A process that only hands out GPUs sets `computes_here=False`, as a test kernel would leave a CUDA context behind.
    """
    if wanted == "cpu":
        return wanted
    device = "cuda" if wanted == "auto" else wanted
    # torch warns of the same faults, without a fix and once in each process.
    with warnings.catch_warnings(action="ignore"):
        if torch.cuda.is_available():
            if (torch.device(device).index or 0) >= (count := torch.cuda.device_count()):
                raise InputError(f"model.device is {wanted}, but torch sees {count} GPUs. Set model.device=auto.")
            if (problem := _kernel_problem(device, computes_here)) is None:
                return device
        else:
            problem = _why_unavailable()
    if wanted != "auto":
        problem = problem or "This machine has no NVIDIA GPU or driver."
        raise InputError(
            f"model.device is {wanted}, but CUDA cannot be used. {problem} For the CPU, set model.device=cpu."
        )
    if problem and notify:
        notify(f"CUDA cannot be used, so the model runs on the CPU. {problem} model.device=cpu turns off this notice.")
    return "cpu"


def _why_unavailable() -> str | None:
    """The cause and its fix, or None on a machine with no sign of an NVIDIA GPU."""
    driver, built_for = _driver_cuda_version(), torch.version.cuda
    if driver is None:
        if not _has_nvidia_card():
            return None
        return (
            "This machine has an NVIDIA GPU, but its driver's library (libcuda.so.1) cannot be loaded. Install the "
            "driver or, in a container, pass the GPU in (docker run --gpus all)."
        )
    supported = f"{driver[0]}.{driver[1]}"
    if built_for is None:
        return (
            f"An NVIDIA driver is installed, but torch {torch.__version__} was built without CUDA. Install a build for "
            f"CUDA {supported} or earlier: {INSTALL_PAGE}."
        )
    if driver[0] < int(built_for.split(".")[0]):  # a driver runs every minor version of its own major version
        return (
            f"The NVIDIA driver supports CUDA up to {supported}, and torch {torch.__version__} needs {built_for}. "
            f"Update the driver, or install a build of torch for CUDA {driver[0]}: {INSTALL_PAGE}."
        )
    try:
        torch.cuda.init()
        cause = "no GPU was found"
    except Exception as error:  # torch raises several unrelated types here
        cause = _first_line(error)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and (visible.strip() in ("", "-1") or "No CUDA GPUs" in cause):
        return f'CUDA_VISIBLE_DEVICES is "{visible}", which names no GPU. Unset it, or list GPUs that nvidia-smi shows.'
    return _failed_to_start(cause)


def _kernel_problem(device: str, computes_here: bool) -> str | None:
    """`is_available` is true even for a GPU that torch has no kernels for, so this runs one."""
    try:
        capability = torch.cuda.get_device_capability(device)
    except Exception as error:
        return _failed_to_start(_first_line(error))
    architectures = torch.cuda.get_arch_list()
    has_kernels = torch.version.cuda is None or any(_runs_on(each, capability) for each in architectures)
    try:
        if computes_here or not has_kernels:
            _run_kernel(device)
    except RuntimeError as error:
        cause = _first_line(error)
        if "out of memory" in cause:  # the GPU works, and days on the CPU would be a worse surprise than an error
            raise InputError(
                f"model.device: {device} has no free memory. Stop other programs on it, or choose another device."
            ) from None
        if has_kernels and "no kernel image" not in cause:
            return _failed_to_start(cause)
        return (
            f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)} "
            f"(sm_{capability[0]}{capability[1]}), only for {', '.join(architectures)}. Install a build that has: "
            f"{INSTALL_PAGE}."
        )
    return None


def _runs_on(architecture: str, capability: tuple[int, int]) -> bool:
    """Machine code (sm_80) runs on later GPUs of its major version, and PTX (compute_80) on every later GPU."""
    kind, _, number = architecture.partition("_")
    built = divmod(int(number.rstrip("af")), 10)
    return built <= capability and (kind == "compute" or built[0] == capability[0])


def _run_kernel(device: str) -> None:
    torch.ones(1, device=device).add(1).item()


def _failed_to_start(cause: str) -> str:
    return (
        f"It failed to start ({cause}). Check that nvidia-smi shows the GPU, and that no other program has it to "
        "itself. After a driver update, reboot."
    )


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


def _driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports, or None without a driver. It does not initialise CUDA."""
    version = ctypes.c_int()
    with suppress(OSError, AttributeError):
        if ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version)) == 0:
            return version.value // 1000, version.value % 1000 // 10
    return None


def _has_nvidia_card() -> bool:
    with suppress(OSError):
        return any(
            (each / "vendor").read_text().strip() == NVIDIA_VENDOR
            and (each / "class").read_text().startswith(DISPLAY_CLASS)
            for each in PCI_DEVICES.iterdir()
        )
    return False
