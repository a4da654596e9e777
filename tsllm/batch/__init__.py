"""`tsllm batch`: answers a file of requests without a server, in this process or on Ray Data."""

from tsllm.batch.actor import BatchActor

__all__ = ["BatchActor"]
