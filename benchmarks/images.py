"""SmolVLM-256M-Instruct: its tokens against `transformers`', and the time to ask about a leased image."""

import base64
import hashlib
import io
import json
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import click
import httpx
import torch
from PIL import ExifTags, Image, ImageOps

from benchmarks import servers
from benchmarks.first_tokens import Answer, timed
from benchmarks.timed_replies import STEADY
from harness.images import SMOL_VLM, Oracle, file_of, question, shapes
from saltgate.engine import LLM, SamplingParams
from saltgate.engine.models.families import locate_model

ORACLE_TOKENS = Path(__file__).with_name("images.json")
TARGET = 10

_QUESTION = "Which shapes and colours do you see?"
_REPLY_TOKENS = 16


class Case(NamedTuple):
    width: int
    height: int
    format: str
    mode: str = "RGB"
    orientation: int = 1
    is_animated: bool = False

    def file(self) -> bytes:
        image = shapes(self.width, self.height, seed=self.width)
        options: dict[str, Any] = {}
        if self.mode in ("RGBA", "LA"):
            image.putalpha(Image.linear_gradient("L").resize(image.size))
        if self.mode == "I;16":
            image = image.convert("L").convert("I").point(lambda value: value * 257)
        if self.orientation != 1:
            (exif := Image.Exif())[ExifTags.Base.Orientation] = self.orientation
            options["exif"] = exif
        if self.is_animated:
            options |= {"save_all": True, "append_images": [shapes(*image.size)]}
        return file_of(image.convert(self.mode), self.format, **options)


# Every image is scaled to 2,048 pixels, so its proportions decide its tiles. Most have five, to save time.
CASES = [
    Case(640, 480, "JPEG"),
    Case(1200, 280, "PNG"),
    Case(97, 411, "PNG", "RGBA"),
    Case(4000, 900, "JPEG", orientation=6),
    Case(64, 15, "GIF", "P"),
    Case(700, 3001, "WEBP"),
    Case(1023, 250, "JPEG", "CMYK"),
    Case(512, 128, "PNG", "I;16"),
    Case(333, 80, "GIF", is_animated=True),
    Case(900, 400, "WEBP", "RGBA"),
    Case(2048, 512, "JPEG", "L"),
    Case(120, 600, "PNG", "P"),
    Case(5000, 37, "PNG"),
    Case(300, 1300, "JPEG", orientation=3),
    Case(801, 199, "PNG", "LA"),
    Case(411, 100, "WEBP", is_animated=True),
    Case(3, 17, "PNG"),
    Case(1500, 350, "PNG", "1"),
    Case(375, 812, "WEBP", orientation=8),
    Case(224, 224, "PNG"),
]


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--threads", type=click.IntRange(1), default=None)
def tokens(threads: int | None) -> None:
    """Compares greedy replies in float32, and exits 1 if any differs. images.json keeps the oracle's."""
    folder = locate_model(SMOL_VLM).folder
    known = json.loads(ORACLE_TOKENS.read_text()) if ORACLE_TOKENS.exists() else {}
    llm = LLM(folder, dtype="float32", quantization="none", kv_cache_tokens=2048, threads=threads)
    oracle, equal = None, 0
    for case in CASES:
        seen = _as_a_viewer_shows(data := case.file())
        messages = [question(data, _QUESTION)]
        if (key := _digest([seen.size, _QUESTION, _REPLY_TOKENS], seen.tobytes())) not in known:
            oracle = oracle or Oracle(folder)
            torch.set_num_threads(threads or torch.get_num_threads())
            prompt, reply = oracle.greedy(messages, [seen], _REPLY_TOKENS)
            known[key] = [_digest(prompt), reply]
            lines = (f"{json.dumps(name)}: {json.dumps(one)}" for name, one in known.items())
            ORACLE_TOKENS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        ours = llm.chat(messages, SamplingParams(temperature=0, max_tokens=_REPLY_TOKENS))
        equal += (is_equal := [_digest(ours.prompt_token_ids), ours.choices[0].token_ids] == known[key])
        name = f"{case.width}x{case.height} {case.format} {case.mode}"
        verdict = "equal" if is_equal else "DIFFERS"
        print(f"{name:22} {len(ours.prompt_token_ids):5} tokens  {verdict}  {ours.text!r}", flush=True)
    print(f"{equal} of {len(CASES)} are equal")
    raise SystemExit(equal < len(CASES))


