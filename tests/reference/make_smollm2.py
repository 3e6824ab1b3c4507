"""Write smollm2.json: greedy replies of the real SmolLM2-135M-Instruct, in float32."""

import torch
from common import HERE, chat, write_cases
from transformers import AutoModelForCausalLM, AutoTokenizer

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOKENS = 48
CHATS = [
    chat("What is the capital of France?"),
    chat("Why does bread rise?", system="You are a baker. Answer in one sentence."),
    chat("My cat is called Biscuit.", "That's a lovely name!", "What is my cat called?"),
    chat("Write a Python function that reverses a string."),
    chat("Fix this:\n\n```c\nint main() {\n\treturn 0\n}\n```"),
    chat("Réponds en français : où se trouve la tour Eiffel ?"),
    chat("你好！请介绍一下北京。"),
    chat("Repeat these emoji: 🎉🐙🚀"),
    chat("What's 12 + 30?", "42.", "  And 1250 - 250?  ", system="You're good at sums."),
]


@torch.inference_mode()
def reply(model, tokenizer, messages):
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    ids, margins, cache, pending = [], [], None, prompt
    while len(ids) < MAX_TOKENS and tokenizer.eos_token_id not in ids:
        output = model(torch.tensor([pending]), past_key_values=cache, use_cache=True)
        best = output.logits[0, -1].topk(2)
        ids.append(int(best.indices[0]))
        margins.append(round(float(best.values[0] - best.values[1]), 4))
        cache, pending = output.past_key_values, ids[-1:]
    return {
        "messages": messages,
        "prompt_ids": prompt,
        "greedy_ids": ids,
        "text": tokenizer.decode(ids, skip_special_tokens=True),
        "margins": margins,
    }


def main():
    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)
    model = AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)
    write_cases(HERE / "smollm2.json", [reply(model, tokenizer, messages) for messages in CHATS])


if __name__ == "__main__":
    main()
