"""The web application: for each page, its HTML and one address that computes its numbers."""

import importlib
import tomllib
from pathlib import Path
from typing import Any

from flask import Flask, Response, abort, redirect, render_template, request
from flask.typing import ResponseReturnValue

from attngrad.lab.form import Form, FormError

PAGES = ("softmax", "head", "heads", "memory")
MAX_REQUEST_BYTES = 1_000_000


def read_lesson(page: str) -> dict[str, Any]:
    """A page's title, first field values, presets and questions."""
    with (Path(__file__).parent / "lessons" / f"{page}.toml").open("rb") as file:
        return tomllib.load(file)


def create_app() -> Flask:
    app = Flask(__name__)
    # Checking the host keeps out a web site that has pointed its own name at 127.0.0.1.
    app.config.update(TRUSTED_HOSTS=["127.0.0.1", "localhost"], MAX_CONTENT_LENGTH=MAX_REQUEST_BYTES)
    lessons = {page: read_lesson(page) for page in PAGES}
    modules = {page: importlib.import_module(f"attngrad.lab.pages.{page}") for page in PAGES}
    any_page = f"<any({', '.join(PAGES)}):page>"

    @app.get("/")
    def first_page() -> ResponseReturnValue:
        return redirect(PAGES[0])

    @app.get(f"/{any_page}")
    def show(page: str) -> ResponseReturnValue:
        return render_template(f"{page}.html", page=page, lessons=lessons, module=modules[page])

    @app.post(f"/api/{any_page}")
    def compute(page: str) -> ResponseReturnValue:
        try:
            fields = request.get_json()
        except RecursionError:
            fields = None
        if not isinstance(fields, dict):
            abort(400, "Expected a JSON object of the page's fields.")
        try:
            return modules[page].compute(Form(fields))
        except FormError as error:
            return {"faults": error.faults}, 422

    @app.after_request
    def confine(response: Response) -> Response:
        response.headers["Content-Security-Policy"] = "default-src 'self'; frame-ancestors 'none'"
        response.headers["X-Content-Type-Options"] = "nosniff"
        return response

    return app
