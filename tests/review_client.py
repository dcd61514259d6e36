"""Serving a review session in a test, and calling its routes as the page does."""

import time
from contextlib import closing, contextmanager
from threading import Thread

import httpx

from blurguard import Settings
from blurguard.review.server import ReviewServer
from blurguard.review.session import ReviewConfig, ReviewSession, create_editors

TIMEOUT_SECONDS = 120  # only a failing test waits this long
POLL_INTERVAL_SECONDS = 0.03
FAST_POLLING_CONFIG = ReviewConfig(poll_interval_seconds=0.05)


def wait_until(condition):
    """Return the first truthy result of `condition()`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition not met within {TIMEOUT_SECONDS} s"
        time.sleep(POLL_INTERVAL_SECONDS)
    return result


class ReviewClient:
    def __init__(self, url, session=None):
        self.url = url
        self.session = session
        self.http = httpx.Client(base_url=url, trust_env=False, timeout=TIMEOUT_SECONDS)

    def get(self, path):
        return self.http.get(path).raise_for_status().json()

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.is_success, response.text
        return response.json()

    def send_rejected_post(self, path, **body):
        """Return the error message of a POST that must fail with status 400."""
        response = self.http.post(path, json=body)
        assert response.status_code == 400, response.text
        return response.json()["detail"]

    def get_summary(self, file_index=0):
        return self.get("state")["files"][file_index]

    def get_people(self, file_index=0):
        """Return the file's people by id. Each is valid as a person reference in a request."""
        people = self.get(f"files/{file_index}")["people"]
        return {person["id"]: person | {"file": file_index} for person in people}

    def wait_until_idle(self):
        """Return each file's status, once no task but a preview is pending."""

        def get_final_statuses():
            files = self.get("state")["files"]
            is_busy = any(
                file["tasks"].keys() - {"preview"} or file["status"] in ("opening", "comparing")
                for file in files
            )
            return not is_busy and [file["status"] for file in files]

        return wait_until(get_final_statuses)


@contextmanager
def serve_review(input_path, config=FAST_POLLING_CONFIG, **options):
    """Yield a client of a new session on `input_path`, once its files are open."""
    settings = Settings(**options)
    editors = create_editors(input_path, None, settings)
    with closing(ReviewSession(editors, settings, config=config)) as session:
        server = ReviewServer(session)
        thread = Thread(target=server.serve)
        thread.start()
        client = ReviewClient(server.url, session)
        try:
            client.wait_until_idle()
            yield client
        finally:
            client.http.close()
            server.stop()
            thread.join()
