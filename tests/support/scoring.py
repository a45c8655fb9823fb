"""Lets a scripted model give logprobs to prompts."""

from saltgate.engine.messages import Sample


def logprob_of(tokens, index):
    """It depends on all the tokens up to that one, as a real one does."""
    return -(hash(tuple(tokens[: index + 1])) % 1000) / 8


def score_prompts(model):
    def start(chunks):
        scores = {
            chunk.sequence: [
                Sample(tokens[position + 1], logprob_of(tokens, position + 1)) for position in chunk.scored
            ]
            for chunk in chunks
            if (tokens := chunk.sequence.tokens)
        }
        outcome = plain_start(chunks)
        outcome.prompt_samples = lambda: scores
        return outcome

    plain_start, model.start = model.start, start
