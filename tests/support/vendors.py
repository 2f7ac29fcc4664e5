"""Seedance's and Wan's APIs on loopback, after the vendors' references. A job is a charge."""

import base64
import io
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image

from labinstruct.video.clip import Clip
from tests.support.data import numbered_frames

KEY = "sk-0123456789-secret"
HANG_UP = None
PIXELS = Clip(numbered_frames(8), 8).to_mp4()


class Ark:
    model, key_variable, fps = "seedance2.0", "ARK_API_KEY", 24
    submit_path = jobs_path = "/api/contents/generations/tasks"
    waiting, done, failed = ("queued", "running"), "succeeded", "failed"
    wrong_key, empty_account = (401, "AuthenticationError"), (403, "AccountOverdueError")
    spending_limit, busy = (429, "SetLimitExceeded"), (429, "ServerOverloaded")
    moderation = 400, "InputImageSensitiveContentDetected.PrivacyInformation"

    def error(self, status, code, message="it went wrong"):
        return status, {"error": {"code": code, "message": message}}

    def accepted(self, job_id):
        return 200, {"id": job_id}

    def state(self, job_id, status, url=None, code=None):
        error = code and {"code": code, "message": "no video"}
        return 200, {"id": job_id, "status": status, "content": {"video_url": url}, "error": error}

    def forgotten(self, job_id):
        return self.error(404, "ResourceNotFound")

    def inputs(self, body, headers):
        text, image = body["content"]
        assert image["role"] == "first_frame"
        return text["text"], image["image_url"]["url"], body


class DashScope:
    model, key_variable, fps = "wan3.0", "DASHSCOPE_API_KEY", 30
    submit_path, jobs_path = "/api/services/aigc/video-generation/video-synthesis", "/api/tasks"
    waiting, done, failed = ("PENDING", "RUNNING"), "SUCCEEDED", "FAILED"
    wrong_key, empty_account = (401, "InvalidApiKey"), (400, "Arrearage")
    spending_limit, busy = (403, "AllocationQuota.FreeTierOnly"), (429, "Throttling.RateQuota")
    moderation = 400, "DataInspectionFailed"

    def error(self, status, code, message="it went wrong"):
        return status, {"code": code, "message": message}

    def accepted(self, job_id):
        return self.state(job_id, "PENDING")

    def state(self, job_id, status, url=None, code=None):
        output = {"task_id": job_id, "task_status": status, "video_url": url, "code": code}
        return 200, {"output": {key: value for key, value in output.items() if value}}

    def forgotten(self, job_id):
        return self.state(job_id, "UNKNOWN")

    def inputs(self, body, headers):
        [image] = body["input"]["media"]
        assert (image["type"], headers["X-DashScope-Async"]) == ("first_frame", "enable")
        return body["input"]["prompt"], image["url"], body["parameters"]


@dataclass
class Job:
    id: str
    model: str
    instruction: str
    photo: Image.Image
    options: dict
    polls: int = 0

    @property
    def video(self):
        """Ends with a box that names the job, which encoding it again would drop."""
        return PIXELS + (8 + len(self.id)).to_bytes(4) + b"free" + self.id.encode()


@dataclass
class VendorServer:
    """A test replaces `on_submit`, `on_poll` or `on_download`. Each returns (status, content)."""

    api: Ark | DashScope
    jobs: dict[str, Job] = field(default_factory=dict)
    log: list[str] = field(default_factory=list)
    keys_sent_to_storage: list[str] = field(default_factory=list)

    def __post_init__(self):
        self.behave()

    def behave(self):
        self.on_submit, self.on_poll, self.on_download = self.accept, self.progress, self.serve

    def accept(self, job):
        self.jobs[job.id] = job
        return self.api.accepted(job.id)

    def progress(self, job):
        job.polls += 1
        if job.polls <= len(self.api.waiting):
            return self.api.state(job.id, self.api.waiting[job.polls - 1])
        return self.api.state(job.id, self.api.done, url=f"{self.host}/storage/{job.id}?signed=1")

    def serve(self, job):
        return 200, job.video

    def answer(self, path, headers, body):
        folder, _, job_id = path.split("?")[0].rpartition("/")
        self.log.append("submit" if body else "download" if folder == "/storage" else "poll")
        if folder == "/storage":
            self.keys_sent_to_storage += headers.get_all("Authorization", [])
            return self.on_download(self.jobs[job_id])
        if headers["Authorization"] != f"Bearer {KEY}":
            return self.api.error(*self.api.wrong_key, f"{headers['Authorization']} is wrong")
        if body and path == self.api.submit_path:
            instruction, url, options = self.api.inputs(body, headers)
            photo = Image.open(io.BytesIO(base64.b64decode(url.split(";base64,")[1])))
            job = Job(f"job-{len(self.jobs) + 1}", body["model"], instruction, photo, options)
            return self.on_submit(job)
        if folder == self.api.jobs_path:
            job = self.jobs.get(job_id)
            return self.on_poll(job) if job else self.api.forgotten(job_id)
        return 404, b"no such page"

    def __enter__(self):
        answer = self.answer

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
                if (reply := answer(self.path, self.headers, body)) is HANG_UP:
                    return
                status, document = reply
                content = document if isinstance(document, bytes) else json.dumps(document).encode()
                self.send_response(status)
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                self.wfile.write(content)

            do_POST = do_GET

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.host = f"http://127.0.0.1:{self._server.server_port}"
        self.url = f"{self.host}/api"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