def _as_a_viewer_shows(data: bytes) -> Image.Image:
    """The oracle's input, made without the engine's decoding."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    if image.mode == "I;16":
        image = Image.frombytes("L", image.size, image.tobytes()[1::2])
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def _digest(value: object, data: bytes = b"") -> str:
    return hashlib.sha256(json.dumps(value).encode() + data).hexdigest()[:16]


@main.command()
@click.option("--rounds", type=click.IntRange(1, 20), default=3, show_default=True)
def lease(rounds: int) -> None:
    """Times two questions about a photo through the gateway. Exits 1 below 10 times sooner."""
    times: dict[str, list[float]] = defaultdict(list)
    with (
        tempfile.TemporaryDirectory() as scratch,
        servers.saltgate(Path(scratch), "--model", SMOL_VLM, "--kv-cache-tokens", "8192") as server,
        httpx.Client(timeout=900, trust_env=False) as client,
    ):
        tenant, other = (server.new_tenant()[1] for _ in range(2))
        for number in range(rounds):
            # Only a square one has as many tokens as the starter price wants for a lease.
            photo = file_of(shapes(1600, 1600, seed=number), "JPEG")
            first = _ask(client, tenant, photo, _QUESTION)
            second = _ask(client, tenant, photo, "Is any of them round?")
            if (first.read, second.read, second.written) != (0, first.written, 0) or not first.written:
                raise SystemExit(f"the first was billed as {first}, and the second as {second}")
            times["first question"].append(first.seconds)
            times["second question"].append(second.seconds)
        pauses: list[float] = []
        stream = threading.Thread(target=_note_pauses, args=(client, tenant, pauses))
        stream.start()
        theirs = _ask(client, other, photo, _QUESTION)
        stream.join()
    for name, own in times.items():
        print(f"{name:16} {statistics.median(own):7.3f} s ({min(own):.3f} to {max(own):.3f})")
    ratio = statistics.median(times["first question"]) / statistics.median(times["second question"])
    print(f"The second reads {second.read} tokens, and its first token comes {ratio:.0f} times sooner")
    print(f"Another tenant reads {theirs.read} and reuses {theirs.reused}, and waits {theirs.seconds:.1f} s")
    print(f"A stream of {sum(pauses):.0f} s beside that pauses for {1000 * max(pauses):.0f} ms at most")
    raise SystemExit(ratio < TARGET or theirs.read + theirs.reused > 0)


def _ask(client: httpx.Client, endpoint: servers.Endpoint, photo: bytes, text: str) -> Answer:
    """It asks for one token, and so the time includes settling."""
    url = f"data:image/jpeg;base64,{base64.b64encode(photo).decode()}"
    image = {"type": "image_url", "image_url": {"url": url}, "cache_control": {"type": "ephemeral"}}
    body = {
        "model": SMOL_VLM,
        "messages": [{"role": "user", "content": [image, {"type": "text", "text": text}]}],
        "prompt_cache_options": {"mode": "explicit"},
        "max_tokens": 1,
    }
    return timed(client, endpoint, "/v1/chat/completions", body)


def _note_pauses(client: httpx.Client, endpoint: servers.Endpoint, pauses: list[float]) -> None:
    body = {"model": SMOL_VLM, "prompt": [1000], "stream": True, "max_tokens": 3000, **STEADY}
    headers = {"authorization": f"Bearer {endpoint.key}"}
    with client.stream("POST", f"{endpoint.url}/v1/completions", json=body, headers=headers) as response:
        arrivals = [time.perf_counter() for line in response.raise_for_status().iter_lines() if line]
    pauses += [later - earlier for earlier, later in pairwise(arrivals)]


if __name__ == "__main__":
    main()
