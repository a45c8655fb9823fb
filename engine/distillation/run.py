"""A distillation from start to end, within its time: replies, then the vocabulary, then training."""

import gc
import hashlib
from collections.abc import Sequence
from pathlib import Path
from random import Random

import msgspec
import torch

from saltgate.engine.config import EngineConfig
from saltgate.engine.distillation.acceptance import Acceptance, acceptance_of
from saltgate.engine.distillation.batches import shuffled_groups
from saltgate.engine.distillation.budget import Budget, Report
from saltgate.engine.distillation.export import head_config, head_tensors
from saltgate.engine.distillation.head import Head, feature_layers
from saltgate.engine.distillation.prompts import Conversation, Prompts
from saltgate.engine.distillation.replies import Reply, packed, unpacked
from saltgate.engine.distillation.teacher import Teacher, shared_beginning
from saltgate.engine.distillation.trainer import Trainer
from saltgate.engine.distillation.vocabulary import (
    DRAFT_TOKENS,
    Vocabulary,
    informed_embeddings,
    token_frequencies,
)
from saltgate.engine.distillation.workspace import RunRecord, Workspace, opened
from saltgate.engine.errors import ModelError
from saltgate.engine.fit.check import check_fit
from saltgate.engine.loading.source import ModelSource
from saltgate.engine.models.families import locate_model, read_plan
from saltgate.engine.text.tokenizer import Tokenizer

# The shares of the time by which each stage ends. What one leaves, the next gets.
_REPLIES_END, _VOCABULARY_END, _TRAINING_END = 0.56, 0.62, 0.99
_MOST_EPOCHS = 12
_MOST_LONE_TOKENS = 16384
_BATCH_TOKENS = {"cpu": 768, "cuda": 4096}
_FILE_BYTES = 64 * 2**20
_SAVES = 30  # in the course of the training


class Distilled(msgspec.Struct, frozen=True):
    replies: int
    tokens: int
    training_steps: int
    seconds: float
    held_out: Acceptance


def distill(
    config: EngineConfig,
    conversations: Sequence[Conversation],
    held_out: Sequence[Conversation],
    folder: Path,
    *,
    seconds: float,
    most_bytes: int,
    report: Report,
) -> Distilled:
    """Writes a head to `folder`, or goes on with the one that is unfinished there. Raises `ModelError`.

    `seconds` is for all runs on that head together, and `most_bytes` for the replies' states on disk.
    """
    checkpoint = locate_model(config.model, weights=False)
    plan = read_plan(checkpoint)
    if len(plan.layers) < 2:
        raise ModelError("a head reads three hidden states, and a model of one layer has only two")
    model = str(Path(config.model).resolve()) if Path(config.model).exists() else config.model
    digest = hashlib.sha256(msgspec.json.encode([conversations, held_out])).hexdigest()
    with opened(folder, RunRecord(model, digest)) as workspace:
        prompts = Prompts.of(conversations, held_out, Tokenizer(checkpoint), plan.positions)
        cache_tokens = (prompts.slots + 1) * prompts.context
        check_fit(
            msgspec.structs.replace(config, max_model_len=prompts.context, kv_cache_tokens=cache_tokens)
        )
        source = ModelSource(config)
        budget = Budget(workspace, seconds, report)
        if "vocabulary" not in workspace:
            _consult_model(source, prompts, workspace, budget, most_bytes)
            gc.collect()  # so that the model's memory is free for the training
        vocabulary, replies = Vocabulary(**workspace.read("vocabulary")), _replies_in(workspace)
        trainer = _train(source, vocabulary, replies, workspace, budget)
        acceptance = acceptance_of(trainer.head, vocabulary, unpacked(workspace.read("held-out")))
        architectures = checkpoint.read_json("config.json").get("architectures") or []
        settings = head_config(trainer.head, vocabulary, plan, model, architectures)
        workspace.finish(settings, head_tensors(trainer.head, vocabulary))
    tokens = sum(one.length for one in replies)
    return Distilled(len(replies), tokens, int(trainer.steps), budget.spent, acceptance)


