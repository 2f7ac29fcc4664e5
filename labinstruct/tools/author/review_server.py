"""The routes of the review page."""

import json
import re
from http import HTTPStatus
from pathlib import Path

from labinstruct.errors import InputError
from labinstruct.local_server import PageHandler
from labinstruct.schema import validate
from labinstruct.tools.author.draft import CLIP, FIRST_FRAME
from labinstruct.tools.author.review import Change, ReviewSession
from labinstruct.tools.author.writer import DraftFailed

TASK = re.compile(r"tasks/([0-9]{1,6})(/picture|/clip)?")
MEDIA = {"/picture": (FIRST_FRAME, "image/jpeg"), "/clip": (CLIP, "video/mp4")}
MAX_CHANGE_BYTES = 2**20


class ReviewHandler(PageHandler[ReviewSession]):
    COMMAND = "author --review"
    PAGE = Path(__file__).with_name("static") / "review.html"

    def respond(self, route: str, writes: bool) -> None:
        try:
            handle = self._post if writes else self._get
            handle(route)
        except (DraftFailed, InputError) as reason:
            self.refuse(HTTPStatus.CONFLICT, str(reason))
        except LookupError:
            self.refuse(HTTPStatus.NOT_FOUND, "This page does not exist.")
        except (ValueError, RecursionError):
            self.refuse(HTTPStatus.BAD_REQUEST, "This change is not valid.")
        except OSError as error:
            self.refuse(HTTPStatus.INTERNAL_SERVER_ERROR, f"{error}.")

    def _get(self, route: str) -> None:
        if route == "tasks":
            self.send_json(self.session.overview())
        elif not (found := TASK.fullmatch(route)):
            self.send_page(route)
        elif found[2]:
            name, kind = MEDIA[found[2]]
            self.send((self.session.drafts[int(found[1])].folder / name).read_bytes(), kind)
        else:
            self.send_json(self.session.task(int(found[1])))

    def _post(self, route: str) -> None:
        if not (found := TASK.fullmatch(route)) or found[2]:
            raise KeyError(route)
        change = validate(Change, json.loads(self.read_body(MAX_CHANGE_BYTES)), "The task")
        self.send_json(self.session.save(int(found[1]), change))
