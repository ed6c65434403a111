"""Every warning ends by saying whether the figure can be trusted, and what to do."""

_DOUBT = "Do not rely on the figure"


def sound(fact: str) -> str:
    return f"{fact} The figure holds, and there is nothing to do."


def assumed(fact: str, remedy: str) -> str:
    return f"{fact} The figure holds if that is what you meant; otherwise {remedy}."


def doubtful(fact: str, remedy: str) -> str:
    return f"{fact} {_DOUBT}: {remedy}."


def casts_doubt(warning: str) -> bool:
    return _DOUBT in warning
