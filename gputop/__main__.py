from gputop.cli.main import run

run()
