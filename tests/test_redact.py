import pytest

from gputop.redact import mask_command, mask_environment, printable


@pytest.mark.parametrize(
    "argv",
    [
        ["x", "--api-key=hunter22"],
        ["x", "--hf_token", "hunter22"],
        ["x", "--password", "two words hunter22"],
        ["x", "--password=two words hunter22"],
        ["x", "--secret-access-key", "hunter22"],
        ["x", "--wandb.key", "hunter22"],
        ["x", "--apiKey", "hunter22"],
        ["x", "--api-keys", "first-key", "hunter22"],
        ["x", "--authkey", "hunter22"],
        ["x", "--secret_key_base", "hunter22"],
        ["x", "--opts=db.password=hunter22"],
        ["python", "-c", "os.environ['WANDB_API_KEY'] = 'hunter22'"],
        ["wandb", "login", "hunter22" * 5],
        ["curl", "--user", "bob:hunter22"],
        ["x", "pg://u:a/hunter22@h/db"],
        ["x", "logger.wandb_api_key=hunter22"],
        ["env", "AWS_SECRET_ACCESS_KEY=hunter22", "x"],
        ["sh", "-c", "HF_TOKEN=hunter22 python x.py --token 'a hunter22'"],
        ["x --token hunter22"],
        ["x", "redis://:hunter22@host/0"],
        ["x", "https://user:p@hunter22@host/x"],
        ["x", "https://host/data?sig=hunter22&a=1"],
        ["x", "--config", '{"api_key": "hunter22"}'],
        ["curl", "-H", "Authorization: Bearer hunter22"],
        ["x", "hf_hunter22AAAAAAAAAAAAAAAA"],
    ],
)
def test_a_secret_is_masked_however_it_is_passed(argv):
    masked = mask_command(argv)
    assert "hunter22" not in masked and "***" in masked


@pytest.mark.parametrize(
    "command",
    [
        "python x.py --max-tokens 512 --tokenizer gpt2 --key-dim 64 --eos_token </s> --monkey 3 --bypass 1",
        "python x.py --use-auth-token --batch-size 8 --token-file /run/t",
        "python x.py --data s3://bucket/key/path --url http://host:8000/v1",
    ],
)
def test_ordinary_options_stay_readable(command):
    assert mask_command(command.split()) == command


def test_the_environment_is_masked_by_name_and_by_value():
    masked = mask_environment(
        {"WANDB_API_KEY": "a", "TOKEN_FOR_X": "b", "DB": "pg://u:c@h", "PWD": "/x", "TOKENIZERS_PARALLELISM": "0"}
    )
    assert masked == {
        "WANDB_API_KEY": "***",
        "TOKEN_FOR_X": "***",
        "DB": "pg://u:***@h",
        "PWD": "/x",
        "TOKENIZERS_PARALLELISM": "0",
    }


def test_controls_are_spelled_out_and_other_scripts_are_kept():
    assert printable("\x1b[2J\x9b\u202e\n\udcff 训练") == r"\x1b[2J\x9b\u202e\n\xff 训练"
