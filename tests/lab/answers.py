from attngrad.lab.app import create_app, read_lesson

CLIENT = create_app().test_client()


def post(page, preset=None, **changes):
    """The server's response to a preset, by default the first, with some fields changed."""
    lesson = read_lesson(page)
    fields = next(each["fields"] for each in lesson["presets"] if preset in (None, each["name"]))
    return CLIENT.post(f"/api/{page}", json=lesson.get("fields", {}) | fields | changes)
