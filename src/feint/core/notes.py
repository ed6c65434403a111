"""What a result must say about how its model was read."""

from torch import nn

_NOTES = "_feint_notes"


def add_note(module: nn.Module, text: str) -> None:
    """The note stays with the module, whatever copies or wraps it."""
    vars(module)[_NOTES] = tuple(dict.fromkeys((*vars(module).get(_NOTES, ()), text)))


def notes_of(model: nn.Module) -> list[str]:
    return list(dict.fromkeys(note for module in model.modules() for note in vars(module).get(_NOTES, ())))
