"""What is read of each program. The expected values are those that the program's own parser gives."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gputop.settings.resolve import read_settings, settings_in
from gputop.settings.sources import Invocation, SavedConfig
from tests.settings.jobs import QLORA, read, values

MAIN = "batch_size accumulation_steps workers precision"
CLM = "python run_clm.py --do_train"
_ = None


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("python train.py /data --model resnet50 -b 32 -j 8 --amp", (32, _, 8, "fp16")),
        ("python train.py --amp /data -b256 --amp-dtype bfloat16", (256, _, _, "bf16")),
        ("python train.py --amp-dtype bfloat16 --eval-batch-size 9 --fp16_opt_level O1", (_, _, _, _)),
        (
            "python t.py ++data.batch_size=32 +trainer.accumulate_grad_batches=4 trainer.precision=32",
            (32, 4, _, "fp32"),
        ),
        ("python t.py -m data.batch_size=16,32 teacher.batch_size=512 data.dtype=float32", (_, _, _, _)),
        ("python main.py fit --data.batch_size 64 --trainer.precision=16-mixed", (64, _, _, "fp16")),
        ("python train.py --opts DATA.BATCH_SIZE 64 TEST.BATCH_SIZE 8", (64, _, _, _)),
        ("python train.py --batch_size 128 --micro_batch_size 4", (_, _, _, _)),
        ("python train.py --bs 8 --bs 16 --bf16 False --fp16 False", (16, _, _, "fp32")),
        ("python train_text_to_image.py --train_batch_size=4 --mixed_precision=no --allow_tf32", (4, 1, 0, "tf32")),
        ("python flux_train_network.py --mixed_precision bf16 --fp8_base --save_precision fp16", (1, 1, _, "bf16")),
        ("accelerate launch --mixed_precision bf16 train_network.py", (1, 1, _, "fp32")),
        ("python pretrain_gpt.py --micro-batch-size 4 --global-batch-size 512 --bf16", (4, _, 2, "bf16")),
        ("python -m verl.trainer.main_ppo data.train_batch_size=1024", (_, _, _, _)),
        ("python /bin/yolo train model=yolo11n.pt batch=-1 workers=8", (_, _, 8, _)),
        ("python sft.py --per_device_train_batch_size 2 --torch_dtype float32 --fp16", (2, _, _, "fp16")),
        ("python sft.py --per_device_train_batch_size 2 --tf32 True", (2, _, _, _)),
        (f"{CLM} --per_device_eval_batch_size 64", (8, 1, 0, "fp32")),
        (f"{CLM} --per_device_train_batch 3 --gradient_accumulation 2", (3, 2, 0, "fp32")),
        (f"{CLM} --auto_find_batch_size --torch_dtype bfloat16", (_, 1, 0, "bf16")),
        ("python run_clm.py --do_eval", (_, _, 0, "fp32")),
        ("python run_clm.py missing.json", (_, _, _, _)),
        ("accelerate launch --mixed_precision bf16 --gradient_accumulation_steps 4 t.py --bs 1", (1, _, _, "bf16")),
        ("accelerate launch run_clm.py --do_train", (8, 1, 0, _)),
        ("torchrun --nproc-per-node 8 -m train --batch-size 4", (4, _, _, _)),
        ("python /bin/uvicorn app:app --workers 4", (_, _, _, _)),
        ("python t.py --prompt 'say --batch-size 4'", (_, _, _, _)),
    ],
)
def test_a_command_line_gives_what_it_states_and_known_defaults(command, expected):
    assert values(settings_in(command), MAIN) == expected


@pytest.mark.parametrize(
    ("command", "is_global"),
    [("yolo train batch=16", True), ("python t.py --local_batch_size 8", False), ("python t.py --bs 8", None)],
)
def test_a_batch_is_global_or_for_one_device_only_where_that_is_known(command, is_global):
    assert settings_in(command).value("batch_is_global") is is_global


@pytest.mark.parametrize(
    "text",
    [
        QLORA,
        QLORA.replace("\n", "  # a comment\r\n"),
        QLORA.replace(": ", ":\t").replace("true", "Yes"),
        QLORA.replace("size: 1", 'size: &size "1"') + "eval_batch_size: *size\ncustom: !tag {a: 1}\n",
    ],
)
def test_a_config_gives_each_setting_with_its_line(text):
    record = read("python -m axolotl.cli.train qlora.yml", {"qlora.yml": text})
    assert values(record, MAIN) == (1, 16, None, "bf16")
    assert values(record, "quantization adapter gradient_checkpointing attention") == ("4bit", "qlora", True, None)
    assert record.get("batch_size").source == "qlora.yml:5"


@pytest.mark.parametrize(
    ("name", "text", "line"),
    [
        ("c.json", '{\n\t"eval": {"batch_size": 9},\n\t"train": {"batch_size":4}\n}', 3),
        ("c.toml", "[eval]\nbatch_size = 9\n[training]\nbatch_size = 4\n", 4),
        ("c.py", "lr = 3e-4\nbatch_size = 2 * 2\n", 2),
        ("c.yaml", "base: &base\n  batch_size: 4\ndata:\n  <<: *base\n", 2),
        ("c.yaml", "size: 4\ndata:\n  batch_size: ${size}\n", 3),
    ],
)
def test_each_format_of_config_is_read(name, text, line):
    assert read(f"python t.py --config {name}", {name: text}).get("batch_size")[1:] == (4, f"{name}:{line}")


def test_the_command_line_overrules_a_config_except_where_lightning_reads_the_config_later():
    files = {"c.yaml": "data:\n  batch_size: 48\n"}
    assert read("python t.py --data.batch_size 5 --config c.yaml", files).value("batch_size") == 5
    lightning = "python t.py fit --trainer.max_epochs 1 --data.batch_size 5 --config c.yaml"
    assert read(lightning, files).value("batch_size") == 48
    assert read(lightning).value("batch_size") is None


@pytest.mark.parametrize(
    ("versions", "expected"), [({"trl": (1, 0)}, ("bf16", True)), ({"trl": (0, 20)}, ("bf16", _)), ({}, (_, _))]
)
def test_trls_defaults_depend_on_its_version(versions, expected):
    assert values(read("trl sft", versions=versions), "precision gradient_checkpointing") == expected


@pytest.mark.parametrize(("version", "precision"), [((4, 57), "fp32"), ((5, 0), "bf16"), ((), None)])
def test_transformers_5_computes_in_the_checkpoints_dtype(version, precision):
    model = {"read_model_config": {"m": '{"dtype": "bfloat16"}'}.get, "versions": {"transformers": version}}
    assert read(f"{CLM} --model_name_or_path m", **model).value("precision") == precision


def test_a_quantized_checkpoint_is_not_called_unquantized():
    assert read("trl sft --model_name_or_path a/b").value("quantization") == "none"
    assert read("trl sft --model_name_or_path a/b-bnb-4bit").value("quantization") is None


def test_llama_factory_checkpoints_unless_that_is_disabled():
    record = read("llamafactory-cli train c.yaml", {"c.yaml": "do_train: true\ngradient_checkpointing: false\n"})
    assert values(record, "gradient_checkpointing adapter lora_rank seq_len") == (True, "lora", 8, 2048)


def test_deepspeeds_config_fills_in_but_auto_and_a_disagreement_say_nothing():
    files = {"ds.json": '{"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": "auto",'}
    files["ds.json"] += '"bf16": {"enabled": true}, "zero_optimization": {"stage": 3}}'
    record = read("deepspeed --num_gpus 2 t.py --deepspeed ds.json --grad_accum 2", files)
    assert values(record, f"{MAIN} sharding") == (4, 2, None, "bf16", "zero3")
    assert read("python t.py --deepspeed ds.json --batch_size 32", files).value("batch_size") is None


def test_accelerates_variable_sets_the_precision_unless_the_script_does():
    environment = {"ACCELERATE_MIXED_PRECISION": "bf16"}
    assert read(CLM, environment=environment).get("precision")[1:] == ("bf16", "$ACCELERATE_MIXED_PRECISION")
    in_code = {"t.py": "Accelerator(mixed_precision='fp16')"}
    assert read("python t.py", in_code, environment=environment).value("precision") is None
    assert read(f"{CLM} --fp16", environment=environment).value("precision") == "fp16"
    assert read("python t.py", environment={"ACCELERATE_MIXED_PRECISION": "no"}).value("precision") is None


ARGPARSE = """p.add_argument("-n", "--batch-size", type=int, default=64)
p.add_argument("-b", "--beams", default=5)
p.add_argument("--workers", default=2)
p.add_argument("--amp", action="store_true")
"""


@pytest.mark.parametrize(
    ("arguments", "more_code", "expected"),
    [
        ("-b 3", "", (64, _, 2, "fp32")),
        ("-n 3 --work 1 --amp", "args.batch_size = args.batch_size // ranks", (3, _, 1, "fp16")),
        ("-n 3 --amp", "args.batch_size = 8; autocast(dtype=torch.bfloat16)", (_, _, 2, _)),
        ("", "p.add_argument('--config', default='base.yaml')", (_, _, _, _)),
        ("", "def broken(", (_, _, _, _)),
    ],
)
def test_a_scripts_own_flags_and_defaults_count_unless_its_code_overrides_them(arguments, more_code, expected):
    assert values(read(f"python train.py {arguments}", {"train.py": ARGPARSE + more_code}), MAIN) == expected


def test_someones_own_trainer_script_keeps_only_the_defaults_that_it_cannot_have_changed():
    source = "HfArgumentParser(TrainingArguments)\nprint(args.dataloader_num_workers)"
    record = read("python sft.py", {"sft.py": source})
    assert values(record, f"{MAIN} gradient_checkpointing") == (8, 1, None, None, None)


def test_constants_passed_to_training_arguments_are_read():
    source = "TrainingArguments(\n per_device_train_batch_size=4,\n bf16=True, gradient_accumulation_steps=steps)"
    record = read("python t.py", {"t.py": source})
    assert values(record, MAIN) == (4, None, 0, "bf16") and record.get("batch_size").source == "t.py:2"


def test_nanogpt_divides_its_accumulation_among_ranks():
    files = {"config/gpt2.py": "batch_size = 12\ngradient_accumulation_steps = 5 * 8\n"}
    assert values(read("python train.py config/gpt2.py", files), MAIN) == (12, 40, None, None)
    assert values(read("torchrun train.py config/gpt2.py", files), MAIN) == (12, None, None, None)


def test_wandbs_config_is_read_without_what_trainer_logs_but_does_not_use():
    text = "batch_size:\n  value: 4\ndo_train:\n  value: false\nmax_length:\n  value: 20\n"
    record = read("python t.py", saved_configs=[SavedConfig("W&B", "wandb/config.yaml", text)])
    assert [setting[:2] for setting in record.settings] == [("batch_size", 4)]


def test_the_ranks_arguments_are_used_where_the_launcher_runs_a_wrapper():
    commands = [["torchrun", "--no-python", "run.sh"], ["python", "-u", "t.py", "--bs", "4"]]
    assert read_settings("job", Invocation(commands)).value("batch_size") == 4


ALIASES = "".join(f"a{n + 1}: &a{n + 1} {{x: *a{n}, y: *a{n}, <<: *a{n}}}\n" for n in range(40))


@pytest.mark.parametrize(
    "text", ["", "- a", "[" * 100_000, "a: &a {b: *a}", f"a0: &a0 {{}}\n{ALIASES}", "\0\1"], ids=len
)
def test_a_config_that_cannot_be_read_leaves_even_the_defaults_unknown(text):
    assert values(read("axolotl train c.yml", {"c.yml": text}), MAIN) == (None,) * 4


PIECES = "--config c.yaml c.py c.toml -m -c --bs -b 4 batch_size : = ~ + [ { } << &a *a ${ \n \t ' -- --amp dtype auto"


@settings(max_examples=100, deadline=None)
@given(
    st.sampled_from(["python", "python train.py", "axolotl train", "tune run", "accelerate launch", "trl sft", ""]),
    *[st.lists(st.sampled_from([*PIECES.split(" "), " ", ": "]), max_size=12)] * 2,
)
def test_no_command_or_file_raises(program, words, pieces):
    read_settings("job", Invocation([[*program.split(), *words]], read_file=lambda _: "".join(pieces)))
