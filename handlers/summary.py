"""What a worker says about a request that has ended. It never has a user's text."""

import logging
import time

from tsllm.engine.generation import Generation
from tsllm.handlers.exchange import Exchange
from tsllm.protocols.http.errors import reason_of
from tsllm.protocols.http.reply import Reply
from tsllm.protocols.worker_events import RequestFinished

logger = logging.getLogger(__name__)


def summarize(exchange: Exchange, request_id: str, model: str, *, hung_up: bool = False) -> RequestFinished:
    """`model` is the name to give if the reply has none. A request that failed has the tokens that it had used."""
    reply, error, arrived = exchange.reply, exchange.failure, exchange.arrived
    generations = list(reply.generations if reply else exchange.scope.generations)
    prompts = [each for each in generations if each.counts_prompt]  # a prompt with several choices counts once
    first = generations[0] if generations else None
    has_run = not (error or hung_up)  # or else only some of its prompts may have been computed
    return RequestFinished(
        request_id,
        exchange.scope.client,
        (reply and reply.model) or model,
        time.monotonic() - arrived,
        prompt_tokens=sum(each.num_prompt_tokens for each in prompts if has_run or each.scheduled_time),
        output_tokens=sum(each.num_output_tokens for each in generations),
        cached_tokens=sum(each.num_cached_tokens or 0 for each in prompts),
        queue_seconds=_since(arrived, first.scheduled_time) if first else None,
        first_token_seconds=_since(arrived, first.first_token_time) if first else None,
        finish_reason="abort" if hung_up else _finish_reason(reply, generations),
        reply_id=reply.id if reply else None,
        error=reason_of(error) if error else None,
    )


def log_request(exchange: Exchange, summary: RequestFinished) -> None:
    """The line for stock TorchServe's log."""
    request_id, seconds = summary.request_id, summary.seconds
    if error := exchange.failure:
        logger.info(
            "Request %s failed with %d after %.3f s; reason=%s", request_id, error.status, seconds, summary.error
        )
    elif exchange.reply and exchange.reply.generations:
        keys = ("queue_seconds", "first_token_seconds", "cached_tokens", "finish_reason", "reply_id")
        more = " ".join(f"{key}={value}" for key in keys if (value := getattr(summary, key)) is not None)
        line, output = "Request %s: %d prompt tokens, %d generated in %.3f s, %.1f tokens/s; %s", summary.output_tokens
        logger.info(line, request_id, summary.prompt_tokens, output, seconds, output / seconds, more)


def _finish_reason(reply: Reply | None, generations: list[Generation]) -> str | None:
    return ((reply and reply.finish_reason()) or generations[-1].finish_reason) if generations else None


def _since(start: float, moment: float | None) -> float | None:
    return round(moment - start, 3) if moment else None