def _consult_model(
    source: ModelSource, prompts: Prompts, workspace: Workspace, budget: Budget, most_bytes: int
) -> None:
    """Saves all that the training needs of the model."""
    teacher = Teacher(source, feature_layers(len(source.plan.layers)), prompts.slots, prompts.context)
    if "held-out" not in workspace:
        _write_held_out(teacher, prompts, workspace, budget)
    _write_replies(teacher, prompts, workspace, budget, most_bytes)
    if not (replies := _replies_in(workspace)):
        workspace.remove("held-out")  # those were cut short too, and a run with more time must not use them
        raise ModelError(
            "the model wrote no reply of two tokens or more; give it more time, or other prompts"
        )
    frequencies = token_frequencies(replies, source.vocab_size)
    ranked, states = frequencies.argsort(descending=True), []
    for batch in teacher.lone_states(ranked[:_MOST_LONE_TOKENS].tolist()):
        final, _, middle, _ = batch.chunk(4, dim=1)
        states.append(torch.cat([final, middle], dim=1))
        if budget.note("Reading the vocabulary", f"{sum(map(len, states)):,} tokens") > _VOCABULARY_END:
            break
    torch.set_num_threads(source.placement.threads)
    lone_states = torch.cat(states)
    embeddings = informed_embeddings(teacher.embeddings(), ranked[: len(lone_states)], lone_states)
    tokens = ranked[:DRAFT_TOKENS].sort().values
    vocabulary = Vocabulary(embeddings, tokens, teacher.output_rows(tokens), frequencies[tokens])
    workspace.write("vocabulary", vocabulary._asdict())
    budget.save()


def _write_held_out(teacher: Teacher, prompts: Prompts, workspace: Workspace, budget: Budget) -> None:
    def goes_on(running: int) -> bool:
        return budget.note("Replying to held-out prompts", f"{running} under way") < _REPLIES_END / 3

    replies = teacher.replies(prompts.held_out_requests(), shared_beginning(prompts.held_out), goes_on)
    workspace.write("held-out", packed(list(replies)))
    budget.save()


def _write_replies(
    teacher: Teacher, prompts: Prompts, workspace: Workspace, budget: Budget, most_bytes: int
) -> None:
    saved = _replies_in(workspace)
    tokens, stored = sum(one.length for one in saved), sum(map(_bytes_of, saved))
    most_bytes = min(most_bytes, (stored + workspace.free_bytes) // 2)
    pending: list[Reply] = []

    def goes_on(written: int) -> bool:
        nonlocal tokens
        tokens += written
        return budget.note("Writing replies", f"{tokens:,} tokens") < _REPLIES_END and stored < most_bytes

    def save() -> None:
        workspace.write(f"replies-{workspace.record.reply_files}", packed(pending))
        workspace.record.reply_files += 1
        budget.save()
        pending.clear()

    requests = prompts.requests(skipping=len(saved))
    for reply in teacher.replies(requests, shared_beginning(prompts.training), goes_on):
        if reply.length > 1 and stored < most_bytes:
            pending.append(reply)
            stored += _bytes_of(reply)
        if sum(map(_bytes_of, pending)) > _FILE_BYTES:
            save()
    if pending:
        save()


def _train(
    source: ModelSource, vocabulary: Vocabulary, replies: list[Reply], workspace: Workspace, budget: Budget
) -> Trainer:
    device, record = source.placement.device, workspace.record
    torch.set_num_threads(source.placement.threads)
    trainer = Trainer(Head(vocabulary, replies), vocabulary, source.plan.logit_cap).to(device)
    if "trainer" in workspace:
        trainer.load_state_dict(workspace.read("trainer"))
    record.training_began = began = record.training_began or budget.spent
    allowed = max(budget.seconds * _TRAINING_END - began, 1e-9)
    batch_tokens = _BATCH_TOKENS[device.type]
    most_steps = _MOST_EPOCHS * sum(one.length for one in replies) / batch_tokens
    agreement, saves = None, 0
    for group in shuffled_groups(replies, batch_tokens, Random()):
        if (progress := max((budget.spent - began) / allowed, int(trainer.steps) / most_steps)) >= 1:
            break
        latest = trainer.step(group, progress)
        agreement = latest if agreement is None else 0.9 * agreement + 0.1 * latest
        if progress * _SAVES >= saves:
            saves = int(progress * _SAVES) + 1
            workspace.write("trainer", trainer.state_dict())
            budget.save()
        budget.note("Training", f"step {int(trainer.steps):,}, {agreement:.0%} of first drafts right")
    if not trainer.steps:
        raise ModelError(
            "no time was left for training; run it again with more minutes, and it goes on from here"
        )
    return trainer


def _replies_in(workspace: Workspace) -> list[Reply]:
    files = range(workspace.record.reply_files)
    return [reply for number in files for reply in unpacked(workspace.read(f"replies-{number}"))]


def _bytes_of(reply: Reply) -> int:
    return reply.features.nbytes + reply.states.nbytes
