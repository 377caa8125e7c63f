from tokenloom_cli.main import run

run()
