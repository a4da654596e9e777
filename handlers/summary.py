"""The one line that a worker logs for each request. The gateway reads it, and it never has a user's text."""

import logging
import time

from tsllm.errors import RequestError
from tsllm.protocols.http.errors import reason_of
from tsllm.protocols.http.reply import Reply

logger = logging.getLogger(__name__)


def log_request(request_id: str, arrived: float, reply: Reply | None, error: RequestError | None) -> None:
    seconds = time.monotonic() - arrived
    if error:
        logger.info(
            "Request %s failed with %d after %.3f s; reason=%s", request_id, error.status, seconds, reason_of(error)
        )
    elif reply and (generations := list(reply.generations)):
        prompt = sum(generation.num_prompt_tokens for generation in generations)
        output = sum(generation.num_output_tokens for generation in generations)
        first = generations[0]
        details = {
            "queue_seconds": first.scheduled_time and round(first.scheduled_time - arrived, 3),
            "first_token_seconds": first.first_token_time and round(first.first_token_time - arrived, 3),
            "cached_tokens": sum(generation.num_cached_tokens or 0 for generation in generations),
            "finish_reason": reply.finish_reason() or generations[-1].finish_reason,
            "reply_id": reply.id,
        }
        more = " ".join(f"{key}={value}" for key, value in details.items() if value is not None)
        summary = "Request %s: %d prompt tokens, %d generated in %.3f s, %.1f tokens/s; %s"
        logger.info(summary, request_id, prompt, output, seconds, output / seconds, more)
