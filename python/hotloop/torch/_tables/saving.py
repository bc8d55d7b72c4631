"""State dicts and pickles for a module whose tensors are neither parameters nor buffers."""

import re
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

_VERSION = 1


class SavedModule(torch.nn.Module, ABC):  # type: ignore[misc, unused-ignore]
    _operation: str

    @abstractmethod
    def _stored(self) -> dict[str, Tensor | None]:
        """The state dict, less its version. What another rank keeps is None."""

    @abstractmethod
    def _restore(self, stored: dict[str, Tensor]) -> None:
        """Comes after a checkpoint has been copied into those tensors."""

    @abstractmethod
    def _wait_for_writes(self) -> None:
        """For any that PyTorch does not know of, as a GPU's to pinned memory."""

    def __getstate__(self) -> dict[str, Any]:
        self._wait_for_writes()
        return {**super().__getstate__(), "version": _VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._check_version(state.pop("version"))
        super().__setstate__(state)

    def __getattr__(self, name: str) -> Any:
        """torch.distributed.checkpoint takes each key of a state dict for an attribute."""
        if re.fullmatch(r"(weight|state)_\d+|version", name) and name in (own := self._own()):
            return own[name]
        return super().__getattr__(name)

    def _own(self) -> dict[str, Tensor]:
        found = {name: each for name, each in self._stored().items() if each is not None}
        return found | {"version": torch.tensor(_VERSION, device="cpu")}

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, _: bool) -> None:
        self._wait_for_writes()
        state.update({prefix + name: tensor for name, tensor in self._own().items()})

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        """Nothing is loaded if any shape is wrong."""
        given = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
        self._check_version(int(given.get("version", _VERSION)))
        own, known = self._own(), {*self._stored(), "version"}
        missing += [prefix + name for name in own if name not in given]
        unexpected += [prefix + name for name in given if name not in known]
        found = {name: tensor for name, tensor in given.items() if name in own}
        wrong = [
            f"size mismatch for {prefix}{name}: the checkpoint has {list(tensor.shape)}, and "
            f"{self} has {list(own[name].shape)}."
            for name, tensor in found.items()
            if tensor.shape != own[name].shape
        ]
        if any(each.is_meta for each in own.values()):
            wrong.append(f"{self} is on the meta device: call to_empty first.")
        errors += wrong
        if wrong:
            return
        self._wait_for_writes()
        with torch.no_grad():
            for name, tensor in found.items():
                own[name].copy_(tensor)
        self._restore(own)

    def _check_version(self, version: int) -> None:
        if version != _VERSION:
            raise ValueError(
                f"{self._operation}: this was saved in format {version}, and this release reads "
                f"format {_VERSION}"
            )
