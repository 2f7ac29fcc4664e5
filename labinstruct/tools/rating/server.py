"""The routes of the rating page."""

import logging
from http import HTTPStatus
from pathlib import Path

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from labinstruct.errors import InputError
from labinstruct.local_server import Page, json_response, refusal
from labinstruct.tools.rating.session import RatingSession, SentAnswer
from labinstruct.video.decoding import VideoError

logger = logging.getLogger(__name__)

MAX_ANSWER_BYTES = 4096


def rating_page(session: RatingSession) -> Page:
    def questions(request: Request) -> Response:
        return json_response(session.questions(request.path_params["position"]))

    def video(request: Request) -> Response:
        return Response(session.video(request.path_params["position"]), media_type="video/mp4")

    async def answer(request: Request) -> Response:
        position = request.path_params["position"]
        sent = SentAnswer.model_validate_json(await request.body())
        await run_in_threadpool(session.answer, position, sent)
        return json_response({"state": session.state(position), "version": sent.verdict})

    def skip(request: Request) -> Response:
        session.skip(position := request.path_params["position"])
        return json_response({"state": session.state(position)})

    return Page(
        command="rate",
        html=Path(__file__).with_name("static") / "rate.html",
        routes=[
            Route("/videos", lambda _: json_response(session.progress())),
            Route("/videos/{position:int}", questions),
            Route("/videos/{position:int}", answer, methods=["POST"]),
            Route("/videos/{position:int}/file", video),
            Route("/videos/{position:int}/skip", skip, methods=["POST"]),
        ],
        errors={
            VideoError: refusal(HTTPStatus.INTERNAL_SERVER_ERROR, "The video cannot be read."),
            InputError: _saved_answer_is_invalid,
            ValueError: refusal(HTTPStatus.BAD_REQUEST, "This answer is not valid."),
            OSError: _disk_fails,
        },
        max_body_bytes=MAX_ANSWER_BYTES,
        edition=session.order,
    )


# The full messages go only to the terminal, because their paths would reveal the model.
def _saved_answer_is_invalid(_: Request, error: InputError) -> Response:
    logger.warning(error)
    return PlainTextResponse(
        "A saved answer is not valid. See the terminal.", HTTPStatus.BAD_REQUEST
    )


def _disk_fails(_: Request, error: OSError) -> Response:
    logger.warning(error)
    return PlainTextResponse(f"{error.strerror}.", HTTPStatus.INTERNAL_SERVER_ERROR)
