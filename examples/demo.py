"""Merge the example adapter, verify the result, and show an answer before and after."""

import shlex
import subprocess
import sys

import torch
import transformers

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTER, OUTPUT = "examples/alert-parser", "demo-output"
ALERT = "The payments service in Lisbon has been timing out for 12 minutes."


def adapterctl(*arguments):
    print(f"\n$ adapterctl {shlex.join(arguments)}", flush=True)
    if code := subprocess.call([sys.executable, "-m", "adapterctl", *arguments]):
        sys.exit(code)


def answer(source):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    chat = [{"role": "user", "content": ALERT}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=40, do_sample=False)
    text = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    return " ".join(text.split())


if __name__ == "__main__":
    transformers.utils.logging.set_verbosity_error()
    transformers.utils.logging.disable_progress_bar()
    adapterctl("merge", ADAPTER, "-o", OUTPUT, "--force")
    adapterctl("verify", OUTPUT)
    print(f"\nPrompt: {ALERT}\nBefore: {answer(BASE)}\nAfter:  {answer(OUTPUT)}")
