"""`rate` as a process, and a rater who needs no browser."""

import json
import signal
import subprocess
import sys
from contextlib import contextmanager
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener


def rating(*arguments, stop=signal.SIGTERM):
    return serving("rate", *arguments, stop=stop)


@contextmanager
def serving(*arguments, stop=signal.SIGTERM):
    command = [sys.executable, "-m", "labinstruct", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.send_signal(stop)


def fetch(url, answer=None, **headers):
    """The status and the body."""
    own = {"Origin": f"http://{urlsplit(url).netloc}"}
    body = json.dumps(answer).encode() if answer else None
    try:
        with build_opener(ProxyHandler({})).open(Request(url, body, own | headers)) as response:
            return response.status, response.read()
    except HTTPError as error:
        return error.code, error.read()


def rate_all(url, **verdicts):
    """Every verdict is `yes` unless given."""
    for position in range(len(json.loads(fetch(f"{url}videos")[1])["states"])):
        for item in json.loads(fetch(f"{url}videos/{position}")[1])["items"]:
            answer = {"qa_id": item["id"], "verdict": verdicts.get(item["id"], "yes")}
            assert fetch(f"{url}videos/{position}", answer)[0] == 200


def answers(study):
    """The saved verdicts on each video."""
    files = study.glob("*/*/*.json")
    return [[r["verdict"] for r in json.loads(f.read_bytes())["qa_results"]] for f in files]
