"""From logits to tokens: parameters, samplers, grammars, log-probabilities and guesses."""
