"""How bad data that a kernel meets, such as an index out of range, becomes an error."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from graphkiln.errors import InputError
from graphkiln.ir.graph import where
from graphkiln.targets.gpu.device import Device
from graphkiln.targets.gpu.writer import Fault

_ROW_BYTES = 16  # two words


class Faults:
    """A kernel skips the bad element and leaves a note, so the GPU stays usable."""

    def __init__(self, device: Device, faults: Iterable[Fault]) -> None:
        self._rows = {fault: row for row, fault in enumerate(dict.fromkeys(faults))}
        with torch.inference_mode(False):  # or only runs in that mode could write to the view
            self.words = device.allocate(_ROW_BYTES * (len(self._rows) or 1)).view(torch.int64).view(-1, 2)

    def words_of(self, fault: Fault) -> Any:
        return self.words[self._rows[fault]]

    def clear(self) -> None:
        if self._rows:
            self.words.zero_()

    def raise_first(self) -> None:
        """Waits for the device, unless no kernel can fail."""
        rows = self.words.tolist() if self._rows else []
        for fault, (flag, first) in zip(self._rows, rows, strict=True):
            if flag:
                raise InputError(where(fault.origin) + fault.message.format(first, flag - 1))
