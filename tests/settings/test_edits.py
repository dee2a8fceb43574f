"""Changes in each program's dialect. Each expected line is one that the program's own parser accepts."""

import pytest

from gputop.settings.sources import SavedConfig
from tests.settings.jobs import QLORA, edits, read

CLM = "python run_clm.py --do_train"
TUNE = "model:\n  _component_: torchtune.models.llama3.qlora_llama3_8b\nbatch_size: 2\n"
FILES = {
    "q.yml": QLORA,
    "eager.yml": "eager_attention: true\nactivation_offloading: true\ngradient_checkpointing: true\n",
    "lf.yaml": "do_train: true\nquantization_bit: 4\n",
    "tune.yaml": TUNE,
    "args.json": '{"do_train": true}',
    "nested.yaml": "data:\n  batch_size: &size 4\n",
    "timm.py": "p.add_argument('--amp', action='store_true'); p.add_argument('--amp-dtype', default='float16')",
    "code.py": "SFTConfig(\ngradient_checkpointing=True)",
    "ds.json": '{"train_micro_batch_size_per_gpu": 2,\n"gradient_accumulation_steps": "auto"}',
    "global.json": '{"train_batch_size": 16, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 8}',
}
LARGER = {"batch_size": 4, "accumulation_steps": 4}
BF16, UNQUANTIZED, NO_CHECKPOINTS = {"precision": "bf16"}, {"quantization": "none"}, {"gradient_checkpointing": False}


@pytest.mark.parametrize(
    ("command", "changes", "expected"),
    [
        ("axolotl train q.yml", LARGER, ["q.yml:5: micro_batch_size: 4", "q.yml:6: gradient_accumulation_steps: 4"]),
        ("axolotl train q.yml", UNQUANTIZED, ["q.yml:2: load_in_4bit: false", "q.yml:3: adapter: lora"]),
        ("axolotl train q.yml", {"attention": "flash"}, ["q.yml:9: flash_attention: true"]),
        (
            "axolotl train eager.yml",
            {"attention": "sdpa"},
            ["eager.yml:1: eager_attention: false", "eager.yml: sdp_attention: true"],
        ),
        ("axolotl train eager.yml", NO_CHECKPOINTS, None),
        ("llamafactory-cli train lf.yaml", NO_CHECKPOINTS, ["lf.yaml: disable_gradient_checkpointing: true"]),
        ("llamafactory-cli train lf.yaml", UNQUANTIZED, ["lf.yaml:2: quantization_bit: null"]),
        ("tune run lora --config tune.yaml", {"batch_size": 4}, ["batch_size=4"]),
        ("tune run lora --config tune.yaml", UNQUANTIZED, ["model._component_=torchtune.models.llama3.lora_llama3_8b"]),
        (CLM, {"workers": 4, "precision": "tf32"}, ["--dataloader_num_workers 4", "--tf32 true"]),
        (f"{CLM} --fp16", BF16, ["--fp16 false", "--bf16 true"]),
        (f"{CLM} --gradient_checkpointing", NO_CHECKPOINTS, ["--gradient_checkpointing false"]),
        ("python run_clm.py args.json", BF16, ['args.json: "bf16": true']),
        ("python sft.py --use_peft --load_in_4bit", UNQUANTIZED, ["--load_in_4bit false", "--dtype bfloat16"]),
        ("python train_dreambooth.py --gradient_checkpointing", NO_CHECKPOINTS, ["remove --gradient_checkpointing"]),
        ("python train_dreambooth.py --mixed_precision=no", BF16, ["--mixed_precision=bf16"]),
        ("accelerate launch --mixed_precision fp16 t.py", BF16, ["accelerate launch: --mixed_precision bf16"]),
        ("python t.py +trainer.precision=32", BF16, ["+trainer.precision=bf16-mixed"]),
        ("python t.py trainer.precision=32", {"accumulation_steps": 2}, ["++trainer.accumulate_grad_batches=2"]),
        ("python t.py --dtype float32", BF16, ["--dtype bfloat16"]),
        ("python t.py --config nested.yaml", {"batch_size": 8}, ["nested.yaml:2:   batch_size: &size 8"]),
        ("python timm.py", BF16, ["--amp", "--amp-dtype bfloat16"]),
        ("python code.py", NO_CHECKPOINTS, ["code.py:2: gradient_checkpointing=False"]),
        ("python train.py -b 32", {"batch_size": 64}, ["-b 64"]),
        ("python train.py -b 32", LARGER, None),
        ("python pretrain_gpt.py --micro-batch-size 2 --global-batch-size 64", LARGER, ["--micro-batch-size 4"]),
        (
            f"{CLM} --deepspeed ds.json --per_device_train_batch_size 2",
            LARGER,
            [
                "--per_device_train_batch_size 4",
                'ds.json:1: "train_micro_batch_size_per_gpu": 4',
                "--gradient_accumulation_steps 4",
            ],
        ),
        ("python t.py --deepspeed global.json", {"batch_size": 4}, None),
    ],
)
def test_a_change_is_written_in_the_jobs_own_dialect_or_not_at_all(command, changes, expected):
    assert edits(read(command, FILES), **changes) == expected


def test_a_value_in_hydras_saved_config_is_changed_by_an_override():
    saved = SavedConfig("Hydra", ".hydra/config.yaml", "data:\n  num_workers: 0\n")
    assert edits(read("python t.py", saved_configs=[saved]), workers=4) == ["data.num_workers=4"]


def test_older_trl_is_given_its_own_name_for_the_dtype():
    record = read("trl sft --load_in_4bit", versions={"trl": (0, 20)})
    assert edits(record, **UNQUANTIZED) == ["--load_in_4bit false", "--torch_dtype bfloat16"]
