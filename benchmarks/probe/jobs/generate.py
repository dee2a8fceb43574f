"""Generation with a pretrained GPT-2, for prompts from a loader."""
# mypy: disable-error-code="import-not-found, misc"

import torch
from stopwatch import STEPS, Stopwatch
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
watch = Stopwatch()
for prompts in torch.utils.data.DataLoader(torch.randint(1000, (STEPS, 16)), 2):
    watch.got_data()
    model.generate(prompts, attention_mask=torch.ones_like(prompts), min_new_tokens=4, max_new_tokens=4, pad_token_id=0)
    watch.stepped()
watch.show(model, batch_size=2, precision="fp32", workload="infer")
