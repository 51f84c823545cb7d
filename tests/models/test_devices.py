"""Machines with a GPU that torch cannot use, made of mocks."""

import warnings

import pytest
import torch

from rollwise import InputError
from rollwise.models import devices
from rollwise.models.devices import choose_device

NO_IMAGE = "CUDA error: no kernel image is available for execution on the device\nFor debugging consider..."
NO_GPUS = "No CUDA GPUs are available"


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """By default it has one GPU that works. Gives the list of devices that a kernel has run on."""

    def make(available=True, driver=(13, 0), build="13.0", card="0x10de", visible=None, capability=(9, 0), **errors):
        def step(name, result=None):
            warnings.warn("torch's own warning", stacklevel=1)
            if name in errors:
                raise RuntimeError(errors[name])
            return result

        kernels = []
        (slot := tmp_path / "0000:01:00.0").mkdir()
        (slot / "vendor").write_text(f"{card}\n")
        (slot / "class").write_text("0x030200\n")
        monkeypatch.setattr(devices, "PCI_DEVICES", tmp_path)
        monkeypatch.setattr(devices, "_driver_cuda_version", lambda: driver)
        monkeypatch.setattr(devices, "_run_kernel", lambda device: kernels.append(step("kernel", device)))
        monkeypatch.setattr(torch.version, "cuda", build)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: step("available", available))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: int(available))
        monkeypatch.setattr(torch.cuda, "init", lambda: step("init"))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: step("init", capability))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100")
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_80", "sm_90a", "compute_100"])
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        return kernels

    return make


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("faults", "cause", "fix"),
    [
        ({"available": False, "driver": None}, "libcuda.so.1", "--gpus all"),
        ({"available": False, "build": None}, "built without CUDA", "a build for CUDA 13.0 or earlier"),
        ({"available": False, "driver": (12, 4)}, "supports CUDA up to 12.4", "Update the driver"),
        ({"available": False, "visible": ""}, 'CUDA_VISIBLE_DEVICES is ""', "Unset it"),
        ({"available": False, "visible": "7", "init": NO_GPUS}, 'CUDA_VISIBLE_DEVICES is "7"', "Unset it"),
        ({"available": False, "visible": "0", "build": "13.2", "init": "Error 802"}, "(Error 802)", "nvidia-smi"),
        ({"init": "CUDA unknown error"}, "(CUDA unknown error)", "nvidia-smi"),
        ({"kernel": "device(s) is/are busy\nmore"}, "(device(s) is/are busy)", "has it to itself"),
        ({"capability": (7, 0), "kernel": NO_IMAGE}, "Tesla V100 (sm_70), only for sm_80, sm_90a", "Install a build"),
    ],
)
def test_auto_says_why_it_takes_the_cpu_and_cuda_is_refused_for_the_same_reason(machine, faults, cause, fix):
    machine(**faults)
    notices = []
    assert choose_device("cpu", notices.append) == choose_device("auto", notices.append) == "cpu"
    (notice,) = notices
    with pytest.raises(InputError, match=r"model\.device is cuda") as refusal:
        choose_device("cuda")
    for message in (notice, str(refusal.value)):
        assert cause in message and fix in message


def test_a_machine_without_an_nvidia_gpu_gets_no_notice(machine):
    machine(available=False, driver=None, card="0x8086")
    assert choose_device("auto", pytest.fail) == "cpu"
    with pytest.raises(InputError, match="no NVIDIA GPU"):
        choose_device("cuda")


def test_a_working_gpu_is_taken_and_one_past_the_last_is_refused(machine):
    kernels = machine()
    assert [choose_device(wanted, pytest.fail) for wanted in ("auto", "cuda:0")] == kernels == ["cuda", "cuda:0"]
    with pytest.raises(InputError, match="torch sees 1 GPUs"):
        choose_device("cuda:1")


def test_a_full_gpu_is_no_reason_to_take_the_cpu(machine):
    machine(kernel="CUDA error: out of memory")
    with pytest.raises(InputError, match="no free memory"):
        choose_device("auto")


@pytest.mark.parametrize(("capability", "tried"), [((8, 6), []), ((9, 0), []), ((12, 0), []), ((7, 5), ["cuda"])])
def test_a_process_that_only_hands_out_gpus_runs_a_kernel_only_on_a_doubtful_one(machine, capability, tried):
    kernels = machine(capability=capability)
    assert choose_device("auto", computes_here=False) == "cuda"
    assert kernels == tried
