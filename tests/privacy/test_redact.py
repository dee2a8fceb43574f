import pytest

from gputop.commandline import traits
from gputop.privacy.command_summary import shared_form
from gputop.privacy.redact import mask_command, mask_environment, mask_text, printable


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
        *(["x", name, "hunter22"] for name in ("--new-password", "--file-server-password", "--n8n-api-key", "--dbpwd")),
        *(["x", name, "hunter22"] for name in ("--creds", "--bearer", "--license", "--wandb-api", "--key-file")),
        *(["x", name, "hunter22"] for name in ("-p", "-k", "WANDB.API_KEY", "login")),
        ["x", "--auth", "bob", "hunter22"],
        ["x", "--password", "-hunter22"],
        ["x", "-phunter22"],
        ["redis-cli", "-a", "hunter22"],
        ["x", "--proxy", "bob:hunter22@proxy:3128"],
        ["x", "bob/hunter22@db:1521/x"],
        ["x", "https://hunter22@host/x"],
        ["x", "mysql://u:12345/hunter22@h/x"],
        ["x", "https://host/x?code=hunter22"],
        ["x", "https://hooks.example.com/a/hunter22"],
        ["x", "--config", '{"api_keys": ["a", "hunter22"]}'],
        ["x", "Server=h;Pwd=two hunter22;A=b"],
        ["curl", "-H", "Cookie: a=b; c=hunter22"],
        ["sh", "-c", "x --password a&hunter22"],
        ["sh", "-c", "curl -H 'Cookie: a=b; c=hunter22' x"],
        ["sh", "-c", "x --api-key first hunter22"],
        ["python", "-c", 'login("hunter22")'],
        ["x", "--name", "a1B2hunter22C3"],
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
        "python x.py --tokens 2B --key-padding 1 --use-auth-token batch_size=32 --forward-pass fp16",
        "python x.py -a resnet18 -p 8080",
        "python x.py --model Qwen/Qwen2.5-7B-Instruct --max-new-tokens 64 out.json --cls XLMRobertaForMaskedLM",
        "python /home/ann@example.com/keys.py --pin-memory true --api-base http://host:8000/v1",
        "python x.py --data s3://bucket/key/path --url http://host:8000/v1",
    ],
)
def test_ordinary_options_stay_readable(command):
    assert mask_command(command.split()) == command


def test_a_number_is_masked_where_it_may_be_a_password():
    assert mask_command(["x", "--password", "1234", "--token=123456"]) == "x --password *** --token=***"


def test_a_script_keeps_the_settings_after_its_secret():
    script = "HF_TOKEN=plum python t.py --api-key plum --batch-size 8"
    assert mask_command(["bash", "-c", script]) == "bash -c 'HF_TOKEN=*** python t.py --api-key *** --batch-size 8'"


def test_a_sentence_about_keys_stays_readable():
    sentence = "Host key verification failed. KeyError: 'loss'"
    assert mask_text(sentence) == sentence


@pytest.mark.parametrize("piece", ["eyJ-", "a:", "key=", "://a", "'a ", '"', "train", "a.", "?a", "-p ", "key:[", "a/"])
def test_a_huge_command_is_masked_and_read(piece):
    command = mask_command(["python", "t.py", "--token", "plum", "--x", piece * (120_000 // len(piece))])
    assert shared_form(command).startswith("python t.py") and "plum" not in command
    assert traits(command).startswith("python-program")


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
