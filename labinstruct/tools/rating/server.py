"""The routes of the rating page."""

import logging
import re
from http import HTTPStatus
from pathlib import Path

from labinstruct.errors import InputError
from labinstruct.local_server import PageHandler
from labinstruct.tools.rating.session import RatingSession, Refused, SentAnswer
from labinstruct.video.decoding import VideoError

logger = logging.getLogger(__name__)

VIDEO = re.compile(r"videos/([0-9]{1,6})(/file|/skip)?")
MAX_ANSWER_BYTES = 4096


class RatingHandler(PageHandler[RatingSession]):
    COMMAND = "rate"
    PAGE = Path(__file__).with_name("static") / "rate.html"

    def respond(self, route: str, writes: bool) -> None:
        try:
            handle = self._post if writes else self._get
            handle(route)
        except Refused as reason:
            self.refuse(HTTPStatus.CONFLICT, str(reason))
        except VideoError:
            self.refuse(HTTPStatus.INTERNAL_SERVER_ERROR, "The video cannot be read.")
        except LookupError:
            self.refuse(HTTPStatus.NOT_FOUND, "This page does not exist.")
        # The full messages go only to the terminal, because their paths would reveal the model.
        except InputError as error:
            logger.warning(error)
            self.refuse(HTTPStatus.BAD_REQUEST, "A saved answer is not valid. See the terminal.")
        except ValueError:
            self.refuse(HTTPStatus.BAD_REQUEST, "This answer is not valid.")
        except OSError as error:
            logger.warning(error)
            self.refuse(HTTPStatus.INTERNAL_SERVER_ERROR, f"{error.strerror}.")

    def _get(self, route: str) -> None:
        session = self.session
        if route == "videos":
            self.send_json(session.progress())
        elif not (found := VIDEO.fullmatch(route)):
            self.send_page(route)
        elif found[2] == "/file":
            self.send(session.video(int(found[1])), "video/mp4")
        elif found[2]:
            raise KeyError(route)
        else:
            self.send_json(session.questions(int(found[1])))

    def _post(self, route: str) -> None:
        if not (found := VIDEO.fullmatch(route)) or found[2] == "/file":
            raise KeyError(route)
        session, position, body = self.session, int(found[1]), self.read_body(MAX_ANSWER_BYTES)
        if found[2]:
            session.skip(position)
        else:
            session.answer(position, SentAnswer.model_validate_json(body))
        self.send_json({"state": session.state(position)})
