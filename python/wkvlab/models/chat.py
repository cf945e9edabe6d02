"""A conversation with a World model, which keeps its state from turn to turn."""

import re
from collections.abc import Iterable, Iterator

from wkvlab.models.generation import Generation, checked_limit
from wkvlab.models.model import Model
from wkvlab.models.sampling import Sampler
from wkvlab.models.state import State
from wkvlab.models.stopping import stop_strings, until
from wkvlab.models.tokenizers import Tokenizer

END_OF_TURN = "\n\n"


def turn(speaker: str, message: str) -> str:
    """A blank line ends a turn, so those inside the message are closed up."""
    lines = re.sub(r"\n\s*\n", "\n", message.replace("\r\n", "\n").strip())
    return f"{speaker}: {lines}{END_OF_TURN}"


class Chat:
    """`state` covers the turns so far, each with the blank line that ends it.

    A reply ends at the first of the `stop` strings, by default a blank line, or at the end token.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        sampler: Sampler | None = None,
        *,
        system: str | None = None,
        max_tokens: float = 500,
        stop: str | Iterable[str] = END_OF_TURN,
        state: State | None = None,
        kernel: str = "auto",
    ) -> None:
        self._model, self._tokenizer, self._kernel = model, tokenizer, kernel
        self._sampler = sampler or Sampler()
        self._max_tokens, self._stop = checked_limit(max_tokens), stop_strings(stop)
        self.state = model.new_state() if state is None else state
        if system:
            self.state = self._after(turn("System", system), self.state).state

    def reply(self, message: str) -> Iterator[str]:
        """The answer, piece by piece. A turn that is not read to its end is forgotten."""
        self._sampler.forget()
        generation = self._after(turn("User", message) + "Assistant:", self.state)
        asked, answer = generation.state, ""
        for piece in until(self._tokenizer.stream(generation), self._stop):
            if shown := piece if answer.strip() else piece.lstrip():
                yield shown
            answer += piece
        # The last token may run on past the stop string, or the reply may have been cut short. So
        # the state is made from the reply as it was shown, and not from the tokens drawn.
        self.state = self._after(answer.rstrip("\n") + END_OF_TURN, asked).state

    def _after(self, text: str, state: State) -> Generation:
        return Generation(
            self._model,
            self._tokenizer.encode(text),
            self._sampler,
            max_tokens=self._max_tokens,
            stop=self._tokenizer.end,
            vocab_size=self._tokenizer.size,
            state=state,
            kernel=self._kernel,
        )
