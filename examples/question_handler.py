"""tsllm build MODEL --handler examples/question_handler.py"""

from tsllm.handlers import TextHandler


class QuestionHandler(TextHandler):
    def edit_prompt(self, prompt: str) -> str:
        return f"Question: {prompt.strip()}\nAnswer:"

    def edit_reply(self, reply: str) -> str:
        return reply.strip().partition("\n")[0]
