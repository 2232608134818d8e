"""A model's own text without decoding: one forward pass over a seed text draws every position again at once."""

import torch
from torch import Tensor

from mlaquant.calibrate.passes import Calibration
from mlaquant.synthetic.decoding import draw
from mlaquant.utils.errors import explained


class Resampling(Calibration):
    """Calibration's forward pass, and so its memory, its ranks and its saved activations."""

    @torch.no_grad()
    def next_tokens(self, uniform: Tensor, vocabulary: int) -> Tensor:
        """For each of all ranks' tokens, draw the one after it, by that token's number in `uniform`."""
        hidden, model = self._reach_hidden(self._layers), self._model
        drawn, uniform = torch.zeros(len(uniform), dtype=torch.int64, device=model.device), uniform.to(model.device)
        self._prefetch(None)
        with explained("drawing the model's own text"), model.head(convert=model.device.type == "cuda") as head:
            for span in self._tokens.spans(max(1, self._budget.logit_tokens // 4), whole_sequences=False):
                logits, rows = head(hidden[span.rows].to(model.dtype)[None])[0], self._tokens.global_rows(span)
                drawn[rows] = draw(logits[:, :vocabulary], uniform[rows])
        self._ep.ranks.all_reduce(drawn)
        return drawn.cpu()
