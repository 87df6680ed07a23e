"""Which tokens may join a reply, and which end it."""

from dataclasses import dataclass
from typing import Protocol

from kvfold.engine.sampling import Mask
from kvfold.engine.thoughts import ThoughtCloser


class Constraint(Protocol):
    """A grammar. It sees only the tokens that join the reply, never a rejected draft, so it need not roll back.

    An exception from either method ends its request, and no other.
    """

    def allowed(self) -> Mask | None:
        """Which tokens may come next, or None for any."""

    def accept(self, token: int) -> None: ...


@dataclass(frozen=True, slots=True)
class TokenRules:
    eos_ids: frozenset[int]
    constraint: Constraint | None = None
    closer: ThoughtCloser | None = None

    def allowed(self) -> Mask | None:
        """Which tokens may be drawn next, or None for any."""
        mask = None if self.constraint is None else self.constraint.allowed()
        return mask if self.closer is None else self.closer.allowed(mask)

    def accept(self, drawn: int) -> int:
        """The token that joins the reply, which is another if a thought has to be closed."""
        token = drawn if self.closer is None else self.closer.choose(drawn)
        if self.constraint is not None and token not in self.eos_ids:
            self.constraint.accept(token)
        return token
