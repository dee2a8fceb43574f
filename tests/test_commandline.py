from gputop.commandline import inference_server


def test_servers_are_known_by_their_program_not_by_a_folder():
    assert inference_server("python -m vllm.entrypoints.openai.api_server") == "vLLM"
    assert inference_server("/envs/vllm/bin/python train.py") is None
