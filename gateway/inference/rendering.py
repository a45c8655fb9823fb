from engine.errors import InvalidRequestError
from engine.messages import ModelInfo
from engine.text.tokenizer import Tokenizer
from gateway.inference.request import Conversation, InferenceRequest, Prompt


def render(request: InferenceRequest, tokenizer: Tokenizer, model: ModelInfo) -> list[list[int]]:
    """Each prompt as token ids that the model accepts. This can take a while: call it off the event loop."""
    rendered = []
    for prompt in request.prompts:
        try:
            rendered.append(_tokenize(prompt, tokenizer, model.max_model_len))
            model.check(rendered[-1], request.sampling)
        except InvalidRequestError as error:
            if error.param == "prompt" and isinstance(prompt, Conversation):
                error.param = "messages"
            raise
    return rendered


def _tokenize(prompt: Prompt, tokenizer: Tokenizer, limit: int) -> list[int]:
    if isinstance(prompt, Conversation):
        return tokenizer.encode_chat(prompt.messages, limit)
    return tokenizer.encode(prompt, limit) if isinstance(prompt, str) else prompt
