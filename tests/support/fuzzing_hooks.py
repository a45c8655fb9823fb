"""For Schemathesis. Left alone, nearly all its requests for inference would end at their first field."""

import os
import random

import schemathesis

MODEL = os.environ["FUZZED_MODEL"]
MESSAGES = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
CONVERSE = {"messages": [{"role": "user", "content": [{"text": "Hi"}]}], "inferenceConfig": {"maxTokens": 4}}
SOUND_BODIES = {
    "/v1/chat": MESSAGES,
    "/v1/messages": MESSAGES,
    "/v1/completions": {"model": MODEL, "prompt": "Hi"},
    "/v1/responses": {"model": MODEL, "input": "Hi", "max_output_tokens": 4},
    "/model/{model}/converse": CONVERSE,
    "/model/{model}/invoke": MESSAGES,
    "/model/{model}/count-tokens": {},
}


@schemathesis.hook
def before_call(_context, case, _options):
    """Most become a sound request with a few of the fields that were made up."""
    chance = random.Random(ascii([case.path, case.body, case.path_parameters]))
    sound = next((body for path, body in SOUND_BODIES.items() if case.path.startswith(path)), None)
    if sound is not None and isinstance(case.body, dict) and chance.random() < 0.85:
        case.body = sound | dict(
            chance.sample(list(case.body.items()), min(len(case.body), chance.randint(1, 3)))
        )
        case.body["model"] = MODEL
        if case.path_parameters:
            case.path_parameters["model"] = MODEL
