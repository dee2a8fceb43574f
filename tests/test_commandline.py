import pytest

from gputop.commandline import batch_option, inference_server, stated_precision, workers_option


@pytest.mark.parametrize(
    ("options", "precision"),
    [
        ("--bf16", "bf16"),
        ("--bf16 True --tf32 True", "bf16"),
        ("--bf16 False --fp16", "fp16"),
        ("--precision 32", "fp32"),
        ("trainer.precision=16-mixed", "fp16"),
        ("--torch_dtype=bfloat16", "bf16"),
        ("--bf16 False --fp16 False", "fp32"),
        ("--amp", "fp16"),
        ("--out runs/bf16 --fp16_opt_level O1", None),
    ],
)
def test_the_stated_precision_is_read(options, precision):
    assert stated_precision(f"python x.py {options}") == precision


def test_options_keep_their_spelling_so_that_advice_can_be_pasted():
    command = "python x.py --eval-batch-size 99 --per_device_train_batch_size=8 data.num_workers=3"
    assert batch_option(command) == ("--per_device_train_batch_size=", 8)
    assert workers_option(command) == ("data.num_workers=", 3)
    assert batch_option("python x.py --batch_size=16 teacher.batch_size=512") is None
    assert batch_option("python x.py --eval-batch-size 99") is None


def test_servers_are_known_by_their_program_not_by_a_folder():
    assert inference_server("python -m vllm.entrypoints.openai.api_server") == "vLLM"
    assert inference_server("/envs/vllm/bin/python train.py") is None
