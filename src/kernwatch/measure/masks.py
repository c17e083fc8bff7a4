"""The variables that hide GPUs from a process."""

from collections.abc import Mapping

from kernwatch.model.device import Card

MASKS = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


def mask_for(card: Card, environment: Mapping[str, str]) -> dict[str, str]:
    """Variables that leave only `card` visible, as GPU 0, within the masks of `environment`.

    IREE's HIP driver enables peer access to every card that it sees, and fails if one is lost.
    """
    if card.vendor == "cpu":
        return {}
    # ROCR's mask filters first, and stays. HIP reads CUDA's mask where its own is unset.
    names = MASKS[1:] if card.vendor == "amd" else MASKS[2:]
    given = next(filter(None, map(environment.get, names)), None)
    if given is None:
        return dict.fromkeys(names, str(card.index))
    listed = list(dict.fromkeys(entry.strip() for entry in given.split(",")))
    return dict.fromkeys(names, "".join(listed[card.index : card.index + 1]))
