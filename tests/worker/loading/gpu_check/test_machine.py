"""Each thing that a machine can lack for its GPU has its own message and remedy."""

import json
import re
import sys
import sysconfig

import pytest
import torch

pytest.importorskip("triton")

from triton.backends.nvidia import driver

from harness.models.checkpoints import served
from tests.support.cuda.pretend_gpu import add_cards, add_interpreted_card, add_program
from tokenloom_cli.connection import ConnectionSettings
from tokenloom_cli.doctor import diagnose
from tokenloom_service.findings import Fault
from tokenloom_worker.loading.gpu_check import cards
from tokenloom_worker.loading.placement import choose_placement
from tokenloom_worker.settings import WorkerSettings

LISTED, NO_DRIVER = "echo 'NVIDIA A10, 550.54.15'", "echo 'NVIDIA-SMI has failed'; exit 9"
TOO_OLD = "The NVIDIA driver on your system is too old (found version 12040). Please update"
NONE_AVAILABLE = "No CUDA GPUs are available"


@pytest.fixture
def unseen(monkeypatch, tmp_path):
    """Sets up a card on the bus, which torch does not see."""

    def set_up(smi=LISTED, error=NONE_AVAILABLE, cuda="13.0", hip=None, visible=None, bus="0x10de"):
        def init():
            raise RuntimeError(error)

        (device := tmp_path / "bus" / "0000:01:00.0").mkdir(parents=True)
        (device / "vendor").write_text(f"{bus}\n")
        (device / "class").write_text("0x030200\n")
        monkeypatch.setattr(cards, "_PCI_DEVICES", device.parent)
        add_program(monkeypatch, tmp_path, "nvidia-smi", smi)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "init", init)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: bool(cuda or hip))
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
        if visible is None:
            monkeypatch.delenv("CUDA_VISIBLE_DEVICES")

    return set_up


UNSEEN = {
    "an old driver": ({"error": TOO_OLD}, "A10: driver 550.54.15 is too old .*driver 580 or later"),
    "torch for CPUs": ({"cuda": None}, "A10: torch .* without CUDA. Install a CUDA build"),
    "torch for ROCm": ({"cuda": None, "hip": "7.0"}, "built for ROCm. Install a CUDA build"),
    "hidden": ({"visible": ""}, "with CUDA_VISIBLE_DEVICES=''.*Unset that variable"),
    "no driver": ({"smi": NO_DRIVER}, "nvidia-smi does not list.*NVIDIA's driver.*--gpus all"),
    "another cause": ({"error": "Error 802"}, "although nvidia-smi lists it: .*Error 802"),
}


@pytest.mark.parametrize(("machine", "words"), UNSEEN.values(), ids=UNSEEN)
def test_a_card_that_torch_cannot_see_is_never_passed_over_in_silence(unseen, machine, words):
    unseen(**machine)

    placement = choose_placement("auto")

    assert not placement.on_gpu
    assert re.search(f"runs on the CPU.*{words}", str(placement.warning))
    with pytest.raises(Fault, match=f"--device cuda .*{words}"):
        choose_placement("cuda")
    assert choose_placement("cpu").warning is None


def test_a_machine_with_no_nvidia_card_gets_no_warning(unseen):
    unseen(smi=NO_DRIVER, bus="0x8086")

    assert choose_placement("auto").warning is None
    with pytest.raises(Fault, match="neither torch nor nvidia-smi finds one"):
        choose_placement("cuda")


def test_a_worker_warns_before_it_fetches_the_model(unseen, tmp_path, caplog):
    unseen(error=TOO_OLD)

    with pytest.raises(Fault):
        served(tmp_path / "absent", device="auto")

    assert "driver 550.54.15 is too old" in caplog.text


def no_compiler(monkeypatch, folder):
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.delenv("CC", raising=False)


def a_wrong_cc(monkeypatch, folder):
    monkeypatch.setenv("CC", "gcc-99")


def no_c_headers(monkeypatch, folder):
    said = ["In file included from Python.h:23", "fatal error: stdlib.h: No such file"]
    add_program(monkeypatch, folder, "gcc", "".join(f"echo '{s}' >&2; " for s in said) + "exit 1")
    monkeypatch.delenv("CC", raising=False)


def no_python_headers(monkeypatch, folder):
    monkeypatch.setattr(sysconfig, "get_paths", lambda *_: {"include": str(folder)})


def no_triton(monkeypatch, folder):
    monkeypatch.setitem(sys.modules, driver.__name__, None)


def no_libcuda(monkeypatch, folder):
    monkeypatch.delenv("TRITON_LIBCUDA_PATH")
    monkeypatch.setattr(driver.os.path, "exists", lambda path: "libcuda" not in str(path))
    driver.libcuda_dirs.cache_clear()


def rocm(monkeypatch, folder):
    monkeypatch.setattr(torch.version, "hip", "7.0")


LACKS = {
    no_compiler: "gcc and clang are not found. Install gcc",
    a_wrong_cc: "CC='gcc-99' is not found",
    no_c_headers: "gcc fails: fatal error: stdlib.h.*build-essential",
    no_python_headers: r"needs Python.h, which is not in .*python3.\d+-dev",
    no_triton: "Triton cannot be imported.*Install torch again",
    no_libcuda: "cannot find the driver's libcuda.so.1.*TRITON_LIBCUDA_PATH",
    rocm: "built for ROCm.*--upstream",
}


@pytest.mark.parametrize(("spoil", "words"), LACKS.items(), ids=[f.__name__ for f in LACKS])
def test_what_triton_lacks_is_named_and_the_card_is_kept(spoil, words, monkeypatch, tmp_path):
    add_cards(monkeypatch)
    assert choose_placement("auto").warning is None
    spoil(monkeypatch, tmp_path)

    placement = choose_placement("auto")

    assert placement.on_gpu and placement.lack
    assert re.search(words, str(placement.warning))


def test_with_no_compiler_transformers_serves_and_what_it_cannot_do_is_refused_at_once(
    tiny_checkpoint, monkeypatch, tmp_path, caplog
):
    add_interpreted_card(monkeypatch)
    no_compiler(monkeypatch, tmp_path)

    served(tiny_checkpoint, device="auto", engine="transformers")
    assert "C compiler" not in caplog.text
    model = served(tiny_checkpoint, device="auto")

    assert model.on_gpu and model.backend.description.endswith("decoder lacks a C compiler")
    assert "Install gcc" in caplog.text
    assert not torch.backends.python_native.triton.enabled
    for option in ({"quantize": "int8"}, {"tensor_parallel": 2}, {"engine": "tuned"}):
        with pytest.raises(Fault, match=r"C compiler.*needs the tuned decoder. Install gcc"):
            served(tmp_path / "absent", device="auto", **option)


def test_the_doctor_says_the_same(tiny_checkpoint, unseen, capsys):
    def device_finding(device):
        settings = WorkerSettings(model=str(tiny_checkpoint), device=device, engine="transformers")
        healthy = diagnose(settings, ConnectionSettings(), as_json=True)
        findings = json.loads(capsys.readouterr().out)["findings"]
        (finding,) = (finding for finding in findings if finding["check"] == "device")
        assert "too old" in finding["message"] and "driver 580" in finding["remedy"]
        return healthy, finding["status"]

    unseen(error=TOO_OLD)

    assert device_finding("auto") == (True, "warning")
    assert device_finding("cuda") == (False, "fault")
