"""A clock by which drafting pays or not, whatever the host is doing."""

from tsllm.engine.stats import Stats


class Clock:
    """Time as a host would take it on which a step costs 1, a pass of the draft 0.1, and each further row little."""

    def __init__(self, llm, row_cost=0.05):
        engine, self.now, self.row_cost = llm.model.engine, 0.0, row_cost
        engine.stats = self.stats = Stats()
        self.charge(engine.runner, 1)
        if engine.drafter:
            engine.drafter.clock = lambda: self.now
        if runner := getattr(engine.drafter, "runner", None):
            self.charge(runner, 0.1)

    def charge(self, runner, cost):
        run = runner.run

        def timed(spans, *hidden_states):
            if not hidden_states or spans[0].num_logits:  # a prediction head's keys count as part of the model's step
                self.now += cost * (1 + self.row_cost * (sum(len(span.tokens) for span in spans) - 1))
            return run(spans, *hidden_states)

        runner.run = timed
