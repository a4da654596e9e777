"""Answers batch lines with one engine, through the server's own request readers and reply writers."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tsllm.api.llm import LLM
from tsllm.batch import lines
from tsllm.batch.lines import BadLineError, Line, Request, Result
from tsllm.batch.model_source import ModelSource
from tsllm.engine.generation import Generation
from tsllm.errors import ModelError, RequestError, TsllmError
from tsllm.protocols.hooks import Hooks, log_failure
from tsllm.protocols.http.body import Call, check_body_size
from tsllm.protocols.http.reply import Reply
from tsllm.protocols.predict.pooling import service_for
from tsllm.protocols.served import Served


@dataclass(eq=False)
class _OpenLine:
    line: Line
    request: Request
    reply: Reply
    num_unfinished: int


class BatchRunner:
    """One thread prepares the requests and steps the engine in turn, so the engine never competes for a core."""

    def __init__(self, source: ModelSource) -> None:
        source.check_handler()
        self._llm = LLM(source.model, revision=source.revision, **source.settings)
        model, settings = self._llm.model, self._llm.settings
        if not model.chat_format:
            self.close()
            raise ModelError(f"{source.model} has no tokenizer files, which a batch job needs.")
        name = settings.served_model_name or source.name()
        self._service = service_for(Served(model, settings, name, "1.0", Hooks()))
        self._engine = model.engine
        self._engine.scheduler.take_full_steps()
        self._max_waiting = settings.max_num_seqs  # enough to fill every slot, should all be freed in one step
        self._open: dict[Generation, _OpenLine] = {}

    @property
    def busy(self) -> bool:
        return bool(self._open)

    def close(self) -> None:
        self._llm.close()

    def run(self, source: Iterable[Line | None]) -> Iterator[Result]:
        """A result for each line, as each ends. Lines are taken only as the engine has room for them.

        A source that has no line just now gives None, and is asked again after the next step. A failure of the engine
        is raised and is no line's result, so that a later run tries those lines again.
        """
        for line in source:
            if line and (result := self._start(line)):
                yield result
            if line is None and self.busy:
                yield from self._step()
            while len(self._engine.scheduler.waiting) >= self._max_waiting:
                yield from self._step()
        while self.busy:
            yield from self._step()

    def _start(self, line: Line) -> Result | None:
        """Returns the result of a line that needs no step."""
        try:
            request = lines.read_request(line.data)
        except BadLineError as error:
            return lines.bad_line(line, error)
        try:
            check_body_size(line.data, self._service.card["max_body_bytes"])
            reply = self._service.open(Call({"body": request.body}, request.route, "application/json"))
            if reply.streams:
                raise RequestError("A batch job writes whole replies. Leave out stream.", "stream")
        except Exception as error:
            return lines.refusal(line, request, _as_request_error(error))
        # Only the reply is needed from here on, and a body with images is large.
        opened = _OpenLine(line._replace(data=b""), request._replace(body={}), reply, len(reply.choices))
        for generation in (generations := reply.generations):
            generation.request = generations[0].request
            self._open[generation] = opened
            self._engine.add(generation)
        return None if generations else self._finish(opened)

    def _step(self) -> Iterator[Result]:
        for generation in self._engine.step():
            if generation.finish_reason and (opened := self._open.pop(generation, None)):
                if generation.error and generation.error.code == "out_of_memory":
                    raise TsllmError(f"{generation.error} Free some, and run the job again.")
                opened.num_unfinished -= 1
                if generation.error or not opened.num_unfinished:
                    yield self._finish(opened, generation.error)

    def _finish(self, opened: _OpenLine, error: RequestError | None = None) -> Result:
        generations = opened.reply.generations
        if error:
            for generation in generations:
                self._open.pop(generation, None)
                self._engine.abort(generation)
            return lines.refusal(opened.line, opened.request, error)
        try:
            body = opened.reply.drain()
            while not opened.reply.done:
                body += opened.reply.drain()
        except Exception as failure:
            return lines.refusal(opened.line, opened.request, _as_request_error(failure))
        prompt_tokens = sum(each.num_prompt_tokens for each in generations if each.counts_prompt)
        output_tokens = sum(each.num_output_tokens for each in generations)
        return lines.success(opened.line, opened.request, body, prompt_tokens, output_tokens)


def _as_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    log_failure("A request", error)
    return RequestError(f"The request failed with {type(error).__name__}: {error}", status=500)
