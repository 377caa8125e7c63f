from tokenloom_cli.main import app

app(prog_name="tokenloom")
