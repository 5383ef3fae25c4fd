"""krun serve on a free port, with OpenAI's own client."""

import json
import subprocess
from contextlib import contextmanager

import openai

from programs import KRUN


@contextmanager
def serve(model, *flags):
    command = [str(word) for word in (KRUN, "serve", "-m", model, "--port", 0, "--json", *flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            announcement = "".join(iter(lambda: server.stdout.readline().rstrip("}\n"), ""))
            url = json.loads(announcement + "}")["url"]
            # A proxy in the environment would not reach this machine's loopback.
            direct = openai.DefaultHttpxClient(trust_env=False)
            with openai.OpenAI(
                base_url=url, api_key="none", max_retries=0, http_client=direct
            ) as client:
                yield client
        finally:
            server.terminate()
    assert server.returncode == 0


def prompt_ids(client, messages):
    reply = client.chat.completions.create(
        model="any", messages=messages, max_tokens=0, extra_body={"return_token_ids": True}
    )
    return reply.choices[0].prompt_token_ids
