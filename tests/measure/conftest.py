"""A fake of what the GPU driver reports to torch and amdsmi. Everything above that edge is real."""

import sys
from types import SimpleNamespace

import pytest
import torch

from kernwatch.runner.measure import host


@pytest.fixture
def root(tmp_path, monkeypatch):
    """An empty /dev, /proc and /sys. Call it to put a file there."""
    monkeypatch.setattr(host, "ROOT", tmp_path)

    def put(path, text=""):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)

    return put


@pytest.fixture
def rocm(root, monkeypatch):
    """Call it with the properties of each visible card that differ from an MI300X's."""
    monkeypatch.setattr(torch.version, "hip", "7.2.2")
    monkeypatch.setitem(sys.modules, "amdsmi", None)
    root("dev/kfd")

    def plug_in(*cards):
        usual = {
            "name": "AMD Instinct MI300X",
            "gcnArchName": "gfx942:sramecc+:xnack-",
            "multi_processor_count": 304,
            "total_memory": 206_141_652_992,
            "L2_cache_size": 4 << 20,
            "pci_domain_id": 0,
            "pci_device_id": 0,
        }
        properties = [
            SimpleNamespace(**usual | {"uuid": f"card-{i}", "pci_bus_id": 0xC0 + i} | card)
            for i, card in enumerate(cards)
        ]
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cards))
        # As when amdsmi sees no card: torch counts rightly only once HIP has started.
        started = []
        monkeypatch.setattr(torch.cuda, "init", lambda: started.append(True))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards) if started else 0)
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties.__getitem__)

    return plug_in


@pytest.fixture
def amdsmi(rocm, monkeypatch):
    """Call it with a PCI address and the answers for that card; any other call raises."""

    def install(address, **answers):
        def answering(answer):
            def call(handle, *enums):
                assert handle == address
                return answer[enums] if enums else answer

            return call

        module = SimpleNamespace(
            amdsmi_init=lambda: None,
            amdsmi_shut_down=lambda: None,
            amdsmi_get_processor_handle_from_bdf=lambda bdf: bdf,
            AmdSmiClkType=SimpleNamespace(GFX="gfx", MEM="mem"),
            AmdSmiTemperatureType=SimpleNamespace(HOTSPOT="hotspot"),
            AmdSmiTemperatureMetric=SimpleNamespace(CURRENT="current"),
            **{f"amdsmi_get_{name}": answering(answer) for name, answer in answers.items()},
        )
        monkeypatch.setitem(sys.modules, "amdsmi", module)

    return install
