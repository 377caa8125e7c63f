"""`tokenloom serve --config`, with a file that a test rewrites."""

import psutil
import yaml

from harness.cluster import TOKENLOOM, Gateway, Service, alive, run

HI = [{"role": "user", "content": "Hi"}]
TOP = {"port": 0, "grpc_port": 0, "database": "none", "tokenizer": "none"}


class Serve(Gateway):
    @classmethod
    def start(cls, cluster, folder, models, *flags, **top):
        """Its `tokenloom reload` can find no other `serve`."""
        config, env = folder / "fleet.yaml", {"XDG_RUNTIME_DIR": str(folder)}
        config.write_text(yaml.safe_dump(TOP | top | {"models": models}))
        serve = cluster.start([*TOKENLOOM, "serve", "--config", config, *flags], cls, env=env)
        serve.cluster, serve.config, serve.env, serve.top = cluster, config, env, TOP | top
        serve.logged("tokenloom is ready")
        return serve

    @property
    def registry(self):
        return self.logged(r"can join with: .* --registry (\S+)")[1]

    def write(self, models, **top):
        self.config.write_text(yaml.safe_dump(self.top | top | {"models": models}))

    def begin_reload(self, models, **top):
        self.write(models, **top)
        return self.cluster.start([*TOKENLOOM, "reload"], Service, env=self.env)

    def reload(self, models, **top):
        """The command's exit status and output."""
        command = self.begin_reload(models, **top)
        return command.process.wait(200), command.log

    def drain(self, *arguments):
        return run("drain", *arguments, "--registry", self.grpc_address)

    def chat(self, model):
        return self.post("/v1/chat/completions", {"model": model, "messages": HI})

    def says(self, model):
        reply = self.chat(model)
        assert reply.status_code == 200, reply.text
        return reply.json()["choices"][0]["message"]["content"]

    def names(self):
        return sorted(entry["id"] for entry in self.get("/v1/models").json()["data"])

    def listed(self, model, field="state"):
        return [worker[field] for worker in self.workers() if model in worker["models"]]

    def children(self, role="worker"):
        found = []
        for child in psutil.Process(self.process.pid).children():
            try:
                found += [child] * (alive(child) and role in child.cmdline())
            except psutil.NoSuchProcess:
                continue
        return found
